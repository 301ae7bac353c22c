"""The adaptive attack for gradient access. Its stages are in `adaptive`."""

from collections.abc import Mapping
from typing import Any

from attack_client.attacks.effort import Effort
from attack_client.attacks.gradient.adaptive.ball_search import count_max_ball_queries, search_ball
from attack_client.attacks.gradient.adaptive.effort_config import EFFORT_CONFIGS
from attack_client.attacks.gradient.adaptive.minimum_norm import search_minimum_norm
from attack_client.attacks.gradient.patch import patch
from attack_client.attacks.sparse import SPARSE_NORMS
from attack_client.attacks.sparse.gradient_search import search_sparse_examples
from attack_client.engine.contract import Attack
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import PATCH_NORM
from zoogate.access import Access


def auto(task: GradientTask, *, effort: Effort = Effort.STANDARD) -> None:
    """Diagnose each image's gradients, and spend further queries where they can still break it.

    An image that is far from an error costs about 50 queries, and one that is close to it 300 or more. `effort` scales
    the steps and restarts, and how far from an error an image still enters a stage.
    """
    if task.norm is PATCH_NORM:
        patch(task, effort=effort)
    elif task.norm in SPARSE_NORMS:
        search_sparse_examples(task, effort)
    elif task.eps.isfinite().all():
        search_ball(task, EFFORT_CONFIGS[effort])
    else:
        search_minimum_norm(task, EFFORT_CONFIGS[effort])


def _count_max_queries(settings: Mapping[str, Any]) -> int:
    """Return an upper bound of the queries that `auto` spends on one image with `settings`.

    The factor 2 allows for the several radii of a minimum-norm search.
    """
    return 2 * count_max_ball_queries(EFFORT_CONFIGS[settings["effort"]])


ATTACK = Attack(
    auto,
    Access.GRADIENT,
    ("linf", "l2", "l1", "l0", "patch"),
    _count_max_queries,
    finds_smallest=True,
    images_per_sample=200,
    revision={"linf": 5, "l2": 5, "l1": 6, "l0": 6, "patch": 6},
)
