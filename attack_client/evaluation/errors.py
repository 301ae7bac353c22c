"""Adapts the errors of the run pipeline to a Python caller."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature

from attack_client.evaluation.results import Result
from zoogate.errors import CheckFailed, ZoogateError

_MODULE_CHANCE_HINT = (
    "If the module expects normalized images, pass `mean=` and `std=`. Otherwise check its weights, and that the "
    "labels are numbered as its classes are. To attack it anyway, pass allow_chance=True."
)
_KEYWORDS_BY_OPTION = {"--surrogate": "surrogates", "--set": "settings"}  # Those that are not named alike.
_QUOTED_TEXT_OR_OPTION = re.compile(r"`[^`]*`|(?<!\w)'[^']*'|(?<![\w/-])--[a-z][a-z-]*")


class ReleaseGateError(CheckFailed):
    """A failed release gate, with the `result` on which it decided."""

    result: Result


def require_gate_passed(result: Result) -> None:
    """Raise ReleaseGateError if `result` has a release gate that failed."""
    try:
        if result.gate_result:
            result.gate_result.require_passed()
    except CheckFailed as cause:
        error = ReleaseGateError(
            cause.message, code=cause.code, parameter=cause.parameter, value=cause.value, hint=cause.hint
        )
        error.result = result
        raise error from None


def name_keywords_in_errors[**Parameters, Value](function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """Decorate `function` so that its errors' texts name its keywords, and not the equivalent command-line options.

    Quoted commands and values are left as they are, and so is `parameter`, which is the same in every interface.
    """
    keywords = set(signature(function).parameters)

    def replace_option(match: re.Match[str]) -> str:
        """Return the matched option as the keyword of `function` in backticks, or unchanged if it has none."""
        keyword = _KEYWORDS_BY_OPTION.get(match[0], match[0].removeprefix("--").replace("-", "_"))
        return f"`{keyword}`" if keyword in keywords else match[0]

    @wraps(function)
    def call_function(*arguments: Parameters.args, **options: Parameters.kwargs) -> Value:
        """Call `function`, and rewrite the options in the message and the hint of any ZoogateError."""
        try:
            return function(*arguments, **options)
        except ZoogateError as error:
            error.message = _QUOTED_TEXT_OR_OPTION.sub(replace_option, error.message)
            error.hint = error.hint and _QUOTED_TEXT_OR_OPTION.sub(replace_option, error.hint)
            raise

    return call_function


@contextmanager
def convert_run_errors(has_module: bool) -> Iterator[None]:
    """Return a context that adapts a ZoogateError to a Python caller.

    The code "interrupted" is raised as KeyboardInterrupt. With `has_module`, which says that a model is a torch module,
    the error for chance-level accuracy or constant predictions gets a hint about `mean` and `std`.
    """
    try:
        yield
    except ZoogateError as error:
        if error.code == "interrupted":
            raise KeyboardInterrupt from None
        if has_module and error.code in ("accuracy_at_chance", "constant_predictions"):
            error.hint = _MODULE_CHANCE_HINT
        raise
