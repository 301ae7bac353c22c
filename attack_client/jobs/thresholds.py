"""Parses the thresholds of the release gate: `--fail-under` and `--max-drop`."""

from math import nan

from zoogate.errors import InvalidInput
from zoogate.settings import parse_number

DEFAULT_MAX_DROP = 0.02


def parse_accuracy(value: float | str) -> float:
    """Return the fraction for "0.45", "45%" or "45". A number above 1 is a percentage even without the sign.

    Raise InvalidInput unless it is from 0% to 100%.
    """
    number, has_percent_sign = _split_percent_sign(value)
    accuracy = number / 100 if has_percent_sign or number > 1 else number
    if not 0 <= accuracy <= 1:
        raise InvalidInput(
            f"--fail-under must be an accuracy from 0% to 100%; got {value!r}.",
            code="invalid_min_accuracy",
            parameter="--fail-under",
            value=value,
            hint="Write a fraction such as 0.45, or a percentage such as 45%.",
        )
    return accuracy


def parse_max_drop(value: float | str) -> float:
    """Return the fraction for "0.02", "2%" or "2". "1" is 1%, because a drop of 100% would disable the gate.

    Raise InvalidInput unless it is from 0% to 100%.
    """
    number, has_percent_sign = _split_percent_sign(value)
    max_drop = number / 100 if has_percent_sign or number >= 1 else number
    if not 0 <= max_drop <= 1:
        raise InvalidInput(
            f"--max-drop must be from 0% to 100%; got {value!r}.",
            code="invalid_max_drop",
            parameter="--max-drop",
            value=value,
            hint="Write percentage points such as 2%, or a fraction such as 0.02.",
        )
    return max_drop


def create_eps_required_error(parameter: str, hint: str) -> InvalidInput:
    """Return the error for `--fail-under` without an eps. `parameter` is the option or key that is missing."""
    message = "--fail-under needs an eps, because robust accuracy is defined at a fixed perturbation budget."
    return InvalidInput(message, code="eps_required", parameter=parameter, hint=hint)


def _split_percent_sign(value: float | str) -> tuple[float, bool]:
    """Return the number in `value`, or NaN if it has none, and whether a percent sign follows it."""
    text = str(value).strip()
    try:
        return parse_number(text.removesuffix("%")), text.endswith("%")
    except ValueError:
        return nan, False
