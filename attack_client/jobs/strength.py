"""The settings that make an attack weaker than its defaults, or that may do so."""

from collections.abc import Mapping
from typing import Any

from attack_client.attacks import ATTACKS
from attack_client.attacks.effort import Effort
from zoogate.settings import format_setting_value, get_declared_settings

# A larger value of one of these only adds work.
_MONOTONIC_SETTINGS = frozenset({"steps", "restarts", "rounds", "rivals", "copies", "angles", "offsets"})
_EFFORT_ORDER = tuple(Effort)


def list_weakened_settings(attack_name: str, settings: Mapping[str, Any]) -> list[str]:
    """Return each of `settings` that is not known to be as strong as its default, as "steps=5 (default 100)".

    Settings that define the threat model are omitted. An unknown `attack_name` gives an empty list.
    """
    if not settings or attack_name not in ATTACKS.list_names():
        return []
    declared_settings = get_declared_settings(ATTACKS[attack_name].search)
    weakened_settings = []
    for name, value in settings.items():
        default = declared_settings[name].default if name in declared_settings else value
        if name not in ATTACKS[attack_name].threat_settings and not is_setting_at_least(name, value, default):
            weakened_settings.append(f"{name}={format_setting_value(value)} (default {format_setting_value(default)})")
    return weakened_settings


def is_setting_at_least(name: str, value: Any, reference: Any) -> bool:
    """Return whether the attack is known to be as strong with `value` for the setting `name` as with `reference`.

    `effort` and counts such as `steps` must be at least `reference`. Any other setting must equal it.
    """
    if name in _MONOTONIC_SETTINGS:
        return bool(value >= reference)
    if name == "effort" and value in _EFFORT_ORDER and reference in _EFFORT_ORDER:
        return _EFFORT_ORDER.index(value) >= _EFFORT_ORDER.index(reference)
    return bool(value == reference)
