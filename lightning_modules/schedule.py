"""The learning rate's course."""

DECAYING_SHARE = 0.3


def warmup_length(warmup_steps: int, total_steps: float) -> int:
    """At most a tenth of the run, so that a short one still reaches its rate."""
    return int(min(warmup_steps, total_steps / 10))


def rate_factor(step: int, warmup_steps: int, total_steps: float) -> float:
    """Up in a line, level, then down in a line to 0 over the last 30%. An endless run stays level."""
    rising = (step + 1) / (warmup_length(warmup_steps, total_steps) + 1)
    falling = (1 - step / max(total_steps, 1)) / DECAYING_SHARE
    return max(min(rising, falling, 1.0), 0.0)
