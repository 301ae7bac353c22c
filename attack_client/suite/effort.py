"""Applies --effort and the suite key `effort` to the attacks that have that setting."""

from attack_client.attacks import ATTACKS
from attack_client.attacks.effort import Effort
from attack_client.suite.loader import SuiteFile
from attack_client.suite.overrides import SuiteOverrides
from attack_client.suite.schema import Suite
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.settings import SettingValue, get_declared_settings

EFFORT = "effort"


def validate_effort(file: SuiteFile, suite: Suite, overrides: SuiteOverrides) -> None:
    """Raise InvalidInput if the suite's `effort` or --effort is not a valid value, or applies to no attack."""
    attack_names = [attack.name for attack in suite.attacks]
    if suite.effort is not None:
        with file.locate_errors(EFFORT):
            _validate_effort_value(suite.effort, f"`{EFFORT}`", attack_names)
    if overrides.effort is not None:
        selected_names = [name.lower() for name in overrides.attacks] or attack_names
        _validate_effort_value(overrides.effort, "--effort", selected_names)


def apply_effort(
    attack_name: str, settings: dict[str, list[SettingValue]], suite: Suite, overrides: SuiteOverrides
) -> dict[str, list[SettingValue]]:
    """Return an attack entry's `settings` with the effort: --effort, else the entry's own, else the suite's.

    Each setting has a list of values. An attack without an `effort` setting gets `settings` unchanged.
    """
    if not _has_effort_setting(attack_name):
        return settings
    if overrides.effort is not None:
        return settings | {EFFORT: [overrides.effort]}
    if suite.effort is not None and EFFORT not in settings:
        return settings | {EFFORT: [suite.effort]}
    return settings


def _validate_effort_value(effort: str, parameter: str, attack_names: list[str]) -> None:
    """Raise InvalidInput unless `effort` is a valid value, and one of `attack_names` has that setting."""
    if effort not in Effort:
        raise InvalidInput(
            f"{parameter} must be one of {', '.join(Effort)}; got {effort!r}.",
            code="unknown_effort",
            parameter=parameter,
            value=effort,
            hint=suggest_choices(effort, Effort),
        )
    if not any(map(_has_effort_setting, attack_names)):
        raise InvalidInput(
            f"{parameter} has no effect, because no selected attack has that setting.",
            code="effort_not_applicable",
            parameter=parameter,
            value=effort,
            hint="Remove it, or run the attack auto, auto-score or auto-label.",
        )


def _has_effort_setting(attack_name: str) -> bool:
    """Return whether `attack_name` is a registered attack with an `effort` setting."""
    return attack_name in ATTACKS.list_names() and EFFORT in get_declared_settings(ATTACKS[attack_name].search)
