"""The gateway's throughput, compared with ONNX Runtime and torch in process."""

from functools import partial
from statistics import median

import numpy as np

from attack_client.remote.gateway import Gateway
from benchmarks.clients import IN_PROCESS_BATCH_SIZE, create_in_process_client
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.intervals import compute_ratio_interval
from benchmarks.peers.jobs import PeerJob, PeerResult, get_cifar10_test_path
from benchmarks.timing import measure_median_seconds, measure_rounds, measure_seconds
from model_server.runtime.backends.pytorch import is_bfloat16_faster

_BLACK_BOX_MODEL = "resnet20_natural"
# The attack, the image count, the queries per image, and the target as a fraction of the baseline's rate.
_BLACK_BOX_RUNS = (
    ("square", 200, 60, 0.9),
    ("auto-score", 200, 60, 0.9),
    ("auto-score", 24, 500, 0.9),
    ("hopskipjump", 24, 500, 0.9),
    ("square", 8, 500, 0.85),
)
_BLACK_BOX_ROUND_COUNT = 4
_BLACK_BOX_EPS = 1e-4  # Too small to break an image, so that every run uses all of its queries.
_GRADIENT_ROUND_COUNT = 5
_GRADIENT_REPEAT_COUNT = 8  # As in the peer recipe `run_gradients`.


def measure_black_box(harness: Harness, row_filter: str) -> None:
    """Print the queries per second of whole attack runs."""
    rate_columns = "in process, queries/s", "zoogate, queries/s", "ratio", "with shared memory"
    print_header("attack", "images", "queries per image", *rate_columns, "target", "result")
    client = create_in_process_client(harness.serve_model(_BLACK_BOX_MODEL))
    images = np.random.default_rng(0).random((IN_PROCESS_BATCH_SIZE, 3, 32, 32), np.float32)

    def measure_baseline_rate() -> float:
        return len(images) / measure_median_seconds(partial(client, images), total_seconds=1)

    for attack, image_count, max_queries, target in _BLACK_BOX_RUNS:
        if not (matches_filter(attack, row_filter) or matches_filter(str(image_count), row_filter)):
            continue
        _measure_query_rate(harness, attack, 2, 2, harness.grpc_gateway)  # Warm-up.
        measure_rate = partial(_measure_query_rate, harness, attack, image_count, max_queries)
        measurements = [partial(measure_rate, gateway) for gateway in harness.gateways]
        grpc_rates, baseline_rates, shared_memory_rates = measure_rounds(
            measurements[0], measure_baseline_rate, measurements[1], round_count=_BLACK_BOX_ROUND_COUNT
        )
        ratio = compute_ratio_interval(grpc_rates, baseline_rates)
        print_row(
            f"`{attack}`",
            image_count,
            max_queries,
            f"{median(baseline_rates):,.0f}",
            f"{median(grpc_rates):,.0f}",
            ratio,
            compute_ratio_interval(shared_memory_rates, baseline_rates),
            f"{target}×",
            ratio.format_verdict(target),
        )


def _measure_query_rate(harness: Harness, attack: str, image_count: int, max_queries: int, gateway: Gateway) -> float:
    """Return the charged queries per second of one whole run of `attack` through `gateway`."""
    initial_query_count = gateway.usage().spent
    run_attack = partial(harness.run_attack, attack, _BLACK_BOX_MODEL, get_cifar10_test_path(), gateway)
    seconds = measure_seconds(partial(run_attack, limit=image_count, queries=max_queries, eps=_BLACK_BOX_EPS))
    return (gateway.usage().spent - initial_query_count) / seconds


def measure_gradients(harness: Harness, row_filter: str) -> None:
    """Print the gradients per second of one synchronous caller."""
    rate_columns = "torch, gradients/s", "zoogate, gradients/s", "ratio", "with shared memory"
    print_header("model", "batch", "precision", *rate_columns, "target", "result")
    for model, batch_size in (("resnet20_natural", 64), ("resnet50", 4)):
        if matches_filter(model, row_filter):
            job = PeerJob("gradients", model, "l2", batch_size, is_timed=True)
            _print_gradient_row(harness, job, fast=False, target=1.1)
            if is_bfloat16_faster("cpu"):
                _print_gradient_row(harness, job, fast=True, target=2)


def _print_gradient_row(harness: Harness, job: PeerJob, fast: bool, target: float) -> None:
    """Time the gradients of the job's batch in torch and through each transport, and print one row."""
    baseline = harness.run_peer(job)
    timers = [partial(_time_gradients, gateway, job.model, baseline, fast) for gateway in harness.gateways]
    baseline_seconds, grpc_seconds, shared_memory_seconds = measure_rounds(
        lambda: harness.run_peer(job).seconds, *timers, round_count=_GRADIENT_ROUND_COUNT
    )
    ratio = compute_ratio_interval(baseline_seconds, grpc_seconds)
    gradient_count = _GRADIENT_REPEAT_COUNT * job.image_count
    print_row(
        f"`{job.model}`",
        job.image_count,
        "bf16" if fast else "float32",
        f"{gradient_count / median(baseline_seconds):,.1f}",
        f"{gradient_count / median(grpc_seconds):,.1f}",
        ratio,
        compute_ratio_interval(baseline_seconds, shared_memory_seconds),
        f"{target}×",
        ratio.format_verdict(target),
    )


def _time_gradients(gateway: Gateway, model: str, baseline: PeerResult, fast: bool) -> float:
    """Return the seconds of `_GRADIENT_REPEAT_COUNT` gradient requests for the baseline's images."""
    request_gradients = partial(gateway.model(model).gradient, baseline.images, baseline.labels, fast=fast)
    request_gradients()  # Warm-up.
    return measure_seconds(lambda: [request_gradients() for _ in range(_GRADIENT_REPEAT_COUNT)])
