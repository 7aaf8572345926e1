"""Small documents, and corpora in columns as running text."""

from itertools import pairwise

import torchlinear as tl
from torchlinear.text import schemes

QUIET = tl.Trainer(run_dir=None)


def _space(before, word):
    return "" if word in tuple(".,;:!?)") or before in tuple("(¿¡") else " "


def as_text(words):
    return words[0] + "".join(_space(before, word) + word for before, word in pairwise(words))


def as_document(sentences, labels, between=" "):
    """Sentences as running text, with punctuation set against its words as people write it."""
    text, entities = "", []
    for words, tags in zip(sentences, labels):
        starts = []
        for before, word in zip(["", *words], words):
            text += (_space(before, word) if before or between == " " else between) if text else ""
            starts.append(len(text))
            text += word
        entities += [(starts[s], starts[e - 1] + len(words[e - 1]), kind) for s, e, kind in schemes.spans(tags)]
    return tl.Document(text, entities)


def _story(first, second, place):
    inside = ["B-LOC", *["I-LOC"] * (len(place) - 1)]
    sentences = [["😀", first, "flew", "to", *place, "."], [second, "met", first, "in", *place, "."]]
    return as_document(sentences, [["O", "B-PER", "O", "O", *inside, "O"], ["B-PER", "O", "B-PER", "O", *inside, "O"]])


DOCUMENTS = [
    _story(first, second, place)
    for first, second in (("Ada", "Tom"), ("Zoë", "Ada"), ("Tom", "Zoë"))
    for place in (["Rome"], ["New", "York"], ["Köln"])
]
