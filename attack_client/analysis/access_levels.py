"""The access levels by which results are ranked."""

from enum import StrEnum


class AccessLevel(StrEnum):
    """What an attack uses of the victim and of surrogate models, in order of decreasing access."""

    GRADIENT = "gradient"
    GUIDED = "scores and surrogates"
    SCORES = "scores"
    GUIDED_LABEL = "label and surrogates"
    LABEL = "label"
    TRANSFER = "transfer"

    @property
    def position(self) -> int:
        """The index in the order above: 0 for gradient access."""
        return list(AccessLevel).index(self)

    def is_at_least(self, other: AccessLevel) -> bool:
        """Return whether an attacker at this level can run an attack at level `other`.

        It follows the order above, except that SCORES and LABEL cannot run an attack that needs surrogates.
        """
        needs_surrogates = other in (AccessLevel.GUIDED_LABEL, AccessLevel.TRANSFER)
        lacks_surrogates = needs_surrogates and self in (AccessLevel.SCORES, AccessLevel.LABEL)
        return self.position <= other.position and not lacks_surrogates
