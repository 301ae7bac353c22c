"""The spaced search for score access."""

from functools import partial
from math import inf

import numpy as np

from attack_client.attacks.components.priors import sample_gray_patterns
from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.decision.boundary_search import compute_l2_length
from attack_client.attacks.score.coarse_scores import CoarseScoreDetector, has_coarse_clean_scores
from attack_client.attacks.score.evolution import EvolutionStrategy
from attack_client.attacks.score.partial_scores import estimate_logits, estimate_result
from attack_client.attacks.score.queries import compute_search_loss
from attack_client.attacks.spaced.label_search import search_labels_with_spacing
from attack_client.attacks.spaced.queries import POPULATION_SIZE, SpacedQueries, get_answered_mask
from attack_client.engine.contract import Fallback, RejectionState, Search, Step, Task
from attack_client.engine.result import Diagnosis
from zoogate.arrays import Floats
from zoogate.losses import Loss

# The probes that the starting direction counts for. An adversarial one needs an accepted query, and no improvement.
_PRIOR_WEIGHT, _ADVERSARIAL_PRIOR_WEIGHT = 10, 1000
_MIN_SPREADS = {"linf": 0.5, "l2": 0.2}  # The length of a probe, as a fraction of the perturbation's.


def search_scores_with_spacing(task: Task, state: RejectionState) -> Search:
    """Run the evolution strategy on spaced probes, with the answered part of each population.

    The spaced label search takes over without a radius, if the scores cannot show progress, or if the search stalls. It
    queries the victim until the driver stops it, or until it returns that Fallback.
    """
    label_fallback, target = Fallback(partial(search_labels_with_spacing, state=state)), task.criterion.target
    is_target_unlisted = target is not None and task.clean_logits[target] == -inf
    if task.eps == inf or is_target_unlisted or has_coarse_clean_scores(task):
        return label_fallback
    task.set_stage("spaced-score")
    queries, coarse_scores, stalls = SpacedQueries(task, state), CoarseScoreDetector(), StallDetector(task)
    clean_logits = estimate_logits(task.output_policy, task.clean_logits[None])
    clean_gap = max(task.criterion.kappa - task.criterion.compute_loss(clean_logits, Loss.MARGIN).item(), 1e-6)
    start, is_start_adversarial = yield from _select_start(task, queries, state.rejected_point - task.image)
    prior_weight = _ADVERSARIAL_PRIOR_WEIGHT if is_start_adversarial else _PRIOR_WEIGHT + state.spent_queries
    strategy = EvolutionStrategy(task, start, prior_weight)
    adversarial_fraction = float(is_start_adversarial)
    while True:
        center = task.step_to_ball_surface(strategy.search.direction)
        if queries.is_candidate_due(is_promising=adversarial_fraction > 0):
            yield from queries.query_candidate(center, task.eps, is_likely_adversarial=adversarial_fraction >= 0.5)
        min_length = _MIN_SPREADS[task.norm.name] * compute_l2_length(center - task.image)
        result = yield from queries.query_population(center, strategy.search, min_length)
        result = estimate_result(task, result)
        is_answered = get_answered_mask(result)
        if not is_answered.any():
            continue
        adversarial_fraction = float(result.adversarial[is_answered].mean())
        if coarse_scores.detect_coarse_scores(result.loss[is_answered], result.logits[is_answered]):
            task.record_diagnosis(Diagnosis.COARSE_SCORES)
            return label_fallback
        losses = compute_search_loss(task, result)
        is_usable = np.isfinite(losses)
        if is_usable.any():
            mean_loss = float(losses[is_usable].mean())
            strategy.update_direction(np.where(is_usable, losses, mean_loss))
            if stalls.detect_stall(-mean_loss / clean_gap, POPULATION_SIZE):
                task.record_diagnosis(Diagnosis.STALLED)
                return label_fallback


def _select_start(task: Task, queries: SpacedQueries, perturbation: Floats) -> Step[tuple[Floats, bool]]:
    """Return the best of the interrupted attack's `perturbation` and four textures, and whether it is adversarial.

    It queries the victim once for each, with noise, and stops at the first adversarial one.
    """
    directions = [*([perturbation] if perturbation.any() else []), *sample_gray_patterns(task.rng, task.image.shape)]
    losses = []
    for direction in directions:
        result = yield from queries.query_with_noise(task.step_to_ball_surface(direction))
        if result.adversarial[0]:
            return direction, True
        losses.append(compute_search_loss(task, estimate_result(task, result)).item())
    return directions[int(np.argmax(losses))], False
