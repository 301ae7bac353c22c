"""The patch attack for score access."""

from math import inf
from typing import NamedTuple

import numpy as np

from attack_client.attacks.effort import BLACK_BOX_QUERIES, Effort
from attack_client.attacks.score.partial_scores import estimate_result
from attack_client.attacks.score.queries import compute_search_loss
from attack_client.engine.contract import Attack, Search, Step, Task
from zoogate.access import Access
from zoogate.arrays import Floats

_START_COUNT = 30
_MOVE_PROBABILITY, _RELOCATION_PROBABILITY = 0.15, 0.05  # Otherwise a step repaints.
_BLEND_PROBABILITY = 0.1  # That a repainted block gets values between 0 and 1.
# A climb ends after this many failed steps in a row: a constant, plus a multiple of the patch's values.
_MIN_FAILURE_LIMIT, _FAILURES_PER_VALUE = 12, 0.7


class _Patch(NamedTuple):
    top: int
    left: int
    pixels: Floats


def patch_score(task: Task, *, effort: Effort = Effort.STANDARD) -> Search:
    """Move and repaint a square by random search, as Sparse-RS does (Croce et al. 2022), with restarts.

    Each restart begins from the best of 30 random patches. Every second one starts near the best location so far.
    `effort` sets the default query cap.
    """
    if task.eps < 1:
        return None
    task.set_stage("patch-score")
    best_patch, best_loss = yield from _improve_best_patch(task, [_sample_patch(task) for _ in range(_START_COUNT)])
    while True:
        for is_local in (False, True):
            starts = [_sample_patch(task) for _ in range(_START_COUNT // 3 if is_local else _START_COUNT)]
            if is_local:
                starts = [_move_patch(task, best_patch)._replace(pixels=start.pixels) for start in starts]
            patch, loss = yield from _improve_best_patch(task, starts)
            if loss > best_loss:
                best_patch, best_loss = patch, loss


def _improve_best_patch(task: Task, starts: list[_Patch]) -> Step[tuple[_Patch, float]]:
    """Improve the best of `starts` until it stalls, and return it with its loss.

    Each start and each step queries the victim once.
    """
    best_patch, best_loss = starts[0], -inf
    for patch in starts:
        loss = yield from _query_loss(task, patch)
        if loss > best_loss:
            best_patch, best_loss = patch, loss
    step, failure_count = 0, 0
    while failure_count < _MIN_FAILURE_LIMIT + _FAILURES_PER_VALUE * best_patch.pixels.size:
        patch = _sample_neighbor(task, best_patch, step)
        loss = yield from _query_loss(task, patch)
        step, failure_count = step + 1, 0 if loss > best_loss else failure_count + 1
        if loss >= best_loss:  # Accepting ties crosses the plateaus of rounded scores.
            best_patch, best_loss = patch, loss
    return best_patch, best_loss


def _query_loss(task: Task, patch: _Patch) -> Step[float]:
    """Query the image with `patch` pasted in, and return the loss that the search maximizes."""
    result = yield _paste_patch(task.image, patch)[None]
    return float(compute_search_loss(task, estimate_result(task, result))[0])


def _paste_patch(image: Floats, patch: _Patch) -> Floats:
    """Return a copy of `image` with the pixels of `patch` in its window."""
    point = image.copy()
    point[_get_window(patch)] = patch.pixels
    return point


def _get_window(patch: _Patch) -> tuple[slice, slice, slice]:
    """Return the index of the pixels that `patch` covers in a C×H×W image."""
    _, height, width = patch.pixels.shape
    return np.s_[:, patch.top : patch.top + height, patch.left : patch.left + width]


def _sample_patch(task: Task) -> _Patch:
    """Return a patch at a random location: blocks of a random size, with the corner colors of [0,1]."""
    rng, (channels, image_height, image_width) = task.rng, task.image.shape
    height, width = int(min(task.eps, image_height)), int(min(task.eps, image_width))
    rows = np.arange(height)[:, None] // int((height + 1) ** rng.random())
    columns = np.arange(width) // int((width + 1) ** rng.random())
    colors = (rng.random((channels, height, width)) < 0.5).astype(np.float32)
    top, left = int(rng.integers(image_height - height + 1)), int(rng.integers(image_width - width + 1))
    return _Patch(top, left, colors[:, rows, columns])


def _sample_neighbor(task: Task, patch: _Patch, step: int) -> _Patch:
    """Return `patch` moved a little, relocated, or with one block repainted. The blocks shrink as `step` grows."""
    choice = task.rng.random()
    if choice < _RELOCATION_PROBABILITY:
        return _sample_patch(task)._replace(pixels=patch.pixels)
    if choice < _RELOCATION_PROBABILITY + _MOVE_PROBABILITY:
        moved = _move_patch(task, patch)
        if task.rng.random() < 0.5:  # Only the window moves: its pixels keep their positions, and wrap around.
            shift = (patch.top - moved.top, patch.left - moved.left)
            moved = moved._replace(pixels=np.roll(patch.pixels, shift, axis=(1, 2)))
        if (moved.top, moved.left) != (patch.top, patch.left):
            return moved
    return patch._replace(pixels=_repaint_block(task.rng, patch.pixels, step))


def _move_patch(task: Task, patch: _Patch) -> _Patch:
    """Return `patch` at a random location nearby, inside the image."""
    _, height, width = patch.pixels.shape
    max_shift = int((max(height, width) / 2 + 2) ** task.rng.random())
    row_shift, column_shift = task.rng.integers(-max_shift, max_shift + 1, 2).tolist()
    top = min(max(patch.top + row_shift, 0), task.image.shape[1] - height)
    return _Patch(top, min(max(patch.left + column_shift, 0), task.image.shape[2] - width), patch.pixels)


def _repaint_block(rng: np.random.Generator, pixels: Floats, step: int) -> Floats:
    """Return a copy of `pixels`, C×H×W, with a new color in a random block or in one channel of it.

    The blocks shrink as the iteration number `step` grows.
    """
    channels, height, width = pixels.shape
    side_fraction = 0.7 / (1 + 8 * step / pixels.size) ** 0.5
    block_height, block_width = (int((1 + side_fraction * size) ** rng.random()) for size in (height, width))
    top, left = int(rng.random() * (height - block_height + 1)), int(rng.random() * (width - block_width + 1))
    repainted = pixels.copy()
    block, color = repainted[:, top : top + block_height, left : left + block_width], rng.random((channels, 1, 1))
    choice = rng.random()
    if choice < _BLEND_PROBABILITY:
        block[...] = color
    elif choice < 0.5 and (block != color.round()).any():
        block[...] = color.round()
    else:
        channel = int(rng.random() * channels)
        block[channel] = block[channel] < 0.5
    return repainted


ATTACK = Attack(
    patch_score,
    Access.SCORES,
    ("patch",),
    lambda settings: BLACK_BOX_QUERIES[settings["effort"]],
    images_per_sample=40,
    supports_output_policy=True,
)
