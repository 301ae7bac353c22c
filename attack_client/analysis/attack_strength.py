"""Finds the reasons why surviving an attack would be no evidence of robustness."""

from dataclasses import dataclass
from typing import NamedTuple

from attack_client.analysis.access_levels import AccessLevel
from attack_client.jobs.attack_config import DEFAULT_EOT_DRAWS, RADIUS_BUDGET_DIVISOR
from attack_client.jobs.strength import list_weakened_settings
from attack_client.storage.manifest import JobKind, RunManifest
from zoogate.access import Access


class ReducedOption(NamedTuple):
    name: str
    value: int
    default: int


@dataclass(frozen=True)
class AttackWeaknesses:
    """The reasons why surviving an attack is no evidence of robustness. An attack with any of them is "weak"."""

    changed_settings: tuple[str, ...] = ()  # As the manifest stores them, such as "steps=2 (default 20)".
    reduced_options: tuple[ReducedOption, ...] = ()
    is_single_step: bool = False
    is_noise_sensitive: bool = False  # A black-box attack that trusts single responses ran on a stochastic model.

    @property
    def is_below_defaults(self) -> bool:
        """Whether a setting or an option makes the attack weaker than its defaults."""
        return bool(self.changed_settings or self.reduced_options)

    @property
    def is_weak(self) -> bool:
        """Whether the attack is below its defaults, takes a single step, or is sensitive to the model's noise."""
        return self.is_below_defaults or self.is_single_step or self.is_noise_sensitive


def find_weaknesses(manifest: RunManifest, level: AccessLevel, reached_query_cap: bool) -> AttackWeaknesses:
    """Return the weaknesses of the attack in `manifest`, which ran at `level`; none if the run is not an attack.

    `reached_query_cap` is whether any image stopped at the cap. Only then does a reduced cap weaken a gradient attack.
    """
    if manifest.kind != JobKind.ATTACK:
        return AttackWeaknesses()
    identity = manifest.identity
    is_single_step = identity.attack == "fgsm" or identity.steps == 1
    is_black_box = level in (AccessLevel.SCORES, AccessLevel.GUIDED_LABEL, AccessLevel.LABEL)
    is_noise_sensitive = manifest.is_stochastic and is_black_box and identity.attack != "auto-score"
    if manifest.traits.is_external:
        return AttackWeaknesses(is_single_step=is_single_step, is_noise_sensitive=is_noise_sensitive)
    changed_settings = manifest.traits.weakened_settings
    if changed_settings is None:
        changed_settings = tuple(list_weakened_settings(identity.attack, identity.settings))
    reduced_options = _find_reduced_options(manifest, reached_query_cap)
    return AttackWeaknesses(changed_settings, tuple(reduced_options), is_single_step, is_noise_sensitive)


def _find_reduced_options(manifest: RunManifest, reached_query_cap: bool) -> list[ReducedOption]:
    """Return those of `queries`, `queries_per_try` and `draws` that are below their defaults and weaken the attack."""
    identity = manifest.identity
    default_queries = manifest.traits.default_max_queries
    uses_gradients = manifest.traits.access == Access.GRADIENT
    options = []

    # A black-box attack derives its schedule from the cap, so the cap matters even if no image reaches it.
    if identity.max_queries < default_queries and (reached_query_cap or not uses_gradients):
        options.append(ReducedOption("queries", identity.max_queries, default_queries))

    default_per_try = default_queries if identity.eps else default_queries // RADIUS_BUDGET_DIVISOR
    queries_per_try = identity.max_queries_per_radius
    if queries_per_try and queries_per_try < min(default_per_try, identity.max_queries):
        options.append(ReducedOption("queries_per_try", queries_per_try, default_per_try))

    needs_eot = identity.draws > 1 or (uses_gradients and manifest.is_stochastic)
    if needs_eot and identity.draws < DEFAULT_EOT_DRAWS:
        options.append(ReducedOption("draws", identity.draws, DEFAULT_EOT_DRAWS))
    return options
