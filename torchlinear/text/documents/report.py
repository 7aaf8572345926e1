"""One page of HTML about an evaluation: the scores, the confusions, and the mistakes in their context."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from torchlinear.text.documents.highlighting import PAGE_END, escape, page_start
from torchlinear.text.documents.mistakes import KINDS, Mistakes
from torchlinear.text.metrics import Report, Scores

CONFUSIONS_SHOWN = 30


def report_page(title: str, report: Report, mistakes: Mistakes) -> str:
    """The whole page."""
    return "".join([page_start(title), *_scores(report, mistakes), *_mistakes(report, mistakes), PAGE_END])


def _scores(report: Report, mistakes: Mistakes) -> Iterator[str]:
    if report.spans is None:
        yield f"<p><b>Accuracy {report.accuracy:.2%}</b> on {report.tokens:,} labels.</p>\n"
        rows = [*report.by_part.items(), *report.by_label.items()]
    else:
        spans = report.spans
        yield f"<p><b>F1 {spans.f1:.2%}</b>, precision {spans.precision:.2%} and recall {spans.recall:.2%} "
        yield f"on {spans.gold:,} gold entities.</p>\n"
        rows = [*report.by_type.items(), *report.totals().items()]
    links = (f'<a href="#{_anchor(kind)}">{kind}: {mistakes.counts[kind]:,}</a>' for kind in _kinds(report))
    yield f"<nav>{' '.join(links)}</nav>\n<h2>Scores</h2>\n"
    yield _table(["", "precision", "recall", "F1", "predicted", "gold"], (_score_row(*row) for row in rows))
    if report.spans is not None and mistakes.confusions:
        yield from _confusions("Confusions of types", mistakes.confusions)
    if report.confusions:
        yield from _confusions("Confusions of labels", report.confusions)


def _score_row(name: str, scores: Scores) -> list[str]:
    shares = (f"{100 * share:.2f}" for share in (scores.precision, scores.recall, scores.f1))
    return [name, *shares, f"{scores.predicted:,}", f"{scores.gold:,}"]


def _confusions(heading: str, counts: Mapping[tuple[str, str], int]) -> Iterator[str]:
    commonest = sorted(counts.items(), key=lambda item: -item[1])[:CONFUSIONS_SHOWN]
    yield f"<h2>{heading}</h2>\n"
    yield _table(["gold", "predicted", "count"], ([*pair, f"{count:,}"] for pair, count in commonest))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>\n"
        for name, *cells in rows
    )
    return f'<div class="numbers"><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>\n'


def _kinds(report: Report) -> list[str]:
    """Where every token has a label of its own, only its type can be wrong."""
    return ["Wrong type"] if report.spans is None else list(KINDS)


def _anchor(kind: str) -> str:
    return kind.lower().replace(" ", "-")


def _mistakes(report: Report, mistakes: Mistakes) -> Iterator[str]:
    for kind in _kinds(report):
        kept, count = mistakes.kept[kind], mistakes.counts[kind]
        shown = f" The first {len(kept):,} are shown." if len(kept) < count else ""
        yield f'<h2 id="{_anchor(kind)}">{kind}: {count:,}</h2>\n<p class="quiet">{KINDS[kind]}{shown}</p>\n'
        sides = {"Missed": ["gold"], "Spurious": ["predicted"]}.get(kind, ["gold", "predicted"])
        if kept:
            head = "".join(f"<th>{name}</th>" for name in (*sides, "place"))
            yield f'<table class="mistakes"><thead><tr>{head}</tr></thead><tbody>\n'
            for mistake in kept:
                cells = "".join(f'<td class="tl-text">{getattr(mistake, side)}</td>' for side in sides)
                place = f"{mistake.place}, offset {mistake.offset}" if report.of_characters else mistake.place
                yield f'<tr>{cells}<td class="quiet">{escape(place)}</td></tr>\n'
            yield "</tbody></table>\n"
