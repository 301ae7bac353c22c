"""The Carlini-Wagner L2 attack (C&W)."""

from attack_client.attacks.components.optimizers import Adam
from attack_client.attacks.components.parameter_types import Positive
from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.attacks.gradient.line_search import BISECTION_STEPS, refine_by_bisection
from attack_client.attacks.gradient.penalty import MarginPenalty
from attack_client.engine.contract import Attack, Surrogates
from attack_client.engine.gradient_contract import GradientTask
from zoogate.access import Access
from zoogate.settings import Count


def cw(
    task: GradientTask, *, steps: Count = 100, rounds: Count = 9, rate: Positive = 0.02, constant: Positive = 0.1
) -> None:
    """Minimize the squared L2 distance plus a margin penalty, with Adam (Carlini and Wagner 2017).

    `rounds` is the number of binary search steps for the penalty's weight, which starts at `constant`. The learning
    `rate` decays within each round, so that 100 steps converge where the paper takes thousands. Each iterate is clipped
    to [0,1], because a pixel at 0 or 1 has no gradient in the paper's tanh space. Costs one gradient query per step. A
    round has `steps` steps.
    """
    penalty = MarginPenalty(task, constant)
    for _ in range(rounds):
        points, adam = task.images, Adam()
        for step in range(steps):
            if step == 3 * steps // 4:  # The early, long steps can cross the boundary under too small a constant.
                penalty.discard_successes()
            gradient = 2 * (points - task.images) + penalty.query_gradient(points)
            step_size = compute_cosine_decay(rate, rate / 100, step, steps) / 2  # `rate` is for pixels in [-1,1].
            points = (points - step_size * adam.compute_update(gradient)).clip(0, 1)
        penalty.update_constant()
    refine_by_bisection(task)


ATTACK = Attack(
    cw,
    Access.GRADIENT,
    norms=("l2",),
    queries=lambda settings: settings["rounds"] * settings["steps"] + BISECTION_STEPS,
    finds_smallest=True,
    surrogates=Surrogates.OPTIONAL,
    revision=2,
)
