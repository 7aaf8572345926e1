import numpy as np
import pytest

from tests.encoders import BERT, GPT2, NEWS, ROBERTA, SENTENCES, T5, XLM_ROBERTA, hub_tokenizer, tiny_tokenizer
from torchlinear.networks.pieces import WordSplitter

ODD = ["", "Ada", "\u200b", "flew", " ", "😀", "New York", "\ud800", "\u00ad", ",", "a-" * 300, "東京", " end ", ""]


def words_of(pieces, splitter, row):
    """The ids of each word of a sequence."""
    part = slice(pieces.offsets[row], pieces.offsets[row + 1] - len(splitter.closing))
    return [ids.tolist() for ids in np.split(pieces.ids[part], np.flatnonzero(pieces.starts[part]))[1:]]


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5, GPT2, pytest.param(XLM_ROBERTA, marks=pytest.mark.slow)])
def test_the_pieces_are_those_of_running_text_and_each_word_gets_its_own(name):
    tokenizer = hub_tokenizer(name)
    tokenizer(["leaves settings", "behind"], padding=bool(tokenizer.pad_token), truncation=True, max_length=3)
    splitter = WordSplitter.of(tokenizer)
    pieces = splitter.split([*NEWS, [], ODD])
    for row, words in enumerate([*NEWS, []]):
        assert (
            pieces.ids[pieces.offsets[row] : pieces.offsets[row + 1]].tolist() == tokenizer(" ".join(words)).input_ids
        )
        assert [tokenizer.decode(ids).replace(" ", "") for ids in words_of(pieces, splitter, row)] == words

    odd = words_of(pieces, splitter, len(NEWS) + 1)
    assert len(odd) == len(ODD) and len(odd[10]) >= 300
    assert odd[0] == odd[4] == odd[-1] == [splitter.unknown_id]
    for word in (1, 3, 6, 9, 12):
        assert tokenizer.decode(odd[word]).strip() == ODD[word].strip()


def test_a_sequence_gets_the_same_pieces_among_thousands():
    splitter = WordSplitter.of(tiny_tokenizer())
    sequences = [[], *SENTENCES, ["", "\u200b"]]
    alone, together = [splitter.split([words]) for words in sequences], splitter.split(iter(sequences * 500))
    assert together.ids.tolist() == [piece for pieces in alone for piece in pieces.ids] * 500
    assert together.starts.tolist() == [start for pieces in alone for start in pieces.starts] * 500
    assert len(splitter.split([])) == 0


def test_batches_are_cut_by_length_and_padded():
    pieces = WordSplitter.of(tiny_tokenizer()).split(["ada"] * length for length in (1, 30, 0, 6, 2, 5))
    assert [rows.tolist() for rows in pieces.by_length(20)] == [[1], [3, 5], [4, 0, 2]]
    assert [rows.tolist() for rows in pieces.by_length(1000, 4)] == [[1, 3, 5, 4], [0, 2]]
    batch = pieces.collate([0, 2, 4], padding_id=9)
    assert batch.ids.tolist() == [[2, 5, 3, 9], [2, 3, 9, 9], [2, 5, 5, 3]]
    assert batch.mask.equal((batch.ids != 9).long())
    assert (batch.words.tolist(), batch.offsets.tolist()) == ([1, 9, 10], [0, 1, 1, 3])


@pytest.mark.parametrize(("bad", "cause"), [("ada wrote", "not a string"), (["ada", None], "list of strings")])
def test_what_is_no_list_of_words_is_refused_with_its_place(bad, cause):
    with pytest.raises(TypeError, match=f"sentence 1 .*{cause}"):
        WordSplitter.of(tiny_tokenizer()).split([["ada"], bad])
