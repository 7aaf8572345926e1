import random
import unicodedata
from itertools import pairwise

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlinear.text.documents import Document
from torchlinear.text.documents.tokenizer import MAX_SENTENCE_TOKENS, TOKENIZERS, is_blank, split, tokens_of
from torchlinear.text.errors import InputError

FAMILY = "👨\u200d👩\u200d👧"


def sentences(text, tokenizer="words"):
    return [" ".join(sentence.words) for sentence in split(text, tokenizer)]


# Stored models rely on these rules. A change that fails here needs a new name for the tokenizer.
@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Paris–Rome/Oslo, well-known--no—yes", "Paris – Rome / Oslo , well - known -- no — yes"),
        ("Dr. Who of the U.S. (EE.UU.), e.g. Acme Inc.", "Dr. Who of the U.S. ( EE.UU. ) , e.g. Acme Inc ."),
        ("Ada's l'Europe O’Brien don't", "Ada 's l ' Europe O ’ Brien don 't"),
        ("$1,000.50 at 12:30pm, 3.Next CD4+ 5%", "$ 1,000.50 at 12:30pm , 3 . Next CD4 + 5 %"),
        (
            "(see https://a.org/x?y=1&z.) or www.b.de, a.b@c.org.",
            "( see https://a.org/x?y=1&z . ) or www.b.de , a.b@c.org .",
        ),
        (f"Ada😀{FAMILY}👍🏽🇩🇰🇸🇪❤️Rome", f"Ada 😀 {FAMILY} 👍🏽 🇩🇰 🇸🇪 ❤️ Rome"),
        ("他2004年在IBM。コーヒー", "他 2004 年 在 IBM 。 コ ー ヒ ー"),
        ("ที่นี่ 서울에서 हिन्दी می\u200cروم", "ที่ นี่ 서울에서 हिन्दी می\u200cروم"),
        ("a\xa0b\u200bc\x00d\ud83de... @f #g_h", "a b c d e ... @ f # g _ h"),
    ],
)
def test_tokens(text, tokens):
    assert tokens_of(text) == tokens.split(" ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mr. J. Smith left. He ran! Why? No.", ["Mr. J . Smith left .", "He ran !", "Why ?", "No ."]),
        ("See Fig. 2 by Li et al. 2004. E. coli grew.", ["See Fig . 2 by Li et al . 2004 .", "E . coli grew ."]),
        ('"Go." "Now?!" he said. (Yes.) No', ['" Go . "', '" Now ? ! " he said .', "( Yes . )", "No"]),
        ("他来了。“好。”我走", ["他 来 了 。", "“ 好 。 ”", "我 走"]),
        ("Title\nAda Lovelace\n\nand so\non", ["Title", "Ada Lovelace", "and so on"]),
        (
            "Last week she flew all the way to New\nYork.\nthen",
            ["Last week she flew all the way to New York .", "then"],
        ),
        (" \r\n", []),
    ],
)
def test_sentences(text, expected):
    assert sentences(text) == expected
    assert sentences(unicodedata.normalize("NFD", text.replace("\n", "\r\n"))) == expected


def test_the_other_tokenizers():
    assert sentences("Mr. X left . He\nran,fast\r\n", "whitespace") == ["Mr. X left . He", "ran,fast"]
    assert sentences("Zoe\u0308 1. A", "characters") == ["Z o ë 1 .", "A"]
    assert sentences("AT&T's 1.000,5-km rod/cone, a - b. C", "compounds") == [
        "AT&T 's 1.000,5-km rod/cone , a - b .",
        "C",
    ]
    assert sentences("A-b. C", "compound-paragraphs") == ["A-b . C"]
    assert sentences("A b. C d!\nE f", "paragraphs") == ["A b . C d !", "E f"]
    assert [len(sentence.words) for sentence in split("A b. " * 200, "paragraphs")] == [501, 99]
    with pytest.raises(ValueError, match="unknown tokenizer 'spacy'; choose from words"):
        split("a", "spacy")


@settings(max_examples=150)
@given(st.text() | st.text("aA.1 \r\n'\u0301\u200d😀。中@:/"), st.sampled_from(TOKENIZERS))
def test_tokens_are_slices_in_order_that_leave_out_only_blanks(text, tokenizer):
    tokens = [pair for sentence in split(text, tokenizer) for pair in zip(*sentence)]
    assert all(word == unicodedata.normalize("NFC", text[start:end]) != "" for word, (start, end) in tokens)
    edges = [0, *(edge for _, offsets in tokens for edge in offsets), len(text)]
    assert edges == sorted(edges)
    left_out = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2]))
    assert regex.fullmatch(r"[\s\p{Cc}\u200b\ufeff]*", left_out) and all(map(is_blank, left_out))


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_text_in_pieces_is_cut_as_the_whole_is(tokenizer):
    generator = random.Random(0)
    bits = ["Ada's", " ", ". ", "\r\n", "U.S.", FAMILY, "中", "http://a.b/c", "1,000", "e\u0301", "x" * 90]
    text = "".join(generator.choices(bits, k=1500)) + " " * 9000 + "y" * 9000
    cuts = [0, *sorted(generator.sample(range(len(text)), 400)), len(text)]
    assert list(split((text[start:end] for start, end in pairwise(cuts)), tokenizer)) == list(split(text, tokenizer))


def test_a_sentence_that_never_ends_is_cut():
    assert [len(sentence.words) for sentence in split("a " * (MAX_SENTENCE_TOKENS + 5))] == [MAX_SENTENCE_TOKENS, 5]


def test_a_users_own_tokens():
    text = "New-York won. It did"
    flat = Document(text, tokens=["New-York", "won", ".", "It", "did"]).sentences
    assert flat == [(["New-York", "won", "."], [(0, 8), (9, 12), (12, 13)]), (["It", "did"], [(14, 16), (17, 20)])]
    assert Document(text, tokens=[sentence.offsets for sentence in flat]).sentences == flat
    assert [s.words for s in Document(text, tokens=[["New-York"], ["won", "It"]]).sentences] == [
        ["New-York"],
        ["won", "It"],
    ]
    for tokens, message in [
        (["won"], "'won' is not next"),
        ([(0, 3), (2, 5)], "out of order"),
        ("New", "a list of words"),
    ]:
        with pytest.raises(InputError, match=message):
            Document(text, tokens=tokens)
