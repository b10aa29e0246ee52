"""Scoring: the answer is what follows the last `####`, and numbers compare by value."""

import re
from fractions import Fraction

MARKER = "####"
_LONGEST_NUMBER = 400  # characters; anything longer compares as text
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?"
_NUMBER = re.compile(rf"(?:([+-]?)[$€£]?|[$€£]([+-])) ?({_DECIMAL})(?: ?/ ?({_DECIMAL}))?\.?")


def final_answer(text: str) -> str | None:
    """None for a text without the marker."""
    _, marker, answer = text.rpartition(MARKER)
    return answer.strip() if marker else None


def is_correct(text: str, gold: str | float) -> bool:
    """Whether generated `text` ends in the gold answer, which may be given alone or as a whole solution.

    >>> is_correct("Half of 2000 is 1000.\\n#### $1,000.00", "1000"), is_correct("1000", "1000")
    (True, False)
    """
    answer = final_answer(text)
    return bool(answer) and _value(str(answer)) == _value(str(gold).rpartition(MARKER)[2])


def _value(answer: str) -> Fraction | str:
    answer = answer.strip().casefold()
    match = _NUMBER.fullmatch(answer.replace("−", "-")) if len(answer) <= _LONGEST_NUMBER else None
    if not match:
        return answer
    top, bottom = (Fraction((part or "1").replace(",", "")) for part in match.group(3, 4))
    if not bottom:
        return answer
    return -top / bottom if "-" in match.group(1, 2) else top / bottom
