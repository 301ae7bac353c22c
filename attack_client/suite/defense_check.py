"""Checks that a served model has the defenses and the output policy that the suite names. A suite cannot add them."""

from contextlib import suppress

from attack_client.jobs.base import ModelHandle
from attack_client.suite.schema import ModelEntry
from zoogate.access import Access
from zoogate.errors import InvalidInput
from zoogate.settings import format_setting_value, parse_number, parse_setting_pairs


def verify_defenses(entry: ModelEntry, handle: ModelHandle) -> bool:
    """Return True if the model has every defense of `entry`, and False if the key's access level hides its defenses.

    Raise InvalidInput if one is missing or has other settings. A model on a local server passes without a check.
    """
    if handle.is_local or not entry.defenses:
        return True
    metadata = handle.metadata
    if metadata.access != Access.GRADIENT:
        return False
    served_defenses = [_parse_defense(defense) for defense in metadata.defenses]
    for defense in entry.defenses:
        name, settings = _parse_defense(defense)
        if not any(
            name == served_name and settings.items() <= served_settings.items()
            for served_name, served_settings in served_defenses
        ):
            raise InvalidInput(
                f"the served model {entry.name!r} lacks the defense {defense}; "
                f"its defenses are: {' '.join(metadata.defenses) or 'none'}.",
                code="defense_mismatch",
                value=defense,
                hint="Add it with `model-server add`, or set the model's `source` and pass --local.",
            )
    return True


def verify_output_policy(entry: ModelEntry, handle: ModelHandle) -> None:
    """Raise InvalidInput if `entry` sets `top_k` or `decimals`, and the model's value differs."""
    actual = handle.metadata.output_policy
    if not entry.output_policy.to_fields().items() <= actual.to_fields().items():
        raise InvalidInput(
            f"the model {entry.name!r} should have the output policy {entry.output_policy}; "
            f"it has: {str(actual) or 'none'}.",
            code="output_policy_mismatch",
            value=str(actual),
            hint="Set --top-k and --decimals in `model-server add` or `keys create`, or set `source` and pass --local.",
        )


def _parse_defense(defense: str) -> tuple[str, dict[str, str]]:
    """Return the name and settings of "name:key=value,...", with numbers in one format, so that 1/50 equals 0.02."""
    name, _, pairs = defense.lower().partition(":")
    settings = {}
    for key, value in parse_setting_pairs(pairs.split(",") if pairs else [], name).items():
        with suppress(ValueError):
            value = parse_number(str(value))
        settings[key] = format_setting_value(value).strip()
    return name.strip(), settings
