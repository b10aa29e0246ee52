"""Built-in problems. The splits share no combination of template and numbers."""

import random
from collections.abc import Callable
from itertools import product

Splits = dict[str, list[dict[str, str | list[str]]]]
HELD_OUT = 128  # problems for validation, and as many for the test
WORDINGS = 8  # of each training problem

_NAMES = "Ann", "Ben", "Eva", "Joe", "Kim", "Max", "Sam", "Tom"
_THINGS = "apples", "books", "cards", "coins", "pens", "shells"
_TEMPLATES = {
    "+": "{name} has {a} {things}, buys {b} and finds {c}. How many now?",
    "-": "{name} has {a} {things}, buys {b} and loses {c}. How many now?",
}


def word_problems() -> Splits:
    """Two steps with one-digit numbers: a + b + c, or a + b − c."""
    generator = random.Random(0)

    def word(sign: str, a: int, b: int, c: int) -> dict[str, str | list[str]]:
        answer = a + b + (c if sign == "+" else -c)
        name, things = generator.choice(_NAMES), generator.choice(_THINGS)
        return {
            "question": _TEMPLATES[sign].format(name=name, things=things, a=a, b=b, c=c),
            "steps": [f"{a} + {b} = {a + b}", f"{a + b} {sign} {c} = {answer}"],
            "answer": str(answer),
        }

    digits = range(2, 10)
    sums = [
        (sign, a, b, c)
        for sign, a, b, c in product("+-", digits, digits, digits)
        if sign == "+" or a + b >= c
    ]
    generator.shuffle(sums)
    return {
        "valid": [word(*numbers) for numbers in sums[:HELD_OUT]],
        "test": [word(*numbers) for numbers in sums[HELD_OUT : 2 * HELD_OUT]],
        "train": [word(*numbers) for numbers in sums[2 * HELD_OUT :] for _ in range(WORDINGS)],
    }


GENERATORS: dict[str, Callable[[], Splits]] = {"word_problems": word_problems}
