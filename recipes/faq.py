"""Segmenting FAQs into questions and answers: train on one part, test on the others (McCallum et al. 2000).

With --extract FILE, train on all the FAQs instead, and print that file's question-answer pairs as JSON lines.
"""

import argparse
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torchlinear as tl
from recipes import common, faq_labels
from torchlinear.text.metrics import segmentation_scores
from torchlinear.text.readers import read_lines

MODELS = {
    "ME-Stateless": ("maxent", {"features": "lines", "pairs": "all"}),
    "TokenHMM": ("token_hmm", {}),
    "FeatureHMM": ("feature_hmm", {}),
    "MEMM": ("mccallum", {"pairs": "all"}),
    "CRF": ("crf", {"features": "lines", "pairs": "all"}),
    "MEMM with centered": ("mccallum", {"features": "lines+", "pairs": "all"}),
}


def available() -> dict[str, list[faq_labels.Part]]:
    """Return the FAQs that can be found, and say which cannot."""
    faqs = {}
    for name in faq_labels.FAQS:
        try:
            faqs[name] = faq_labels.load(name)
        except OSError as error:
            print(f"Leaving out the {name} FAQ: {error}", file=sys.stderr)
    if not faqs:
        raise SystemExit("No FAQ was found; docs/results.md says where to get them.")
    return faqs


def compare(options: argparse.Namespace) -> None:
    """Write each model's precision / recall for each FAQ, averaged over the choices of the training part."""
    faqs, rows = available(), []
    for title, (kind, settings) in MODELS.items():
        if options.model not in (None, title):
            continue
        scores = {}
        for name, parts in faqs.items():
            # A part with no question teaches nothing.
            parts = [part for part in parts if "question" in part[1]]
            parts = sorted(parts, key=lambda part: len(part[0]))[:2] if options.quick else parts
            trials = []
            for number, (lines, labels) in enumerate(parts):
                trainer = common.trainer(options, None if number else f"{name}/{title}", max_iter=100)
                tagger = tl.Tagger(kind, device=options.device, **settings).fit([lines], [labels], trainer=trainer)
                documents, gold = zip(*parts[:number], *parts[number + 1 :])
                trials.append(segmentation_scores(gold, tagger.predict(documents)))
            scores[name] = mean(trial.precision for trial in trials), mean(trial.recall for trial in trials)
        scores["mean"] = tuple(map(mean, zip(*scores.values())))
        rows.append({"model": title} | {name: "{:.3f} / {:.3f}".format(*pair) for name, pair in scores.items()})
    common.write_table(rows, options.run_dir / "results.md")


def question_answer_pairs(lines: list[str], labels: list[str]) -> Iterator[dict[str, str]]:
    """Yield each run of question lines with the run after it, which answers it even if it looks like a tail."""
    runs = itertools.groupby(zip(labels, lines), key=lambda pair: pair[0])
    segments = [(label, textwrap.dedent("\n".join(line for _, line in run)).strip()) for label, run in runs]
    for (label, text), (_, answer) in itertools.pairwise([*segments, ("tail", "")]):
        if label == "question":
            yield {"question": " ".join(text.split()), "answer": answer}


def main(arguments: list[str] | None = None) -> None:
    flags = common.parser(__doc__, "faq")
    flags.add_argument("--extract", type=Path, metavar="FILE", help="a FAQ in plain text")
    flags.add_argument("--model", choices=MODELS, help="compare only this one")
    options = flags.parse_args(arguments)
    if options.extract is None:
        compare(options)
        return
    lines = [line.rstrip() for line in read_lines(options.extract)]
    documents, labels = zip(*(part for parts in available().values() for part in parts))
    kind, settings = MODELS["CRF"]
    tagger = tl.Tagger(kind, device=options.device, **settings)
    tagger.fit(documents, labels, trainer=common.trainer(options, "extract", max_iter=100))
    for pair in question_answer_pairs(lines, tagger.tag(lines)):
        print(json.dumps(pair))


if __name__ == "__main__":
    main()
