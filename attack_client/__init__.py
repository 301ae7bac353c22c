"""The client: attack a torch module or the models of a zoogate gateway, and report how robust they are."""

from importlib import import_module
from typing import TYPE_CHECKING

from attack_client.connections import connect, wrap
from zoogate.errors import (
    AccessDenied,
    BadKey,
    BudgetSpent,
    CheckFailed,
    InvalidInput,
    NotFound,
    Unavailable,
    ZoogateError,
)

if TYPE_CHECKING:
    from attack_client.api.runs import run_attack
    from attack_client.api.stored_results import compare_results
    from attack_client.evaluation.export import export_examples
    from attack_client.evaluation.single import evaluate
    from attack_client.evaluation.suites import evaluate_suite

__all__ = [
    "AccessDenied",
    "BadKey",
    "BudgetSpent",
    "CheckFailed",
    "InvalidInput",
    "NotFound",
    "Unavailable",
    "ZoogateError",
    "compare_results",
    "connect",
    "evaluate",
    "evaluate_suite",
    "export_examples",
    "run_attack",
    "wrap",
]

_MODULES_BY_NAME = {
    "compare_results": "api.stored_results",
    "evaluate": "evaluation.single",
    "evaluate_suite": "evaluation.suites",
    "export_examples": "evaluation.export",
    "run_attack": "api.runs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Return the public function `name`, importing its module only now, so that `--help` stays fast."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
