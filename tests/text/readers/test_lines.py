import gzip
import io
import lzma
import unicodedata
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.readers.reading import FILES
from torchlinear.text.readers import ReadingNotice, decoding, read_lines
from torchlinear.text.readers.lines import TextFile

pytestmark = pytest.mark.filterwarnings("error")

LINES = ["José\tB-PER", "", "naïve “quote” €5", "a\xa0b\x0bc\u2028d", "end"]
TEXT = "\n".join(LINES) + "\n"


class Dripping:
    """A pipe that delivers a few bytes at a time."""

    def __init__(self, data, size):
        self.stream, self.size = io.BytesIO(data), size

    def read1(self, size):
        return self.stream.read(self.size)


def lines_of(data, **options):
    return list(read_lines(io.BytesIO(data), **options))


SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no last newline": TEXT[:-1].encode(),
    "ctrl-z": TEXT.encode() + b"\x1a",
    "mark": TEXT.encode("utf-8-sig"),
    "joined files with marks": "José\tB-PER\n".encode("utf-8-sig") + TEXT.partition("\n")[2].encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "gzip members": gzip.compress(TEXT[:20].encode()) + gzip.compress(TEXT[20:].encode()) + b"\0\0",
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_every_way_of_saving_gives_the_same_lines(form, size):
    assert list(read_lines(Dripping(SAVED[form], size))) == LINES


def test_doubled_carriage_returns_are_one_line_end():
    assert lines_of(b"a\r\r\nb\r\r\n\r\r\nc") == ["a", "b", "", "c"]


@given(
    st.lists(st.text(st.characters(codec="utf-8", min_codepoint=32, exclude_characters="\ufeff"), max_size=8)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 9),
)
def test_any_text_survives_any_cutting(texts, end, encoding, size):
    data = "".join(f"-{text}{end}" for text in texts).encode(encoding)
    assert list(read_lines(Dripping(data, size))) == [unicodedata.normalize("NFC", f"-{text}") for text in texts]


@pytest.mark.parametrize("ascii_lines", [0, 50_000])
def test_windows_1252_is_read_with_a_notice(ascii_lines):
    data = b"plain\n" * ascii_lines + "café “€”\n".encode("cp1252") + b"\x81"
    with pytest.warns(ReadingNotice, match=rf"not UTF-8 \(line {ascii_lines + 1}\)"):
        assert lines_of(data)[-2:] == ["café “€”", "\x81"]


def test_a_given_encoding_overrides():
    assert lines_of("Москва\n".encode("cp1251"), encoding="cp1251") == ["Москва"]
    with pytest.raises(ValueError, match="line 2: byte 0xe9 is not valid utf-8"):
        lines_of(b"a\ncaf\xe9 \n", encoding="utf-8")
    for name in ("klingon", "hex", "rot13"):
        with pytest.raises(ValueError, match="unknown encoding"):
            lines_of(b"a", encoding=name)


@pytest.mark.parametrize("gap", [0, 50_000])
@pytest.mark.parametrize("encodings", [("utf-8", "latin-1"), ("latin-1", "utf-8")])
def test_mixed_encodings_are_refused(gap, encodings):
    warnings.simplefilter("ignore", ReadingNotice)
    with pytest.raises(ValueError, match=r"line \d+: .*UTF-8"):
        lines_of("café\n".encode(encodings[0]) + b"plain\n" * gap + "café\n".encode(encodings[1]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(TEXT.encode(), mtime=0)[:-5], "was cut"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-8] + bytes(8), "damaged"),
        (b"PK\x03\x04\x14\x00 and so on", "of the type zip"),
        (b"PAR1\x15\x04\x15\x00", "of the type parquet"),
        (lzma.compress(TEXT.encode()), "of the type xz"),
        ((FILES / "euc-jp.txt").read_bytes(), "neither UTF-8 nor Windows-1252; it looks like EUC-JP"),
        (b"one line\nand \x00 another\n", "line 2: a NUL"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        lines_of(data)


def test_a_gzip_bomb_is_refused_early(monkeypatch):
    monkeypatch.setattr(decoding, "EXPANSION_ALLOWANCE", 1 << 16)
    count, packed = 0, gzip.compress(b"x" * 99 + b"\n" * 20_000_000)
    with pytest.raises(ValueError, match="gzip bomb"):
        for _ in read_lines(io.BytesIO(packed)):
            count += 1
    assert count < (1 << 16) + 200 * len(packed)


def test_an_endless_line_is_refused():
    class Endless:
        def read1(self, size):
            return b"x" * size

    with pytest.raises(ValueError, match="line 1: longer than the limit of 10,000,000"):
        list(read_lines(Endless()))


def test_a_file_opened_as_text_is_refused():
    with pytest.raises(TypeError, match="binary mode"):
        read_lines(io.StringIO("a"))


def test_a_gzip_bomb_on_disk_is_refused_before_a_line_is_parsed(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(b"a O\n" * 10_000_000))
    with pytest.raises(ValueError, match="gzip bomb"):
        TextFile(tmp_path / "bomb").head()


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder; give one file"):
        list(read_lines(tmp_path))


def test_the_notice_names_an_encoding_that_fits_better():
    with pytest.warns(ReadingNotice, match="it looks like Windows-1251"):
        lines_of("Москва B-LOC\nстолица O\nРоссии B-LOC\n".encode("cp1251"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pieces_keep_line_ends_and_decomposed_accents(encoding):
    text = "Jose\u0301\r\nb\rc\n"
    assert "".join(TextFile(Dripping(text.encode(encoding), 3)).pieces()) == text


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("start", [decoding.BLOCK_BYTES - 3, 0])
def test_a_character_that_a_block_cuts_is_still_utf8(start, shift):
    text = "a" * (start + shift) + "語" * 50_000
    assert lines_of(text.encode()) == [text]


def test_control_characters_do_not_hide_utf8():
    assert lines_of("\x1b[1m é \x1b[0m\n".encode()) == ["\x1b[1m é \x1b[0m"]
