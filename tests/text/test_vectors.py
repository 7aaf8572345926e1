"""Files of static vectors."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from torchlinear.text.vectors.reading import read_vectors
from torchlinear.text.vectors.table import NORM, WordVectors

GLOVE = "the 0.5 -1 2e-1\n1999 1 2 3\n. . . 4 5 6\nÉva 7 8 9\n"
FORMS = {
    "glove": GLOVE.encode(),
    "fasttext": ("4 3\n" + GLOVE.replace("\n", " \n")).encode(),
    "windows": GLOVE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "tabs": GLOVE.replace(" ", "\t").encode(),
    "compressed": gzip.compress(GLOVE.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_vectors(form):
    path = Path("vectors.txt.gz" if form == "compressed" else "vectors.txt")
    path.write_bytes(FORMS[form])
    words, table = read_vectors(path)
    assert words == ["the", "1999", ". . .", "Éva"]
    assert np.allclose(table, [[0.5, -1, 0.2], [1, 2, 3], [4, 5, 6], [7, 8, 9]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no vectors"),
        ("just words\n", "1: expected a word and its vector"),
        ("a 1 2\nb 1\n", "2: expected a word and 2 numbers, got 1"),
        ("a 1 2\nb 1 2 3\n", "2: expected a word and 2 numbers, got 3"),
        ("a 1 2\nb 1 nan\n", "2: 'nan' is not a usable number"),
        ("a 1 2\nb 0,5 1\n", "2: '0,5' is not a usable number"),
        ("a 0,5 1\nb 0,5 1\n", "1: '0,5' is not a usable number"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message):
    Path("vectors.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_vectors("vectors.txt")


def test_a_word_is_found_as_it_is_then_in_lower_case_and_else_has_no_vector():
    table = np.array([[2, 1], [0, 1], [1, 4], [1, -2]], np.float32)
    vectors = WordVectors.scaled(table, ["us", "US", "e\u0301va", "us"])
    assert np.allclose(vectors.vectors(["US", "Us", "\u00c9va", "them"]) / NORM, [[-1, 0], [1, 0], [0, 1], [0, 0]])
