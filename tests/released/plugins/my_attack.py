"""The example of docs/attacks.md at commit eaab81f. Do not edit it."""

from attack_client.engine.contract import Attack, Search, Task
from zoogate.access import Access
from zoogate.settings import Count


def pixel_climb(task: Task, *, pixels: Count = 16) -> Search:
    """Push a few random values to the edge of the ball, and keep the change if the margin rises."""
    best, best_answer = task.image, (yield task.image[None])
    while True:
        candidate = best.copy()
        candidate.flat[task.rng.choice(best.size, pixels)] += task.rng.choice([-1, 1], pixels)
        candidate = task.project(candidate)
        answer = yield candidate[None]
        if answer.loss[0] > best_answer.loss[0]:
            best, best_answer = candidate, answer


ATTACK = Attack(pixel_climb, Access.SCORES, norms=("linf",), queries=lambda settings: 2000)
