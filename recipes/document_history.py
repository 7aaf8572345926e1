"""Whether the non-Markov CRF gains from the label that a name got in earlier sentences of its document.

The corpus is LitBank (Bamman, Popat and Shen 2019), of which only the outermost entities are used.
"""

import argparse
from pathlib import Path

import torchlinear as tl
from recipes import common
from torchlinear.text.documents import read_documents
from torchlinear.text.documents.alignment import labelled_examples
from torchlinear.text.examples import Example


def sentences(options: argparse.Namespace, split: str) -> list[Example]:
    """Return the sentences of a split with BIO labels. Each knows its position in its document."""
    documents = read_documents(options.folder / split)[: 1 if options.quick else None]
    examples = (example for document in documents for example in labelled_examples(document, "whitespace"))
    return [Example(example.input, example.label, position=example.position) for example in examples]


def main(arguments: list[str] | None = None) -> None:
    flags = common.parser(__doc__, "document_history")
    flags.add_argument("folder", type=Path, help="holds the brat folders train and test")
    options = flags.parse_args(arguments)
    train, test, rows = sentences(options, "train"), sentences(options, "test"), []
    for title, across in (("its sentence", False), ("its document", True)):
        tagger = tl.Tagger("non_markov", scheme="bioes", across_sentences=across, device=options.device)
        scores = tagger.fit(train, trainer=common.trainer(options, title, max_iter=4)).evaluate(test)
        rows.append(
            {"a name's label from": title} | {name: 100 * scores[name] for name in ("precision", "recall", "f1")}
        )
    common.write_table(rows, options.run_dir / "results.md")


if __name__ == "__main__":
    main()
