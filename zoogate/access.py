"""Access levels: which of a model's outputs a caller may query. Each level includes the ones before it."""

from enum import StrEnum


class Access(StrEnum):
    LABEL = "label"
    SCORES = "scores"
    GRADIENT = "gradient"

    @property
    def rank(self) -> int:
        """The 1-based position of the level, which is also its number in gateway.proto."""
        return _ORDER.index(self) + 1

    @staticmethod
    def from_rank(rank: int) -> Access:
        """Return the level whose `rank`, from 1 to 3, is given."""
        return _ORDER[rank - 1]

    def is_at_least(self, other: Access) -> bool:
        """Return whether this level is `other` or includes it."""
        return self.rank >= other.rank

    def limit_to(self, ceiling: Access) -> Access:
        """Return the lower of this level and `ceiling`."""
        return ceiling if self.is_at_least(ceiling) else self


_ORDER = list(Access)
