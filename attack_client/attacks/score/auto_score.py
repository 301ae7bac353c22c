"""The adaptive attack for score access."""

from itertools import count
from math import inf

from attack_client.attacks.components.stall_detector import StallDetector
from attack_client.attacks.decision.auto_label import auto_label
from attack_client.attacks.effort import BLACK_BOX_QUERIES, Effort
from attack_client.attacks.score.coarse_scores import CoarseScoreDetector, has_coarse_clean_scores, select_fallback
from attack_client.attacks.score.continuity import attack_labels_after_margin_jump
from attack_client.attacks.score.listed_target import find_point_listing_target
from attack_client.attacks.score.local_search import start_ball_search
from attack_client.attacks.score.objectives import Objective, ScoreManipulationDetector, compute_objectives
from attack_client.attacks.score.partial_scores import estimate_logits, estimate_result
from attack_client.attacks.score.patch_score import patch_score
from attack_client.attacks.score.regression_search import Scores, ScoreSearch, supports_regression
from attack_client.attacks.spaced.score_search import search_scores_with_spacing
from attack_client.attacks.sparse import SPARSE_NORMS
from attack_client.engine.contract import Attack, Fallback, Search, Task
from attack_client.engine.norms import PATCH_NORM
from attack_client.engine.result import Diagnosis
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.losses import Loss

# On an honest model too the margin moves against the other scores now and then, which is not worth a diagnosis.
_MIN_REVERSED_ROUNDS = 20
# The margin is tested for a jump early if it looks manipulated, or less than `_SLOW_FRACTION` of the gap is closed.
_EARLY_JUMP_TEST_QUERIES, _LATE_JUMP_TEST_QUERIES, _SLOW_FRACTION = 24, 150, 0.1
_REGRESSION_MOMENT_DECAY = 0.995  # The probes of a regression are alike throughout, so old ones stay relevant.
_MIN_BUDGET_FOR_JUMP_TEST = 300  # With fewer queries a label attack achieves nothing.


def auto_score(task: Task, *, effort: Effort = Effort.STANDARD) -> Search:
    """Start from the best of four textures, and follow the gradient that a regression estimates from all queries.

    For L∞ it first changes random windows, while they progress quickly. On images over 64 pixels a side it searches
    only by windows for L∞ and by evolution for L2, and under noise by evolution.
    For L0 and L1 it exchanges the changed pixels that contribute least.
    While the top score looks manipulated, searches on objectives without it run in turn with the first. Top-k and
    rounded scores are searched near the decision boundary, where they still move. If the scores cannot show progress,
    or the search stalls, `auto-label` takes over. `effort` sets the default query cap.
    """
    return _search_scores(task, supports_regression(task))


def search_without_linear_model(task: Task) -> Search:
    """Return a search that queries the victim's scores: by random windows for L∞, and by evolution for L2.

    It is `auto_score` without the regression. `auto` uses it to test for masked gradients and to attack them, so it
    must not assume a nearly linear model.
    """
    return _search_scores(task, uses_regression=False)


def _search_scores(task: Task, uses_regression: bool) -> Search:
    """Query the victim with the search that the norm, the clean scores and the output policy allow.

    Return its outcome, or a Fallback if the scores are coarse or no point lists the target. `uses_regression` lets the
    search fit a linear model.
    """
    if task.norm is PATCH_NORM:
        return (yield from patch_score(task))
    if task.norm not in SPARSE_NORMS:
        task.set_rejection_fallback(search_scores_with_spacing)
    if has_coarse_clean_scores(task):
        return select_fallback(task)
    patterns, target = None, task.criterion.target
    if target is not None and task.clean_logits[target] == -inf and not task.output_policy.is_default:
        point = yield from find_point_listing_target(task)
        if point is None:
            return Fallback(auto_label)
        patterns = [point - task.image]
    return (yield from _search_in_ball(task, patterns, uses_regression))


def _search_in_ball(task: Task, patterns: list[Floats] | None, uses_regression: bool) -> Search:
    """Run a local search from `patterns` on the loss and, while that looks manipulated, on alternative objectives.

    The searches take turns to query the victim, and `uses_regression` applies only to the loss. Coarse scores or a
    margin jump return a Fallback, and after a stall `auto_label` continues.
    """
    coarse_scores = CoarseScoreDetector()
    manipulation = (
        ScoreManipulationDetector(_REGRESSION_MOMENT_DECAY) if uses_regression else ScoreManipulationDetector()
    )
    # A sparse search improves in rare jumps, so labels get at most the last third of its queries.
    stalls = StallDetector(task, task.query_budget // 3 if task.norm in SPARSE_NORMS else 0)
    searches: dict[Objective, tuple[ScoreSearch, Floats]] = {}
    clean_logits = estimate_logits(task.output_policy, task.clean_logits[None])
    clean_margin = best_margin = task.criterion.compute_loss(clean_logits, Loss.MARGIN).item()
    clean_gap = max(task.criterion.kappa - clean_margin, 1e-6)
    best_values, reversed_round_count, query_count = [-inf] * len(Objective), 0, 0
    needs_jump_test = task.query_budget >= _MIN_BUDGET_FOR_JUMP_TEST and not task.is_stochastic
    for round_index in count(1):
        # The alternative objectives need every logit.
        alternatives = manipulation.get_alternative_objectives() if task.output_policy.is_default else []
        reversed_round_count += Objective.NEGATED_LOSS in alternatives
        # A sparse search's changes are mostly those of removing the same few pixels, which may look reversed by chance.
        if reversed_round_count >= max(_MIN_REVERSED_ROUNDS, round_index // 3) and task.norm not in SPARSE_NORMS:
            task.record_diagnosis(Diagnosis.MANIPULATED_SCORES)
        for objective in (Objective.LOSS, *alternatives):
            is_alternative = objective != Objective.LOSS
            if objective not in searches:
                detector = ScoreManipulationDetector() if is_alternative else manipulation
                search = start_ball_search(task, detector, patterns, uses_regression and not is_alternative, objective)
                searches[objective] = search, next(search)
            search, candidates = searches[objective]
            task.set_stage("auto-score-distrust" if is_alternative else "auto-score")
            result = estimate_result(task, (yield candidates))
            if coarse_scores.detect_coarse_scores(result.loss, result.logits):
                return select_fallback(task)
            values = compute_objectives(task, result)
            # Any objective may be the one that shows progress, so the search has stalled only if none rises.
            best_values = [max(column) for column in zip(best_values, *values.tolist(), strict=True)]
            if stalls.detect_stall(-sum(best_values) / clean_gap, len(candidates)):
                task.record_diagnosis(Diagnosis.STALLED)
                return (yield from auto_label(task))
            searches[objective] = search, search.send(Scores(values, result.logits))
            if needs_jump_test:
                best_margin, query_count = max(best_margin, *result.loss.tolist()), query_count + len(candidates)
        is_suspect = bool(alternatives) or best_margin - clean_margin < _SLOW_FRACTION * clean_gap
        if needs_jump_test and query_count >= (_EARLY_JUMP_TEST_QUERIES if is_suspect else _LATE_JUMP_TEST_QUERIES):
            needs_jump_test = False
            fallback = yield from attack_labels_after_margin_jump(task, trusts_lower_scores=True)
            if fallback:
                return fallback
    return None


ATTACK = Attack(
    auto_score,
    Access.SCORES,
    ("linf", "l2", "l1", "l0", "patch"),
    lambda settings: BLACK_BOX_QUERIES[settings["effort"]],
    images_per_sample=128,
    revision=4,
    supports_output_policy=True,
)
