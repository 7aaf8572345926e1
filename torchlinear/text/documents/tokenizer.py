"""Cutting text into sentences and tokens that keep their offsets, in one pass and in constant memory.

A model file names its tokenizer, so that the model tags as it trained. The rules under a name must therefore never
change: better rules need a new name. They rest on Unicode's character properties. They cut finely, because a tagger
can join two tokens into one entity but cannot end an entity inside a token.
"""

import functools
import operator
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import regex

from torchlinear.text.errors import InputError, InputTypeError, quote

Tokenizer = Literal["words", "compounds", "paragraphs", "compound-paragraphs", "whitespace", "characters"]
TOKENIZERS = get_args(Tokenizer)
DEFAULT_TOKENIZER = "words"
MAX_SENTENCE_TOKENS = 2000  # A longer one is cut, so that memory has a bound whatever the text.
# The tokenizer that has the same tokens as each of these, and keeps the sentences of a paragraph together.
PARAGRAPHS = {"words": "paragraphs", "compounds": "compound-paragraphs"}
PARAGRAPH_TOKENS = 500  # There, a stop ends only a sequence of at least this many.

# No pattern below reads further than this from the start of its token.
_REACH = 4096
_LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
_BLANK = r"\s\p{Cc}\p{Cs}\u200b\ufeff"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=Complex_Context}\u30fc\uff70"
_ATTACHED = r"\p{M}\p{Emoji_Modifier}\xad\u200c\u200d\U000e0020-\U000e007f"  # These belong to the character before.
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
_IN_WORD = rf"[[\p{{L}}\p{{N}}{_ATTACHED}]--[{_UNSPACED}\p{{Emoji_Modifier}}]]"
_IN_ADDRESS = rf"[^{_BLANK}{_UNSPACED}\p{{Extended_Pictographic}}<>\"“”«»()\[\]\u3000-\u303f\uff00-\uff65]"
_FLAG = r"\p{Regional_Indicator}{2}"
_CHARACTER = rf"{_FLAG}|[^{_BLANK}](?:\u200d\p{{Extended_Pictographic}}|[{_ATTACHED}]){{0,30}}"
# These keep their full stop, as they do in treebanks.
_TITLES = "mr|mrs|ms|dr|dra|prof|st|sr|sra|srta|jr|mme|mlle|hr|fr|mt|vs"
# A full stop after these ends no sentence, but is a token, since some people mark "Acme Inc" and others "Acme Inc.".
_ABBREVIATIONS = frozenset(
    {"inc", "corp", "co", "ltd", "bros", "dept", "univ", "ave", "blvd", "rd", "avda"}
    | {"gen", "gov", "sen", "rep", "rev", "col", "lt", "sgt", "capt"}
    | {"fig", "figs", "eq", "ref", "vol", "pp", "nr", "al", "cf", "ca", "approx", "sp", "spp", "bzw", "vgl"}
    | {"jan", "feb", "apr", "aug", "sep", "sept", "oct", "nov", "dec"}
)
_WHOLE = [
    r"[A-Za-z]{1,200}+(?=[ ,])",  # Most tokens; only a short cut.
    rf"(?i:https?://|ftp://|www\.){_IN_ADDRESS}{{1,2000}}(?<![.,;:!?'’…])",
    r"[A-Za-z0-9][A-Za-z0-9._+\-]{0,63}+@[A-Za-z0-9\-]{1,63}+(?:\.[A-Za-z0-9\-]{1,63}+){1,8}",
    rf"(?:(?:[\p{{Lu}}\p{{Ll}}]\p{{M}}{{0,3}}){{1,2}}\.){{2,8}}(?!{_LETTER})",  # U.S., e.g., EE.UU.
    rf"(?i:{_TITLES})\.",
]
_RUN = rf"{_LETTER}{_IN_WORD}{{0,200}}+"
_COMPOUND = rf"{_RUN}(?:(?:[\-./&+_:]|(?<=\d),(?=\d)){_RUN}){{1,8}}+"  # Coca-Cola, AT&T, 1983-84
_FINE = [
    rf"\d{{1,30}}+(?:[.,:]\d{{1,30}}+){{1,8}}{_IN_WORD}{{0,200}}",  # 3.14, 1,000, 12:30pm
    rf"{_LETTER}{_IN_WORD}{{0,1000}}",
    rf"(?<={_IN_WORD})['’](?i:s|t|d|m|re|ve|ll)(?!{_IN_WORD})",
    r"\.{2,30}|-{2,30}",
    _CHARACTER,
]
_PATTERNS = {
    "words": "|".join([*_WHOLE, *_FINE]),
    "compounds": "|".join([*_WHOLE, _COMPOUND, *_FINE]),
    "whitespace": rf"[^{_BLANK}]{{1,2000}}",
    "characters": _CHARACTER,
}
_PATTERNS |= {whole: _PATTERNS[name] for name, whole in PARAGRAPHS.items()}
_STOPS = frozenset(".!?…‼⁇⁈⁉؟۔।॥።։။។")
_WIDE_STOPS = frozenset("。！？｡")  # No space follows these.
_CLOSERS = frozenset("\"')]}»”’」』）】》")
# A line with this many tokens and no stop at its end was probably wrapped, so its sentence goes on.
_WRAPPED_LINE = range(6, 26)


