"""Decides from two manifests whether one attack is at least as strong as another."""

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.attack_strength import AttackWeaknesses, find_weaknesses
from attack_client.analysis.run_results import RunResults
from attack_client.jobs.attack_config import DEFAULT_EOT_DRAWS, RADIUS_BUDGET_DIVISOR
from attack_client.jobs.strength import is_setting_at_least, list_weakened_settings
from zoogate.access import Access

_ADAPTIVE_ATTACKS = frozenset({"auto", "auto-score", "auto-label"})


def is_at_least_as_strong(run: RunResults, baseline: RunResults) -> bool:
    """Return whether the attack of `run` is at least as strong as that of `baseline`, by their manifests alone.

    It needs at least the baseline's access level, and either the same attack with settings at least as strong, or an
    attack that `_can_replace_attack` accepts. A minimum-norm run never replaces a run at a fixed eps.
    """
    if not run.access_level.is_at_least(baseline.access_level):
        return False
    if run.eps is None and baseline.eps is not None:  # A minimum-norm search spends only part of its queries at eps.
        return False
    if run.manifest.traits.access == Access.SCORES and run.manifest.output_policy not in (
        "",
        baseline.manifest.output_policy,
    ):
        return False
    if run.weaknesses.is_noise_sensitive and not baseline.weaknesses.is_noise_sensitive:
        return False
    if run.identity.attack != baseline.identity.attack or run.access_level != baseline.access_level:
        return _can_replace_attack(run, baseline)
    if run.revision < baseline.revision:
        return False
    if (run.eps is None) == (baseline.eps is None) and _has_settings_at_least(run, baseline):
        return True
    return (run.revision > baseline.revision or run.eps != baseline.eps) and _can_replace_attack(run, baseline)


def _can_replace_attack(run: RunResults, baseline: RunResults) -> bool:
    """Return whether the attack of `run` supersedes that of `baseline`, whose settings are not comparable with it.

    It must not be weak (`AttackWeaknesses.is_weak`). Any such attack supersedes a single step. Otherwise it must be an
    `auto` attack with at least the baseline's effort and, without gradient access, at least its query cap.
    """
    if _find_potential_weaknesses(run).is_weak:
        return False
    if baseline.weaknesses.is_single_step:
        return True
    if run.identity.attack not in _ADAPTIVE_ATTACKS:
        return False
    if baseline.identity.effort and not is_setting_at_least("effort", run.identity.effort, baseline.identity.effort):
        return False
    return run.access_level == AccessLevel.GRADIENT or run.identity.max_queries >= baseline.identity.max_queries


def _find_potential_weaknesses(run: RunResults) -> AttackWeaknesses:
    """Return the weaknesses that follow from the settings of `run`.

    A reduced query cap counts whether or not an image reaches it, so that the answer is known before the attack.
    """
    return find_weaknesses(run.manifest, run.access_level, reached_query_cap=True)


def _has_settings_at_least(run: RunResults, baseline: RunResults) -> bool:
    """Return whether `run` has settings, EOT draws and query caps at least as strong, and the same surrogates."""
    baseline_settings = baseline.identity.settings
    new_settings = {name: value for name, value in run.identity.settings.items() if name not in baseline_settings}
    return (
        all(
            is_setting_at_least(name, value, baseline_settings[name])
            for name, value in run.identity.settings.items()
            if name in baseline_settings
        )
        and not list_weakened_settings(run.identity.attack, new_settings)
        and (not run.is_transfer or run.identity.kappa == baseline.identity.kappa)
        and _has_same_surrogates(run, baseline)
        and _has_draws_at_least(run, baseline)
        and _has_queries_at_least(run, baseline)
    )


def _has_same_surrogates(run: RunResults, baseline: RunResults) -> bool:
    """Return whether the two runs' surrogates have the same names, or the same fingerprints."""
    if sorted(run.identity.surrogate_names) == sorted(baseline.identity.surrogate_names):
        return True
    fingerprints = {surrogate.fingerprint for surrogate in run.identity.surrogates}
    return fingerprints == {surrogate.fingerprint for surrogate in baseline.identity.surrogates}


def _has_draws_at_least(run: RunResults, baseline: RunResults) -> bool:
    """Return whether `run` has enough EOT draws: none if it needs none, else the baseline's or the default number."""
    if not _needs_eot(run):
        return True
    return run.identity.draws >= (baseline.identity.draws if _needs_eot(baseline) else DEFAULT_EOT_DRAWS)


def _needs_eot(run: RunResults) -> bool:
    """Return whether `run` averages over several draws, or is a gradient attack on a stochastic model."""
    return run.identity.draws > 1 or (run.manifest.is_stochastic and run.manifest.traits.access == Access.GRADIENT)


def _has_queries_at_least(run: RunResults, baseline: RunResults) -> bool:
    """Return whether both query caps of `run` are at least the baseline's.

    Two default caps are equivalent: they follow from the settings, which are compared separately.
    """
    if _has_default_query_caps(run) and _has_default_query_caps(baseline):
        return True
    caps = zip(_get_query_caps(run), _get_query_caps(baseline), strict=True)
    return all(cap >= baseline_cap for cap, baseline_cap in caps)


def _has_default_query_caps(run: RunResults) -> bool:
    """Return whether `run` has its attack's default limit of queries, and no limit for each radius."""
    identity = run.identity
    return identity.max_queries == run.manifest.traits.default_max_queries and not identity.max_queries_per_radius


def _get_query_caps(run: RunResults) -> tuple[int, int]:
    """Return the query caps for one image, and for one radius of a minimum-norm search.

    For a gradient attack both are divided by its EOT draws, so that they count averaged gradients.
    """
    identity = run.identity
    radius_divisor = RADIUS_BUDGET_DIVISOR if run.manifest.searches_radius else 1
    radius_cap = identity.max_queries_per_radius or identity.max_queries // radius_divisor
    query_cost = identity.draws if run.manifest.traits.access == Access.GRADIENT else 1
    return identity.max_queries // query_cost, radius_cap // query_cost
