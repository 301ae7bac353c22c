"""The setting of a model's near-duplicate detector."""

from enum import StrEnum


class DetectorMode(StrEnum):
    """The values are stored in the zoo, and are the arguments of `model-server watch`."""

    OFF = "off"
    FLAG = "flag"  # Count near-duplicates, for `audit suspects`.
    REFUSE = "refuse"  # Also withhold the model's output for them.
