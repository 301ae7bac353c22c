"""Runs a score or decision attack within a mask.

The attack gets a small image that holds only the region's pixels. So it spends neither queries nor its norm on the
others, and its starting points, such as other images of the data, are inside the region too.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from attack_client.engine.contract import (
    RejectionFallback,
    RejectionState,
    Search,
    Step,
    SurrogateGradientRequest,
    Task,
)
from attack_client.engine.drivers.coroutines import SampleCoroutine
from attack_client.engine.mask import Mask
from attack_client.engine.norms import L0_NORM, PATCH_NORM
from attack_client.engine.result import Diagnosis, StopReason
from zoogate.arrays import Bools, Floats

_UNUSED_PIXEL_VALUE = 0.5
_MAX_BLOCKS_PER_SIDE = 16  # Of a random starting point.
_RECENT_POINT_COUNT = 24


def search_within_mask(attack: Callable[[Task], Search], task: Task, mask: Mask) -> SampleCoroutine:
    """Run `attack` on the pixels of `mask`. Yield its queries as full images, and return its outcome."""
    layout = mask.cropped_layout if task.norm is PATCH_NORM else mask.packed_layout
    recent_points = deque[Floats](maxlen=_RECENT_POINT_COUNT)

    def iterate_other_images() -> Iterator[Floats]:
        """Return the dataset's other images, each reduced to the mask's pixels."""
        return (layout.extract_pixels(image, _UNUSED_PIXEL_VALUE) for image in task.iterate_other_images())

    def set_rejection_fallback(fallback: RejectionFallback) -> None:
        """Register `fallback` with the full-size task, so that it receives a reduced image too."""

        def start_fallback(fallback_task: Task, state: RejectionState) -> Search:
            """Start `fallback`, after reducing `state.rejected_point` to the mask's pixels in place."""
            if state.rejected_point.shape == task.image.shape:  # After a restart, it is small already.
                state.rejected_point = layout.extract_pixels(state.rejected_point, _UNUSED_PIXEL_VALUE)
            return fallback(fallback_task, state)

        task.set_rejection_fallback(start_fallback)

    def record_diagnosis(diagnosis: Diagnosis) -> None:
        """Record `diagnosis`, but STALLED in place of COARSE_SCORES if at least half of the recent points repeat.

        In a region of a few pixels, scores repeat because the points do.
        """
        has_repeated_points = (
            0 < 2 * len({point[:, layout.is_used].tobytes() for point in recent_points}) <= len(recent_points)
        )
        is_stalled = diagnosis == Diagnosis.COARSE_SCORES and has_repeated_points
        task.record_diagnosis(Diagnosis.STALLED if is_stalled else diagnosis)

    # If every pixel of the region may change, so may the unused ones, or they would displace it from the search.
    covers_region = task.norm is L0_NORM and mask.pixels.sum() <= task.eps < layout.indices.size
    small_task = replace(
        task,
        eps=float(layout.indices.size) if covers_region else task.eps,
        image=layout.extract_pixels(task.image, _UNUSED_PIXEL_VALUE),
        iterate_other_images=iterate_other_images,
        set_rejection_fallback=set_rejection_fallback,
        record_diagnosis=record_diagnosis,
    )
    search: SampleCoroutine = _retry_with_saturated_start(attack, small_task, layout.is_used)
    result = None
    while True:
        try:
            yielded = search.send(result)
        except StopIteration as end:
            return end.value
        if isinstance(yielded, SurrogateGradientRequest):
            gradient = yield yielded._replace(points=layout.insert_pixels(yielded.points, task.image))
            result = layout.extract_pixels(gradient, 0)
        else:
            recent_points.extend(yielded[-_RECENT_POINT_COUNT:].copy())
            result = yield layout.insert_pixels(yielded, task.image)


def _retry_with_saturated_start(attack: Callable[[Task], Search], task: Task, region: Bools) -> Search:
    """Run `attack`, and return its outcome. After NO_START, rerun it if `_find_saturated_start` finds a point.

    That point is then the first of the task's other images. `region` marks the used pixels of the task's image.
    """
    outcome = yield from attack(task)
    if outcome != StopReason.NO_START:
        return outcome
    start = yield from _find_saturated_start(task, region)
    if start is None:
        return outcome
    other_images = task.iterate_other_images
    return (yield from attack(replace(task, iterate_other_images=lambda: chain([start], other_images()))))


def _find_saturated_start(task: Task, region: Bools) -> Step[Floats | None]:
    """Return an adversarial image of random blocks with the corner colors of [0,1], or None after half the budget.

    Under a sparse norm, no point whose pixels in `region` were queried before is queried again.
    """
    rng, (channels, height, width) = task.rng, task.image.shape
    skips_repeats = task.norm.is_sparse and not task.is_stochastic
    queried_points = set[bytes]()
    for _ in range(task.query_budget // 2):
        row_count, column_count = (
            int((min(size, _MAX_BLOCKS_PER_SIDE) + 1) ** rng.random()) for size in (height, width)
        )
        colors = (rng.random((channels, row_count, column_count)) < 0.5).astype(np.float32)
        point = colors[:, np.arange(height)[:, None] * row_count // height, np.arange(width) * column_count // width]
        if skips_repeats:
            bits = np.packbits(point[:, region] > 0).tobytes()
            if bits in queried_points:
                continue
            queried_points.add(bits)
        result = yield point[None]
        if result.adversarial[0]:
            return point
    return None
