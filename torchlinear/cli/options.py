"""The options that several commands share, each declared once."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchlinear.text.readers.formats import FORMATS

READING = "Reading"


def option(*names: str, panel: str | None = None, metavar: str = " ", help: str, **details: Any) -> Any:
    """An option in a panel of the help. Its help text, not typer, says what the default is."""
    return typer.Option(*names, rich_help_panel=panel, metavar=metavar, help=help, show_default=False, **details)


ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.", show_default=False)]
Device = Annotated[str, option("--device", metavar="D", help="cpu (the default), cuda, cuda:1, mps...")]
Json = Annotated[bool, option("--json", help="Print one JSON object and nothing else.")]

Format = Annotated[
    str | None,
    option("--format", panel=READING, metavar="NAME", help=f"{', '.join(FORMATS)}, documents. Default: detected."),
]
Encoding = Annotated[
    str | None, option("--encoding", panel=READING, metavar="NAME", help="Such as utf-8 or cp1251. Default: detected.")
]
WordColumn = Annotated[
    str | None,
    option(
        "--word-column", panel=READING, metavar="C", help="A number from 0, or a name. Default: the first, or form."
    ),
]
LabelColumn = Annotated[
    str | None,
    option(
        "--label-column",
        panel=READING,
        metavar="C[,C]",
        help="The gold labels; several for layers or parts, as in upos,feats. Default: the last, or upos.",
    ),
]
SentenceColumn = Annotated[
    str | None,
    option(
        "--sentence-column",
        panel=READING,
        metavar="C",
        help="A new value here starts a sentence. Default: one named like sentence_id.",
    ),
]
FeatureColumns = Annotated[
    str | None,
    option(
        "--feature-columns",
        panel=READING,
        metavar="C,C",
        help="Further inputs, or 'none'. Default: those between word and label; none in CoNLL-U; all in a table.",
    ),
]
Header = Annotated[
    bool | None,
    option("--header/--no-header", panel=READING, help="Whether the first row names the columns. Default: detected."),
]
Decimal = Annotated[
    str | None, option("--decimal", panel=READING, metavar="MARK", help="'.' or ',' in a table. Default: detected.")
]
Tokenize = Annotated[
    bool, option("--tokenize", panel=READING, help="Read plain text, and set punctuation apart from the words.")
]
Uncertain = Annotated[
    int | None,
    option(
        "--uncertain", metavar="N", min=1, help="Give only the N that the model is least sure of, to annotate next."
    ),
]


def split_columns(text: str | None) -> list[str] | None:
    """The columns of a comma-separated option."""
    if text is None:
        return None
    return [] if text.strip() == "none" else [name.strip() for name in text.split(",") if name.strip()]
