"""The template language: CRF++'s (Kudo 2005), Wapiti's extensions (Lavergne et al. 2010), and the %f macro.

U01:%x[-1,0]/%x[0,0]          the words one row back and here, from column 0
B                             weights on label pairs; with macros, label pairs that depend on the input
*:%X[@1,0]                    both U and B; a capital macro folds case; @1 is the first row, @-1 the last
U02:%t[0,0,"^\\u"]             true or false;  %m gives the text matched
U03:%f[0,0,"lower|suffix3"]   a named view; the attribute is left out where the view is empty
"""

import re
from typing import NamedTuple

from torchlinear.text.errors import quote
from torchlinear.text.features import usage
from torchlinear.text.features.tokens import compose
from torchlinear.text.features.views import FLAGS, STEP_NAMES, Pattern, View, named_view

MAX_CHARACTERS = 1 << 20
MAX_LINES = 2000
MAX_MACROS_PER_LINE = 64
MAX_ROW = 256
MAX_COLUMN = 4095
MAX_ARGUMENT = 256


class Macro(NamedTuple):
    """One %...[...] of a line."""

    row: int
    column: int
    absolute: bool
    view: View
    cut: int  # keep this many first characters, or last ones if negative; 0 keeps all
    style: str  # what lies beyond the sentence: "crf++" _B-1, "wapiti" the view of _x-1, "named" <-1>, "flag" nothing


class Line(NamedTuple):
    """The pieces of an attribute's name, and whether its weights go by label (U), by label pair (B) or both."""

    pieces: tuple[str | Macro, ...]
    plain: bool
    paired: bool


_MACRO = re.compile(
    r'%([xXtTmMf])\[\s*(@?)\s*([+-]?[0-9]{1,9})\s*,\s*([0-9]{1,9})\s*(?:,\s*"((?:[^"\\]|\\.)*+)"\s*)?\]'
)
_MACRO_OR_COMMENT = re.compile(r"%|(?<=\s)#")
_AFFIX = re.compile(r"(prefix|suffix)([1-9][0-9]?)")
# C's character classes, widened to Unicode. C counts symbols such as $ and + as punctuation.
_CLASSES = {
    "a": r"\p{L}\p{M}",
    "d": r"\p{Nd}",
    "l": r"\p{Ll}",
    "p": r"\p{P}\p{S}",
    "s": r"\s",
    "u": r"\p{Lu}\p{Lt}",
    "w": r"\p{L}\p{M}\p{Nd}",
}


def parse(text: str, origin: str) -> tuple[list[Line], bool]:
    """A template's lines, and whether it asks for transition weights. `origin` names it in errors."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{origin} is longer than a template may be, {MAX_CHARACTERS:,} characters")
    lines: list[Line] = []
    transitions = False
    for number, written in enumerate(re.split(r"\r\n?|\n", compose(text).removeprefix("\ufeff")), 1):
        written = written.strip()
        if not written or written.startswith("#"):
            continue
        try:
            line = _parse_line(written)
        except ValueError as error:
            raise ValueError(f"{origin}, line {number}: {error}") from None
        if line.paired and len(line.pieces) == 1:
            transitions = True
            line = line._replace(paired=False)
        if line.plain or line.paired:
            lines.append(line)
        if len(lines) > MAX_LINES:
            raise ValueError(f"{origin}, line {number}: a template may have at most {MAX_LINES:,} feature lines")
    if not lines and not transitions:
        raise ValueError(f"{origin} defines no features; a template has lines such as U01:%x[0,0]")
    return lines, transitions


def _parse_line(written: str) -> Line:
    kind = written[0].upper()
    if kind not in ("U", "B", "*"):
        raise ValueError(f"a line begins with U, B, * or #, got {quote(written)}")
    pieces: list[str | Macro] = []
    at = num_macros = 0
    while (mark := _MACRO_OR_COMMENT.search(written, at)) and mark[0] == "%":
        match = _MACRO.match(written, mark.start())
        if match is None:
            raise ValueError(
                f"cannot read the macro {quote(written[mark.start() :])}; expected %x[row,column], "
                'or %t, %m or %f with [row,column,"argument"]'
            )
        pieces += [written[at : match.start()], _parse_macro(match)]
        at = match.end()
        num_macros += 1
        if num_macros > MAX_MACROS_PER_LINE:
            raise ValueError(f"a line may have at most {MAX_MACROS_PER_LINE} macros")
    pieces.append(written[at : mark.start() if mark else None].rstrip())
    return Line(tuple(piece for piece in pieces if piece != ""), plain=kind != "B", paired=kind != "U")


def _parse_macro(match: re.Match[str]) -> Macro:
    command, absolute, row, column, argument = match[1], bool(match[2]), int(match[3]), int(match[4]), match[5]
    if abs(row) > MAX_ROW or column > MAX_COLUMN:
        raise ValueError(f"{quote(match[0])}: rows go from -{MAX_ROW} to {MAX_ROW} and columns up to {MAX_COLUMN}")
    if (argument is None) != (command in "xX"):
        problem = 'needs a third argument, in "quotes"' if argument is None else "takes only a row and a column"
        raise ValueError(f"{quote(match[0])}: %{command} {problem}")
    if argument is not None and len(argument) > MAX_ARGUMENT:
        raise ValueError(f"{quote(match[0])}: the argument is longer than {MAX_ARGUMENT} characters")
    if command == "f":
        macro = Macro(row, column, absolute, *_parse_view(argument))
        if misplaced := set(usage.VIEWS).intersection(macro.view[column == 0 :]):
            raise ValueError(f"{quote(match[0])}: {misplaced.pop()} must be the first view, and of column 0")
        return macro
    view: View = () if argument is None else (Pattern(argument, _translate(argument), command in "mM"),)
    if command in "XM":
        view += ("lower",)
    return Macro(row, column, absolute, view, 0, "crf++" if command == "x" else "wapiti")


def _parse_view(argument: str) -> tuple[View, int, str]:
    names = [name.strip() for name in argument.split("|")]
    cut = 0
    if affix := _AFFIX.fullmatch(names[-1]):
        cut = int(affix[2]) if affix[1] == "prefix" else -int(affix[2])
        names.pop()
    for name in names:
        if name not in STEP_NAMES:
            raise ValueError(
                f"unknown view {quote(name)}; choose from {', '.join(STEP_NAMES)}, then prefixN or suffixN"
            )
    return named_view(names), cut, "flag" if FLAGS.intersection(names) else "named"


def _translate(written: str) -> str:
    """Wapiti's pattern in the syntax of the `regex` package. Only . * ? \\ and an outer ^ or $ are special."""
    parts = ["^"] if written.startswith("^") else []
    atoms = re.findall(r"\\.|.", written.removeprefix("^"), re.DOTALL)
    repeatable = False
    for at, atom in enumerate(atoms):
        if atom in ("*", "?"):
            if not repeatable:
                raise ValueError(
                    f'in the pattern "{written}", {atom} repeats nothing; write \\{atom} for the character'
                )
            parts.append("*?" if atom == "*" else "?")  # Wapiti's star takes as little as it can.
        elif atom == "$" and at == len(atoms) - 1:
            parts.append(r"\Z")
        elif len(atom) == 2 and atom[1].isascii() and atom[1].lower() in _CLASSES:
            parts.append(f"[{'^' if atom[1].isupper() else ''}{_CLASSES[atom[1].lower()]}]")
        else:
            parts.append("." if atom == "." else re.escape(atom[-1]))
        repeatable = atom not in ("*", "?")
    return "".join(parts)
