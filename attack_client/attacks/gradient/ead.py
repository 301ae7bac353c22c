"""The elastic-net attack (EAD)."""

from torch.nn.functional import softshrink

from attack_client.attacks.components.parameter_types import Positive
from attack_client.attacks.gradient.line_search import BISECTION_STEPS, refine_by_bisection
from attack_client.attacks.gradient.penalty import MarginPenalty
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.settings import Count


def ead(
    task: GradientTask,
    *,
    steps: Count = 100,
    rounds: Count = 9,
    rate: Positive = 0.01,
    beta: Positive = 10.0,
    constant: Positive = 10.0,
) -> None:
    """Minimize C&W's objective plus an L1 term, with FISTA (Chen et al. 2018).

    `beta` is the weight of the L1 term. The weight of the margin penalty starts at `constant`, and is searched in
    `rounds` rounds of `steps` steps, in each of which the learning `rate` decays. A step costs one gradient query at
    the slack variable, and one forward query at the iterate.
    """
    penalty = MarginPenalty(task, constant)
    for _ in range(rounds):
        points = slack = task.images
        for step in range(steps):
            gradient = 2 * (slack - task.images) + penalty.query_gradient(slack)
            step_size = rate * (1 - step / steps) ** 2
            perturbation = softshrink(slack - task.images - step_size * gradient, step_size * beta)
            previous_points = points
            points = (task.images + perturbation).clip(0, 1)
            slack = points + step / (step + 3) * (points - previous_points)
            penalty.record_successes(task.oracle.query_logits(points))
        penalty.update_constant()
    refine_by_bisection(task)


ATTACK = Attack(
    ead,
    Access.GRADIENT,
    norms=("l1",),
    queries=lambda settings: 2 * settings["rounds"] * settings["steps"] + BISECTION_STEPS,
    finds_smallest=True,
    surrogates=Surrogates.OPTIONAL,
)
