"""The backward passes that a gradient query can select. The forward pass is the same in all of them."""

from enum import IntEnum


class GradientMode(IntEnum):
    """The values are those of `GradientMode` in gateway.proto, which explains them."""

    DEFAULT = 0
    SMOOTHED = 1
    UNDEFENDED = 2
