"""The tests on a line of text of McCallum, Freitag and Pereira (2000), "Maximum Entropy Markov Models".

The paper names 24 features and defines none, so the definitions are this project's. Two of the 24 apply a test here
to the previous line. Stored models depend on these definitions: add tests, never change one.
"""

import re
from collections.abc import Callable

_QUESTION_WORD = r"(?i:\b(?:who|whom|whose|what|which|when|where|why|how)\b)"


def _begins(pattern: str) -> Callable[[str], object]:
    return re.compile(r"\s*+" + pattern).match


def _contains(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern).search


def _indentation(line: str) -> int:
    """The column of the first visible character, with tab stops every 8; 0 in a blank line."""
    visible = line.lstrip()
    return len(line[: len(line) - len(visible)].expandtabs()) if visible else 0


def _is_centered(line: str) -> bool:
    """Whether the margins are 8 columns or more, and equal to within one on a page that is 70 to 80 columns wide."""
    margin = _indentation(line)
    return margin >= 8 and 69 <= margin + len(line.rstrip().expandtabs()) <= 81


LINE_TESTS: dict[str, Callable[[str], object]] = {
    "begins-with-number": _begins(r"\d"),
    # 1.  2.6)  3:  4.2  (5)  a)  iv.
    "begins-with-ordinal": _begins(r"\(?(?:\d++(?:\.\d++)++[.):]?|\d++[.):]|[A-Za-z][.)]|[ivx]{2,4}[.)])(?:\s|$)"),
    "begins-with-punctuation": _begins(r"(?:[^\w\s]|_)"),
    "begins-with-question-word": _begins(_QUESTION_WORD),
    "begins-with-subject": _begins(r"(?i:subject\b)"),
    "blank": lambda line: not line.strip(),
    "contains-alphanum": _contains(r"[^\W_]"),
    "contains-bracketed-number": _contains(r"[\[(]\d[\d.]*+[\])]"),
    "contains-http": _contains(r"(?i:http)"),
    "contains-non-space": str.strip,
    "contains-number": _contains(r"\d"),
    "contains-pipe": lambda line: "|" in line,
    "contains-question-mark": _contains("[?？؟]"),
    "contains-question-word": _contains(_QUESTION_WORD),
    "ends-with-question-mark": lambda line: line.rstrip().endswith(("?", "？", "؟")),
    "first-alpha-is-capitalized": lambda line: next(filter(str.isalpha, line), "").isupper(),
    "indented": _indentation,
    "indented-1-to-4": lambda line: 1 <= _indentation(line) <= 4,
    "indented-5-to-10": lambda line: 5 <= _indentation(line) <= 10,
    "more-than-one-third-space": lambda line: 3 * sum(map(str.isspace, line)) > len(line),
    "only-punctuation": lambda line: line.strip() and not any(map(str.isalnum, line)),
    "shorter-than-30": lambda line: len(line) < 30,
}
# The paper also speaks of centred lines, but leaves them out of its experiments.
FURTHER_LINE_TESTS: dict[str, Callable[[str], object]] = {"centered": _is_centered}
