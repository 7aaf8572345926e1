import random
from html.parser import HTMLParser

from torchlinear.text.documents import Document, write_documents
from torchlinear.text.documents.mistakes import Mistakes
from torchlinear.text.documents.report import report_page
from torchlinear.text.metrics import evaluate

ATTACK = "<script>alert(1)</script><img src=x>\"'&amp;"


class Page(HTMLParser):
    """The text of a page without the captions, how many marks lie over each character, and the captions."""

    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.text, self.depths, self.captions = [], set(), "", [], ""
        self.feed(html)
        assert self.open == []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if "small" in self.open:
            self.captions += data + "|"
        elif "style" not in self.open:
            self.text += data
            self.depths += [self.open.count("mark")] * len(data)


def test_every_character_has_a_mark_for_each_entity_over_it():
    generator, text = random.Random(0), "a<b>&c d\ne😀fghij"
    for _ in range(100):
        edges = [sorted(generator.sample(range(len(text) + 1), generator.choice([2, 4]))) for _ in range(4)]
        document = Document(text, [(list(zip(own[::2], own[1::2])), "X") for own in edges])
        parts = [part for entity in document.entities for part in entity.ranges]
        page = Page(document._repr_html_())
        assert page.text == text
        assert page.depths == [sum(start <= offset < end for start, end in parts) for offset in range(len(text))]
        assert page.captions.count("X") == len(parts)


def test_a_users_text_stays_text(tmp_path):
    gold = Document(ATTACK, [{"start": 0, "end": 8, "type": ATTACK, "probability": 0.875}], data={"id": ATTACK})
    write_documents([gold], tmp_path / "page.html", "html")
    mistakes = Mistakes()
    mistakes.add(gold, Document(ATTACK, [(0, 8, "<img>")]), ATTACK)
    report = report_page(ATTACK, evaluate([[f"B-{ATTACK}"]], [["B-<img>"]]), mistakes)
    for html in (gold._repr_html_(), (tmp_path / "page.html").read_text("utf-8"), report):
        page = Page(html)
        assert not page.tags & {"script", "img", "link"}
        assert ATTACK in page.text and f"{ATTACK} |0.88" in page.captions


def test_mistakes_are_sorted_into_four_kinds():
    text = "Ada met Bob in New York City at Acme on Monday"
    gold = Document(text, [(0, 3, "PER"), (8, 11, "PER"), (15, 28, "LOC"), (32, 36, "ORG")])
    found = Document(text, [(0, 3, "PER"), (15, 18, "LOC"), (19, 28, "ORG"), (32, 36, "LOC"), (40, 46, "PER")])
    mistakes = Mistakes()
    mistakes.add(gold, found, "here")

    def marked(html):
        page = Page(html)
        return "".join(character for character, depth in zip(page.text, page.depths) if depth)

    assert {kind: [(marked(m.gold), marked(m.predicted)) for m in kept] for kind, kept in mistakes.kept.items()} == {
        "Missed": [("Bob", "")],
        "Spurious": [("", "Monday")],
        "Wrong type": [("Acme", "Acme")],
        "Wrong boundary": [("New York City", "NewYork City")],
    }
    assert mistakes.confusions == {("ORG", "LOC"): 1}