class Sentence(NamedTuple):
    """The tokens of a sentence, with their accents composed, and the (start, end) of each in the text."""

    words: list[str]
    offsets: list[tuple[int, int]]


_Token = tuple[str, int, int, int]  # A word, its start and end, and the number of line breaks just before it.


def check_tokenizer(name: object) -> str:
    """The name, if it is one of `TOKENIZERS`."""
    if not isinstance(name, str) or name not in TOKENIZERS:
        raise ValueError(f"unknown tokenizer {quote(name)}; choose from {', '.join(TOKENIZERS)}")
    return name


def split(text: str | Iterable[str], tokenizer: str = "words") -> Iterator[Sentence]:
    """The sentences of a text, which may come in pieces that are cut anywhere.

    Args:
        text: a string, or its pieces in order.
        tokenizer: one of `TOKENIZERS`, which docs/documents.md describes.
    """
    tokens = _tokens([text] if isinstance(text, str) else text, _pattern(check_tokenizer(tokenizer)))
    return _sentences(tokens, tokenizer)


def tokens_of(text: str, tokenizer: str = "words") -> list[str]:
    """The tokens of a phrase."""
    return [word for sentence in split(text, tokenizer) for word in sentence.words]


def word_at(text: str, start: int, end: int) -> str:
    """A piece of the text as a model sees it."""
    return unicodedata.normalize("NFC", text[start:end])


def is_blank(character: str) -> bool:
    """Whether no tokenizer puts this character in a token: white space, and what is as invisible."""
    return _pattern("characters").match(character) is None or character in _LINE_BREAKS


@functools.cache
def _pattern(tokenizer: str) -> Any:
    return regex.compile(rf"(?=[^ ])(?:{_PATTERNS[tokenizer]}|\r\n|[{_LINE_BREAKS}])", regex.VERSION1)


def _tokens(pieces: Iterable[str], pattern: Any) -> Iterator[_Token]:
    text, base, position, line_breaks = "", 0, 0, 0  # `text` starts at offset `base`, and is read up to `position`.
    for piece in chain(pieces, [None]):
        text += piece or ""
        settled = len(text) if piece is None else len(text) - _REACH
        if settled <= position:
            continue
        for match in pattern.finditer(text, position):
            start, end = match.span()
            if start >= settled:
                break
            word, position = text[start:end], end
            if word[0] in _LINE_BREAKS:
                line_breaks += 1
            else:
                yield word if word.isascii() else word_at(text, start, end), base + start, base + end, line_breaks
                line_breaks = 0
        done = max(position, settled) - 1  # One pattern looks back a character.
        text, base, position = text[done:], base + done, 1


