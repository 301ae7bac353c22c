"""The queries and distances of `auto-label` with surrogates, compared with `auto-label` without them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from scipy.stats import gmean

from attack_client.engine.norms import format_distance, format_norm
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.intervals import bootstrap_ratio_interval
from benchmarks.peers.jobs import get_cifar10_test_path, get_model_path
from benchmarks.targets.query_factors import compute_distance_curves, estimate_query_factor, format_query_factor
from zoogate.arrays import Floats

# The search was not tuned on these victims. Each has the query counts of its rows.
_CHECKPOINTS = {"keras_cnn": (1000, 5000), "convex_small_linf2": (1000, 5000), "resnet20_pgd_linf8": (1000,)}
_SURROGATES = ("resnet2b_pgd_linf2", "resnet20_pgd_linf2")
_FIRST_INDEX, _IMAGE_COUNT, _POOR_IMAGE_COUNT = 1000, 50, 10
_POOR_CHECKPOINTS = (100, 1000, 5000)
_TARGET_FACTOR = 3


def measure_label_priors(harness: Harness, row_filter: str, norm: str) -> None:
    """Print the queries with which `auto-label` with surrogates reaches the median distances that it has without."""
    columns = "median with a third", "factor (95% interval)", "result"
    print_header("model", "queries without surrogates", "their median", *columns)
    surrogates = [harness.serve_model(name) for name in _SURROGATES]
    for model, data in _iterate_victims(harness, row_filter):
        max_queries = _CHECKPOINTS[model][-1]
        baseline = _measure_curves(harness, model, data, norm, max_queries, _IMAGE_COUNT)
        curves = _measure_curves(harness, model, data, norm, max_queries // 2, _IMAGE_COUNT, surrogates)
        for checkpoint in _CHECKPOINTS[model]:
            factor = estimate_query_factor(curves, baseline[:, [checkpoint]], checkpoint)
            print_row(
                f"`{model}`",
                f"{checkpoint:,}",
                format_distance(float(np.median(baseline[:, checkpoint])), norm),
                format_distance(float(np.median(curves[:, checkpoint // _TARGET_FACTOR])), norm),
                format_query_factor(factor, checkpoint, max_queries // 2),
                factor.format_verdict(_TARGET_FACTOR),
            )


def measure_poor_priors(harness: Harness, row_filter: str) -> None:
    """Print the geometric mean over images of the distance with a useless surrogate, relative to that without."""
    query_counts = _POOR_CHECKPOINTS
    print_header("model", "norm", *(f"{count:,} queries" for count in query_counts))
    surrogate = _serve_shuffled_model(harness, _SURROGATES[0])
    for model, data in _iterate_victims(harness, row_filter):
        for norm in ("l2", "linf"):
            baseline = _measure_curves(harness, model, data, norm, query_counts[-1], _POOR_IMAGE_COUNT)
            curves = _measure_curves(harness, model, data, norm, query_counts[-1], _POOR_IMAGE_COUNT, [surrogate])
            ratios = [bootstrap_ratio_interval(gmean, curves[:, count] / baseline[:, count]) for count in query_counts]
            print_row(f"`{model}`", format_norm(norm), *ratios)


def _iterate_victims(harness: Harness, row_filter: str) -> Iterator[tuple[str, Path]]:
    """Serve each selected victim, and yield its name and a file of the first images that it classifies correctly."""
    with np.load(get_cifar10_test_path()) as dataset:
        images, labels = (dataset[key][_FIRST_INDEX : _FIRST_INDEX + 3 * _IMAGE_COUNT] for key in ("images", "labels"))
    images = images.transpose(0, 3, 1, 2) / np.float32(255)
    for model in _CHECKPOINTS:
        if matches_filter(model, row_filter):
            is_correct = harness.grpc_gateway.model(harness.serve_model(model)).labels(images) == labels
            yield model, harness.save_dataset(images[is_correct], labels[is_correct])


def _measure_curves(
    harness: Harness,
    model: str,
    data: Path,
    norm: str,
    max_queries: int,
    image_count: int,
    surrogates: Sequence[str] = (),
) -> Floats:
    """Run `auto-label`, and return each image's best distance at each query count."""
    options = {"norm": norm, "queries": max_queries, "limit": image_count, "surrogates": surrogates}
    rows = harness.run_attack("auto-label", model, data, **options)
    return compute_distance_curves(sorted(rows, key=lambda row: row["source_index"]), max_queries)


def _serve_shuffled_model(harness: Harness, name: str) -> str:
    """Serve the model `name` with the values of each weight tensor in a random order, and return its served name."""
    model, rng = onnx.load(get_model_path(name)), np.random.default_rng(0)
    for initializer in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(initializer)
        if weights.ndim > 1 and weights.dtype == np.float32:
            shuffled = rng.permutation(weights.ravel()).reshape(weights.shape)
            initializer.CopyFrom(onnx.numpy_helper.from_array(shuffled, initializer.name))
    path = harness.scratch_directory / f"{name}-shuffled.onnx"
    onnx.save(model, path)
    return harness.add_model(path.stem, path)
