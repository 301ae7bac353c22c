"""The one setting of `auto`, `auto-score` and `auto-label`."""

from enum import StrEnum


class Effort(StrEnum):
    QUICK = "quick"
    STANDARD = "standard"
    THOROUGH = "thorough"


# The default of --queries for `auto-score` and `auto-label`.
BLACK_BOX_QUERIES = {Effort.QUICK: 1000, Effort.STANDARD: 5000, Effort.THOROUGH: 20_000}
