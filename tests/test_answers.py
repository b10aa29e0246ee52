"""The scorer."""

import doctest
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blt_reasoner import answers
from blt_reasoner.answers import is_correct


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("#### 1,000", "1000"),
        ("#### $18", "18.0"),
        ("#### -$3", "$-3.00"),
        ("#### −3", -3),
        ("#### 1/2", ".5"),
        ("####18.", "working\n#### 18"),
        ("#### 1e-05", "0.00001"),
        ("#### 3\n#### 4 \n", "4"),
        ("####  Tom is a LEMPUS. ", "tom is a lempus."),
        ("#### 1/0", "1/0"),
    ],
)
def test_right(text, gold):
    assert is_correct(text, gold)


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("18", "18"),
        ("#### ", ""),
        ("#### 18\n#### 19", "18"),
        ("#### 18 or 19", "18"),
        ("#### 1,8", "18"),
        ("#### 0,100", "100"),
        ("#### 1 8", "18"),
        ("#### --3", "-3"),
        ("#### 3", "-3"),
        ("#### 0.33", "1/3"),
        ("#### 9007199254740993", "9007199254740992"),
        ("#### 1e999999999", "1"),
        ("#### " + "9" * 10_000, "9"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong(text, gold):
    assert not is_correct(text, gold)


def spellings(cents):
    sign, (whole, part), exact = "-" * (cents < 0), divmod(abs(cents), 100), Fraction(cents, 100)
    plain = [f"{whole}.{part:02}", f"{whole:,}.{part:02}0", f"{abs(cents)}e-2", *([str(whole)] * (part == 0))]
    return [
        str(exact),
        f"{2 * cents}/200",
        *(start + text for text in plain for start in (sign, sign + "$", "$" + sign)),
    ]


@given(st.integers(-(10**14), 10**14), st.integers(1, 1000), st.data())
def test_numbers_compare_by_value(cents, difference, data):
    first, second, other = (data.draw(st.sampled_from(spellings(n))) for n in (cents, cents, cents + difference))
    assert is_correct(f"Working.\n#### {first}", second)
    assert not is_correct(f"Working.\n#### {first}", other)


@given(st.text().filter(lambda text: text.strip() and "#" not in text))
def test_any_answer_equals_itself_and_needs_the_marker(answer):
    assert is_correct(f"#### {answer}", answer)
    assert not is_correct(answer, answer)


def test_the_docstring():
    assert doctest.testmod(answers) == (0, 1)
