"""Reaches a target class that top-k or rounded scores do not list."""

from dataclasses import replace

import numpy as np

from attack_client.attacks.components.relay import relay_queries
from attack_client.attacks.decision.auto_label import auto_label
from attack_client.engine.contract import Step, Task
from attack_client.engine.norms import add_tolerance
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Bools, Floats


def find_point_listing_target(task: Task) -> Step[Floats | None]:
    """Return a point in the ball whose scores list the target, or None if the search gives up.

    It runs `auto-label` with that as its criterion, from an image of the target class (Ilyas et al. 2018). Its queries
    go to the victim.
    """

    def get_listed_mask(result: QueryResult) -> Bools:
        return np.isfinite(result.logits[:, task.criterion.target])

    def find_point(points: Floats, result: QueryResult) -> Floats | None:
        """Return the first of `points` within eps whose scores list the target class, or None."""
        distances = task.norm.compute_norm(points - task.image).ravel()
        rows = np.flatnonzero(get_listed_mask(result) & (distances <= add_tolerance(task.eps)))
        return points[rows[0]] if rows.size else None

    outcome = yield from relay_queries(
        auto_label(task), find_point, lambda result: replace(result, adversarial=get_listed_mask(result))
    )
    return outcome if isinstance(outcome, np.ndarray) else None