def _sentences(tokens: Iterable[_Token], tokenizer: str = "words") -> Iterator[Sentence]:
    by_line, shortest = tokenizer == "whitespace", PARAGRAPH_TOKENS if tokenizer in PARAGRAPHS.values() else 0
    words: list[str] = []
    offsets: list[tuple[int, int]] = []
    stop, in_line = "", 0  # The stop that ends the sentence so far, if any; and the number of tokens in this line.
    for word, start, end, line_breaks in tokens:
        if words and (stop or line_breaks or len(words) >= MAX_SENTENCE_TOKENS):
            if line_breaks > 1 or len(words) >= MAX_SENTENCE_TOKENS or by_line:
                ends = True
            elif line_breaks:
                ends = bool(stop) or not (word[0].islower() or in_line in _WRAPPED_LINE)
            elif (
                len(words) < shortest
                or word in _STOPS
                or word in _WIDE_STOPS
                or (word in _CLOSERS and _closes(word, start, offsets))
            ):
                ends = False
            else:
                ends = stop in _WIDE_STOPS or (start > offsets[-1][1] and not word[0].islower() and word not in ",;:")
            if ends:
                yield Sentence(words, offsets)
                words, offsets, stop = [], [], ""
        if word[0] in _STOPS or word in _WIDE_STOPS:
            shortened = word == "." and bool(words) and offsets[-1][1] == start and _is_abbreviation(words[-1])
            stop = "" if shortened or by_line else word
        elif word not in _CLOSERS:
            stop = ""
        in_line = 1 if line_breaks else in_line + 1
        words.append(word)
        offsets.append((start, end))
    if words:
        yield Sentence(words, offsets)


def _closes(word: str, start: int, offsets: Sequence[tuple[int, int]]) -> bool:
    """A straight quotation mark after a space opens the next sentence. Other closing marks belong to this one."""
    return word not in "\"'" or start == offsets[-1][1]


def _is_abbreviation(word: str) -> bool:
    return (len(word) == 1 and word.isupper()) or word.lower() in _ABBREVIATIONS


def given_sentences(text: str, tokens: Sequence[Any]) -> list[Sentence]:
    """Find a user's own tokens in the text. If they are not grouped in sentences, the usual rules group them."""
    if isinstance(tokens, str) or not isinstance(tokens, Sequence):
        raise InputTypeError(f"tokens must be a list of words, or of sentences of words; got {quote(tokens)}")
    grouped = not all(map(_is_token, tokens))
    sentences, position = list[Sentence](), 0
    for group in tokens if grouped else [tokens]:
        if isinstance(group, str) or not isinstance(group, Sequence) or not all(map(_is_token, group)):
            raise InputTypeError(f"expected a sentence of words or of (start, end) pairs, got {quote(group)}")
        found = []
        for token in group:
            start, end = _locate(text, token, position)
            line_breaks = len(f"{text[position:start]}.".splitlines()) - 1
            found.append((word_at(text, start, end), start, end, line_breaks))
            position = end
        if not grouped:
            sentences += _sentences(found)
        elif found:
            sentences.append(Sentence([token[0] for token in found], [token[1:3] for token in found]))
    return sentences


def _is_token(token: object) -> bool:
    is_pair = isinstance(token, Sequence) and len(token) == 2 and all(hasattr(end, "__index__") for end in token)
    return isinstance(token, str) or is_pair


def _locate(text: str, token: str | Sequence[int], position: int) -> tuple[int, int]:
    if isinstance(token, str):
        start = text.find(token, position)
        if not token or start < 0 or any(map(str.isalnum, text[position:start])):
            raise InputError(
                f"the token {quote(token)} is not next in the text, which goes on {quote(text[position:][:30])} "
                f"at {position}; give the tokens as the text spells them, or as (start, end) pairs"
            )
        return start, start + len(token)
    start, end = map(operator.index, token)
    if not position <= start < end <= len(text):
        raise InputError(f"the token at {start} to {end} is empty, out of order, or outside the {len(text)} characters")
    return start, end
