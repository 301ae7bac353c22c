"""One attack on one model under one threat model, with everything that decides its results."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from attack_client.engine.contract import Attack
from attack_client.engine.targets import Targets
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.transform_contract import TransformSet
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access

_SMALLEST_MARGIN = 1e-37  # Near the smallest normal float32.


def compute_min_margin(kappa: float, is_transfer: bool, resolves_ties: bool) -> float:
    """Return the logit margin that an example needs on the victim: `kappa`, or 0 in a transfer attack.

    Unless the victim `resolves_ties`, it is at least a tiny positive value, so that a tie is not a success.
    """
    victim_kappa = 0 if is_transfer else kappa
    return victim_kappa if resolves_ties else max(victim_kappa, _SMALLEST_MARGIN)


@dataclass(frozen=True)
class AttackConfig:
    name: str
    attack: Attack
    settings: Mapping[str, Any]
    model: ModelMetadata
    threat: ThreatModel
    targets: Targets | None
    surrogates: tuple[ModelMetadata, ...] = ()
    max_queries: int = 0  # Of the attack, on one image.
    max_queries_per_radius: int = 0  # Of a score attack.
    default_max_queries: int = 0  # `max_queries` without --queries.
    max_surrogate_queries: int = 0  # On one image, for all surrogates together.
    draws: int = 1  # The EOT samples of each gradient of a stochastic model.
    fast: bool | None = None  # Whether search gradients may have reduced precision. None: on a GPU, with --eps.
    seed: int = 0
    check_rounding: bool = False
    transform_set: TransformSet | None = None  # Under a `TransformNorm`.

    @cached_property
    def is_transfer(self) -> bool:
        """Whether a gradient attack runs on surrogates, so that the victim sees only its final examples."""
        return bool(self.surrogates) and self.attack.access == Access.GRADIENT

    @property
    def revision(self) -> int:
        """The revision of the attack's algorithm under this run's norm."""
        revision = self.attack.revision
        return revision if isinstance(revision, int) else revision.get(self.threat.norm.name, 1)

    @property
    def access(self) -> Access:
        """The access level that the attack uses on the victim: its own, or LABEL in a transfer attack."""
        return Access.LABEL if self.is_transfer else self.attack.access

    @cached_property
    def ranks_target(self) -> bool:
        """Whether results record the target's rank in the victim's scores, which no attack sees.

        It is true in a targeted transfer attack on a victim that returns all of its scores.
        """
        has_all_scores = self.model.access != Access.LABEL and self.model.output_policy.is_default
        return self.is_transfer and self.targets is not None and has_all_scores

    @cached_property
    def needs_scores(self) -> bool:
        """Whether queries of the victim ask for logits, and not only for labels."""
        if self.access != Access.LABEL or not self.model.resolves_ties:
            return True
        return self.ranks_target or bool(self.targets and self.targets.needs_scores)

    @cached_property
    def min_margin(self) -> float:
        """The logit margin that an example needs on the victim."""
        return compute_min_margin(self.threat.kappa, self.is_transfer, self.model.resolves_ties)

    @cached_property
    def searches_radius(self) -> bool:
        """Whether the driver must search for the smallest radius, by running the attack at several."""
        return self.threat.eps is None and not self.attack.finds_smallest

    @cached_property
    def max_rows_per_query(self) -> int:
        """The most candidates of one image in a request. It depends on the image alone, as results must."""
        return max(1, min(100, 2**19 // max(prod(self.model.card.shape), self.model.card.classes)))

    @property
    def bytes_per_sample(self) -> int:
        """An estimate of the memory that one sample holds while it is in flight."""
        return 4 * prod(self.model.card.shape) * self.attack.images_per_sample

    def get_draw_count(self, model: ModelMetadata) -> int:
        """Return the EOT samples in one gradient of `model`, which is also its cost: 1 unless it is stochastic."""
        return self.draws if model.random else 1
