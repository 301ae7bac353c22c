"""The overhead of each interface, defense and attack. Run these tables on an otherwise idle machine."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from attack_client.attacks import ATTACKS
from attack_client.engine.contract import Surrogates
from attack_client.engine.norms import NORMS
from attack_client.jobs.options import get_default_eps
from benchmarks.clients import create_grpc_client, create_in_process_client
from benchmarks.harness import Harness, matches_filter, print_header, print_row, read_cpu_seconds
from benchmarks.intervals import compute_ratio_interval
from benchmarks.peers.jobs import get_cifar10_test_path
from benchmarks.targets.verdicts import format_verdict
from benchmarks.timing import measure_interleaved, measure_median_seconds, measure_rounds
from model_server.defenses import DEFENSES

_MODEL = "resnet20_natural"
_BATCH_SIZES_BY_MODEL = {"cnn_a_pgd_linf2": (1, 64, 2048), _MODEL: (1, 64, 512), "resnet50": (1, 8)}
_MONTE_CARLO_DEFENSES = ("randmix", "rse", "smooth")
_MAX_CLIENT_FRACTION = 0.15


def measure_interfaces(harness: Harness, row_filter: str) -> None:
    """Print the throughput of score queries from one caller, in images per second."""
    rate_columns = "ONNX Runtime in process", "raw gRPC", "Python API, gRPC", "Python API, shared memory"
    print_header("model", "batch", *rate_columns, "shared memory ÷ in process")
    for name, batch_sizes in _BATCH_SIZES_BY_MODEL.items():
        if not matches_filter(name, row_filter):
            continue
        harness.serve_model(name)
        models = [gateway.model(name) for gateway in harness.gateways]
        clients = [create_in_process_client(name), create_grpc_client(name), *(model.scores for model in models)]
        for batch_size in batch_sizes:
            images = np.random.default_rng(0).random((batch_size, *models[0].description.card.shape), np.float32)
            timers = [partial(measure_median_seconds, partial(client, images), 0.15) for client in clients]
            durations = measure_rounds(*timers, round_count=5)
            rates = [f"{batch_size / median(seconds):,.0f}" for seconds in durations]
            print_row(f"`{name}`", batch_size, *rates, compute_ratio_interval(durations[0], durations[-1]))


def measure_defense_times(harness: Harness, row_filter: str) -> None:
    """Print each defense's time on 16 images, divided by the undefended model's time for as many forward passes."""
    print_header("defense", "passes", "scores", "gradients")
    data = np.load(get_cifar10_test_path())
    images = data["images"][:16].transpose(0, 3, 1, 2)
    labels = data["labels"][:16]
    undefended = harness.shared_memory_gateway.model(harness.serve_model(_MODEL))
    for name in DEFENSES.list_names():
        if not matches_filter(name, row_filter):
            continue
        pass_count = 4 if name in _MONTE_CARLO_DEFENSES else 1
        defense = f"{name}:passes={pass_count}" if pass_count > 1 else name
        defended = harness.shared_memory_gateway.model(harness.serve_model(_MODEL, defense))
        repeated_images = images.repeat(pass_count, axis=0)
        calls: list[Callable[[], object]] = [
            partial(defended.scores, images),
            partial(undefended.scores, repeated_images),
            partial(defended.gradient, images, labels),
            partial(undefended.gradient, repeated_images, labels.repeat(pass_count)),
        ]
        seconds = measure_interleaved(*(partial(measure_median_seconds, call, 0.15) for call in calls))
        print_row(f"`{name}`", pass_count, f"{seconds[0] / seconds[1]:.2f}", f"{seconds[2] / seconds[3]:.2f}")


def measure_client_overhead(harness: Harness, row_filter: str) -> None:
    """Print the client's fraction of the CPU time of client and server, for each attack."""
    print_header("attack", "queries", "client's CPU fraction", f"≤ {_MAX_CLIENT_FRACTION:.0%}")
    model = harness.serve_model(_MODEL)
    surrogate = harness.serve_model("resnet20_pgd_linf2")
    for name in ATTACKS.list_names():
        if not matches_filter(name, row_filter) or get_default_eps(name):  # A set of transforms has no L∞ radius.
            continue
        attack = ATTACKS[name]
        surrogates = [surrogate] if attack.surrogates == Surrogates.REQUIRED else []
        if attack.access == "gradient":
            image_count, max_queries = {"fgsm": 128, "bsr": 8}.get(name, 48), 60
        else:
            image_count, max_queries = 16, 600
        small_eps = 1 if NORMS[attack.norms[0]].is_discrete else 0.25 / 255
        eps = None if attack.finds_smallest else small_eps
        run_attack = partial(harness.run_attack, name, model, get_cifar10_test_path(), eps=eps, surrogates=surrogates)
        run_attack(limit=2, queries=2)  # Warm-up.
        initial_counters = _read_counters(harness)
        run_attack(limit=image_count, queries=max_queries)
        client_seconds, server_seconds, query_count = np.subtract(_read_counters(harness), initial_counters)
        fraction = client_seconds / (client_seconds + server_seconds)
        print_row(
            f"`{name}`", f"{query_count:,.0f}", f"{fraction:.0%}", format_verdict(fraction <= _MAX_CLIENT_FRACTION)
        )


def _read_counters(harness: Harness) -> tuple[float, float, int]:
    """Return the client's CPU seconds, the server's CPU seconds, and the queries charged."""
    return time.process_time(), read_cpu_seconds(harness.server_pid), harness.shared_memory_gateway.usage().spent
