"""The error for faults that a user can mend."""

import textwrap


class ReasonerError(ValueError):
    """Names a value, where it came from and what to do. The command line prints it without a traceback."""


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuse any named setting that is below `minimum`, or is NaN. None means that it is not set."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise ReasonerError(f"{name} is {value}, but must be at least {minimum}.")


def require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ReasonerError(f"{name} is {value!r}, but must be one of: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote in ours."""
    return textwrap.shorten(str(error).strip().partition("\n")[0], 400, placeholder=" …") or type(error).__name__
