"""Distances to a challenge's images: of a submitted example, and of a query that may be a near copy."""

from collections.abc import Sequence
from itertools import batched
from math import inf, prod, sqrt

import numpy as np

from zoogate.arrays import Floats, Pixels, to_unit_range

NORM_ORDERS = {"linf": inf, "l2": 2, "l1": 1}

_GRID_SIZE = 8  # The blocks along each side of an image, in its projection.
_MAX_CHUNK_VALUES = 2**22  # Bounds each temporary array.
_SPACING_PROBE_COUNT = 128
_SQUARED_TOLERANCE = 1e-6  # Covers the rounding of a squared distance that is computed from inner products.
_LEVEL_TOLERANCE = 1e-4  # Covers the float32 rounding of an 8-bit level.


def compute_distance(example: Pixels, image: Pixels, norm: str) -> float:
    """Return the `norm` distance ("linf", "l2" or "l1") between two images, in float64 with pixels in [0,1].

    Between two 8-bit images it is exact, so 8 levels are within eps 8/255.
    """
    pair = np.stack([to_unit_range(example), to_unit_range(image)]).reshape(2, -1).astype(np.float64)
    distance = float(np.linalg.norm(pair[0] - pair[1], NORM_ORDERS[norm]))
    levels = np.rint(pair * 255)
    if np.abs(pair * 255 - levels).max() > _LEVEL_TOLERANCE:
        return distance
    return min(distance, float(np.linalg.norm(levels[0] - levels[1], NORM_ORDERS[norm])) / 255)


def compute_copy_radius(images: Pixels, norm: str, eps: float | None) -> float:
    """Return the L2 radius within which a query counts as a near copy of one of a challenge's `images`.

    It is half the median distance between nearest neighbours, or more if the threat model reaches further.
    """
    threat_radius = 0.0
    if eps is not None:
        # No pixel changes by more than 1, so an L1 distance also bounds the squared L2 distance.
        threat_radius = {"linf": eps * sqrt(images[0].size), "l2": eps, "l1": min(eps, sqrt(eps))}[norm]
    probes = _flatten_images(images[:: -(len(images) // -_SPACING_PROBE_COUNT)])
    min_squared_distances = np.full(len(probes), inf)
    for rows in _split_rows(len(images), max(images[0].size, len(probes))):
        squared_distances = _compute_squared_distances(probes, _flatten_images(images[rows]))
        squared_distances[squared_distances < _SQUARED_TOLERANCE] = inf  # The probe itself, or a duplicate of it.
        min_squared_distances = np.minimum(min_squared_distances, squared_distances.min(axis=1))
    spacing = float(np.median(np.sqrt(min_squared_distances)))
    return max(threat_radius * (1 + 1e-4), spacing / 2 if spacing < inf else 0)


class NearCopyIndex:
    """An exact nearest-neighbour search in L2. Distances between block sums are lower bounds, which prune it."""

    def __init__(self, images: Pixels, radius: float) -> None:
        """Project `images` for the search. An image within the L2 distance `radius` of one is a near copy."""
        self._images = images
        self._squared_radius = radius**2
        chunks = _split_rows(len(images), images[0].size)
        self._projections = np.concatenate([_project_images(images[rows]) for rows in chunks])

    def find_copies(self, queries: Pixels, named_samples: Sequence[int]) -> dict[int, int]:
        """Return the queries that are near copies of another image than the one they name, as {row: that image}.

        `named_samples` has each query's declared image. A copy is within the radius, and strictly nearer to the other.
        """
        copies = {}
        for rows in _split_rows(len(queries), max(queries[0].size, len(self._images))):
            lower_bounds = _compute_squared_distances(_project_images(queries[rows]), self._projections)
            lower_bounds -= _SQUARED_TOLERANCE
            lower_bounds[np.arange(len(lower_bounds)), named_samples[rows]] = inf
            for offset in np.flatnonzero(lower_bounds.min(axis=1) <= self._squared_radius).tolist():
                row = rows.start + offset
                nearest = self._find_nearest(queries[row], named_samples[row], lower_bounds[offset])
                if nearest != named_samples[row]:
                    copies[row] = nearest
        return copies

    def _find_nearest(self, query: Pixels, named_sample: int, lower_bounds: Floats) -> int:
        """Return the nearest image that is within the radius and nearer than `named_sample`, or else that sample.

        It returns an index. `lower_bounds` has a lower bound on the squared L2 distance from `query` to each image.
        """
        flat_query = _flatten_images(query[None])

        def compute_sample_distances(samples: Sequence[int]) -> Floats:
            """Return the squared L2 distance from the query to each of the images `samples`."""
            differences = _flatten_images(self._images[list(samples)]) - flat_query
            squared_distances: Floats = np.square(differences, out=differences).sum(axis=1)
            return squared_distances

        nearest = named_sample
        bound = min(compute_sample_distances([named_sample])[0], np.nextafter(self._squared_radius, inf))
        candidates = np.flatnonzero(lower_bounds < bound)
        ordered_candidates = candidates[np.argsort(lower_bounds[candidates])].tolist()
        for samples in batched(ordered_candidates, max(2**16 // query.size, 1), strict=False):
            if lower_bounds[samples[0]] >= bound:
                break
            squared_distances = compute_sample_distances(samples)
            if squared_distances.min() < bound:
                nearest, bound = samples[squared_distances.argmin()], squared_distances.min()
        return nearest


def _project_images(images: Pixels) -> Floats:
    """Return a row for each image: each channel's sums over a grid of up to 8×8 blocks, scaled to be orthonormal.

    The L2 distance between two rows is therefore a lower bound on that between their images.
    """
    values = to_unit_range(images).astype(np.float64)
    row_basis, column_basis = map(_build_block_basis, images.shape[2:])
    projections: Floats = row_basis @ values @ column_basis.T
    return projections.reshape(len(images), -1)


def _build_block_basis(length: int) -> Floats:
    """Return orthonormal rows, each of which is constant on one block of an axis of `length`, and zero elsewhere."""
    block_count = min(_GRID_SIZE, length)
    is_in_block = np.arange(length) * block_count // length == np.arange(block_count)[:, None]
    basis: Floats = is_in_block / np.sqrt(is_in_block.sum(axis=1, keepdims=True))
    return basis


def _flatten_images(images: Pixels) -> Floats:
    """Return `images` as float64 rows of pixel values in [0,1]."""
    return to_unit_range(images).reshape(len(images), prod(images.shape[1:])).astype(np.float64)


def _compute_squared_distances(first: Floats, second: Floats) -> Floats:
    """Return the squared L2 distance between each row of `first` and each row of `second`."""
    first_norms, second_norms = (np.einsum("ij,ij->i", rows, rows) for rows in (first, second))
    squared_distances: Floats = first_norms[:, None] + second_norms - 2 * (first @ second.T)
    return squared_distances


def _split_rows(row_count: int, values_per_row: int) -> list[slice]:
    """Return slices that cover `row_count` rows, each with a bounded number of values."""
    step = max(_MAX_CHUNK_VALUES // values_per_row, 1)
    return [slice(start, start + step) for start in range(0, row_count, step)]
