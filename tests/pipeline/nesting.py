"""Tiny corpora with nested entities, entities with gaps, and labels with parts."""

import random

import torchlinear as tl

NESTED = "The New York Stock Exchange fell today."
GAPPED = "The New York and Chicago Stock Exchanges fell today."
DOCUMENTS = [
    tl.Document(NESTED, [(4, 27, "ORG"), (4, 12, "LOC")]),
    tl.Document(GAPPED, [([(4, 12), (25, 40)], "ORG"), (17, 40, "ORG"), (4, 12, "LOC"), (17, 24, "LOC")]),
    tl.Document("Chicago fell.", [(0, 7, "LOC")]),
    tl.Document("New York and Chicago fell today.", [(0, 8, "LOC"), (13, 20, "LOC")]),
]

PHRASES = [
    ("fell", "O"),
    ("York", "B-LOC"),
    ("York", "B-LOC|B-ORG"),
    ("New York", "B-LOC I-LOC"),
    ("York Bank", "B-ORG|B-LOC I-ORG"),
    ("Bank York", "B-ORG I-ORG|B-LOC"),
    ("New York Bank", "B-ORG|B-ORG I-ORG|I-ORG I-ORG"),
    ("New and Bank", "B-ORG G-ORG I-ORG"),
    ("New York Bank", "B-ORG G-ORG|B-ORG I-ORG|I-ORG"),
]
WORDS = [("cat", "NOUN|Case=Nom|Number=Sing"), ("cats", "NOUN|Case=Nom|Number=Plur"), ("runs", "VERB|Number=Sing")]
WORDS += [("cat", "NOUN|Case=Acc|Number=Sing"), ("and", "CCONJ|_"), ("runs", "NOUN|Case=Acc|Number=Plur")]


def sentences_of(phrases, count=40):
    chance = random.Random(0)
    rows = [chance.choices(phrases, k=chance.randint(1, 3)) for _ in range(count)]
    return tuple([" ".join(phrase[side] for phrase in row).split() for row in rows] for side in (0, 1))


LAYERED, WITH_PARTS = sentences_of(PHRASES), sentences_of(WORDS)
