"""Derives an attack's configuration and identity from its options and models, before any query is spent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attack_client.data import Dataset
from attack_client.engine.config import AttackConfig
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.norms import TransformNorm
from attack_client.engine.radius_search import MAX_RADII
from attack_client.engine.targets import parse_targets
from attack_client.engine.transform_contract import TransformTask
from attack_client.jobs.base import ModelHandle
from attack_client.jobs.options import (
    RunOptions,
    UnsupportedCombinationError,
    format_matching_attacks,
    validate_options,
)
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.storage.manifest import RunIdentity, Surrogate
from zoogate.access import Access
from zoogate.errors import AccessDenied, InvalidInput

DEFAULT_EOT_DRAWS = 20
# In a radius search, each radius gets the query limit divided by this. A radius that succeeds uses few queries.
RADIUS_BUDGET_DIVISOR = 6
RAISE_ACCESS_HINT = (
    "For more access to a gateway's model, ask its operator to raise the key's --access and the model's --expose. "
    "For gradients of an external model, add it to a gateway, or run with --local."
)


class _QueryLimits(NamedTuple):
    """The query caps for one image: the one in force, the attack's default, and that of all surrogates together."""

    max_queries: int
    default_max_queries: int
    max_surrogate_queries: int


def build_attack_config(
    options: RunOptions,
    victim: ModelMetadata,
    surrogates: Sequence[ModelMetadata],
    data: Dataset,
    allow_self_surrogate: bool = False,
) -> AttackConfig:
    """Validate `options` against the models, and derive the threat model, the targets and the query limits.

    `allow_self_surrogate` lets the victim be its own surrogate, as on the diagonal of a transfer matrix. Raise
    AccessDenied if a model offers too little access, and UnsupportedCombinationError for a surrogate that does not fit.
    """
    attack, settings, threat = validate_options(options)
    uses_gradients = attack.access == Access.GRADIENT
    if not (uses_gradients and surrogates):
        _require_policy_support(options.attack, attack, threat.kappa, victim)
        _require_access(options.attack, attack, victim)
    for surrogate in surrogates:
        _validate_surrogate(surrogate, victim, allow_self_surrogate)
    transform_set = None
    if isinstance(threat.norm, TransformNorm) and threat.eps:
        task = TransformTask(data, options.get_image_count(data), victim.card, threat.eps, options.seed)
        transform_set = attack.search(task, **settings)
        transform_count, settings = len(transform_set.transforms), dict(transform_set.settings)
        attack = replace(attack, queries=lambda _: transform_count)
    targets = None
    if options.target is not None:
        needs_start = attack.access == Access.LABEL and transform_set is None
        targets = parse_targets(str(options.target), victim, data, options.get_image_count(data), needs_start)

    gradient_models = surrogates or ([victim] if uses_gradients else [])
    draws = (options.draws or DEFAULT_EOT_DRAWS) if any(model.random for model in gradient_models) else 1
    surrogate_costs = [draws if surrogate.random else 1 for surrogate in surrogates]
    searches_radius = threat.eps is None and not attack.finds_smallest
    radius_count = MAX_RADII if searches_radius else 1
    limits = _compute_query_limits(options, attack, settings, radius_count, draws, surrogate_costs)
    queries_per_radius = max(1, limits.max_queries // RADIUS_BUDGET_DIVISOR) if searches_radius else limits.max_queries
    return AttackConfig(
        name=options.attack,
        attack=attack,
        settings=settings,
        model=victim,
        surrogates=tuple(surrogates),
        threat=options.fit_threat_model(threat, victim.card),
        targets=targets,
        max_queries=limits.max_queries,
        max_queries_per_radius=min(limits.max_queries, options.queries_per_try or queries_per_radius),
        default_max_queries=limits.default_max_queries,
        max_surrogate_queries=limits.max_surrogate_queries,
        draws=draws,
        fast=options.fast,
        seed=options.seed,
        check_rounding=options.check_rounding,
        transform_set=transform_set,
    )


def _compute_query_limits(
    options: RunOptions,
    attack: Attack,
    settings: dict[str, Any],
    radius_count: int,
    draws: int,
    surrogate_costs: Sequence[int],
) -> _QueryLimits:
    """Return the limits of one image: from --queries and --queries-per-try, or else from the attack's defaults.

    `radius_count` is the most radii that the attack is run at. `surrogate_costs` has the cost of one gradient of each
    surrogate. Raise InvalidInput if a white-box attack's limit is below `draws`, the cost of one gradient.
    """
    attack_queries = attack.queries(settings)
    if attack.access != Access.GRADIENT:
        max_queries = options.queries or (options.queries_per_try or 0) * radius_count or attack_queries
        return _QueryLimits(max_queries, attack_queries, max_queries * max(surrogate_costs, default=0))
    gradient_count = attack_queries * radius_count
    # The victim of a transfer attack sees one example for each start at each radius.
    default_max_queries = radius_count * attack.starts(settings) if surrogate_costs else gradient_count * draws
    max_queries = options.queries or default_max_queries
    if max_queries < draws and not surrogate_costs:
        raise InvalidInput(
            f"--queries must be at least {draws}, the cost of a gradient of this stochastic model; got {max_queries}.",
            code="queries_below_draws",
            parameter="--queries",
            value=max_queries,
            hint="Raise --queries, or lower --draws.",
        )
    return _QueryLimits(max_queries, default_max_queries, gradient_count * sum(surrogate_costs))


def _require_policy_support(attack_name: str, attack: Attack, kappa: float, victim: ModelMetadata) -> None:
    """Raise AccessDenied if `attack` or a nonzero `kappa` needs exact logits, and `victim` has top-k or rounded ones.

    It checks nothing if the attack or the victim has only label access.
    """
    policy = victim.output_policy
    if policy.is_default or victim.access == Access.LABEL or attack.access == Access.LABEL:
        return
    if not (attack.supports_output_policy or victim.has_score_floor):
        requirement = "gradients" if attack.access == Access.GRADIENT else "every logit"
        raise AccessDenied(
            f"{attack_name} needs {requirement}, and {victim.name!r} has the output policy {policy}.",
            code="attack_needs_all_logits",
            parameter="--model",
            value=victim.name,
            hint="Use auto-score, which works on top-k and rounded scores.",
        )
    if kappa:  # An unlisted class is -inf, so any kappa would appear to be met.
        raise AccessDenied(
            f"--kappa {kappa:g} needs exact logits, and {victim.name!r} has the output policy {policy}.",
            code="kappa_needs_all_logits",
            parameter="--kappa",
            value=kappa,
            hint="Omit --kappa.",
        )


def _require_access(attack_name: str, attack: Attack, victim: ModelMetadata) -> None:
    """Raise AccessDenied, naming the attacks that would work, if `victim` offers less access than `attack` needs."""
    if victim.access.is_at_least(attack.access):
        return
    alternatives = format_matching_attacks(
        lambda other: victim.access.is_at_least(other.access) and other.surrogates != Surrogates.REQUIRED
    )
    raise AccessDenied(
        f"{attack_name} needs {attack.access} access, and has only {victim.access} access to {victim.name!r}.",
        code="insufficient_access",
        parameter="--model",
        value=victim.name,
        hint=f"Use one of {alternatives}. {RAISE_ACCESS_HINT}",
    )


def _validate_surrogate(surrogate: ModelMetadata, victim: ModelMetadata, allow_self_surrogate: bool) -> None:
    """Raise unless `surrogate` offers gradients, has the victim's channels and classes, and is another model."""
    if surrogate.fingerprint == victim.fingerprint and not allow_self_surrogate:
        raise UnsupportedCombinationError(
            f"the surrogate {surrogate.name!r} is the victim itself.",
            code="surrogate_is_victim",
            parameter="--surrogate",
            value=surrogate.name,
            hint="Choose another model, or omit --surrogate.",
        )
    if surrogate.access != Access.GRADIENT:
        raise AccessDenied(
            f"a surrogate needs gradient access, and {surrogate.name!r} offers only {surrogate.access} access.",
            code="insufficient_access",
            parameter="--surrogate",
            value=surrogate.name,
            hint=f"Choose another model. {RAISE_ACCESS_HINT}",
        )
    actual = (surrogate.card.shape[0], surrogate.card.classes)
    expected = (victim.card.shape[0], victim.card.classes)
    if actual != expected:
        raise UnsupportedCombinationError(
            f"the surrogate {surrogate.name!r} has (channels, classes) {actual}, and {victim.name!r} has {expected}.",
            code="surrogate_incompatible",
            parameter="--surrogate",
            value=surrogate.name,
            hint="Choose a model of the same task; only its image size may differ.",
        )


def build_attack_identity(config: AttackConfig, options: RunOptions, models: Sequence[ModelHandle]) -> RunIdentity:
    """Return everything that determines the run's results. Its hash is the cell."""
    victim, *surrogates = models
    return RunIdentity(
        model=victim.name,
        fingerprint=victim.metadata.fingerprint,
        surrogates=tuple(Surrogate(handle.name, handle.metadata.fingerprint) for handle in surrogates),
        attack=config.name,
        norm=config.threat.norm.name,
        eps=config.threat.eps,
        normalised=options.normalised,
        target=config.targets.mode if config.targets else None,
        kappa=config.threat.kappa,
        pixels="uint8" if config.threat.is_uint8 else "float",
        mask=config.threat.mask.label if config.threat.mask else "",
        check_rounding=config.check_rounding,
        settings=dict(config.settings),
        draws=config.draws,
        max_queries=config.max_queries,
        max_queries_per_radius=config.max_queries_per_radius if options.queries_per_try else None,
        fast=bool(config.fast),
        seed=config.seed,
        variant=config.transform_set.variant if config.transform_set else "",
        revision=None if config.revision == 1 else config.revision,
    )
