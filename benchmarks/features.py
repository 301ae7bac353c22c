"""The wall-clock time of each threat model and each tool for stored results, as a command and as a Python call."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from PIL import Image

from attack_client import compare_results, export_examples, run_attack
from attack_client.api.stored_results import create_report
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.peers.jobs import get_data_directory
from benchmarks.timing import measure_interleaved, measure_seconds


class _Workload(NamedTuple):
    model: str
    data_name: str  # Relative to the reference data.
    image_count: int

    @property
    def data_path(self) -> Path:
        return get_data_directory() / self.data_name


_create_cifar10_workload = partial(_Workload, "cnn_a_pgd_linf2", "cifar10/test.npz")
_create_imagenet_workload = partial(_Workload, "mobilenetv3", "imagenet")
_ATTACK_WORKLOADS = (_create_cifar10_workload(10), _create_cifar10_workload(100), _create_imagenet_workload(4))
_STORED_WORKLOADS = (_create_cifar10_workload(20), _create_cifar10_workload(8000), _create_imagenet_workload(200))


def measure_threat_models(harness: Harness, row_filter: str) -> None:
    """Print the seconds of one run under each threat model. Only the command includes start-up and the report."""
    print_header("threat model", "model", "images", "queries", "command, s", "Python, s", "Python, ms per query")
    mask_path = harness.scratch_directory / "mask.png"
    Image.fromarray(np.pad(np.ones((16, 16), bool), 8)).save(mask_path)
    runs: dict[str, tuple[str, dict[str, Any]]] = {
        "L0": ("auto", {"norm": "l0", "eps": 5}),
        "L1": ("auto", {"norm": "l1", "eps": 6}),
        "patch": ("patch", {"eps": 4}),
        "mask": ("auto", {"eps": "16/255", "mask": mask_path}),
        "spatial": ("spatial", {}),
        "corruptions": ("corruptions", {}),
    }
    for workload in _ATTACK_WORKLOADS:  # The warm-up.
        harness.run_attack("auto", harness.serve_model(workload.model), workload.data_path, limit=1, eps=0.1)
    for threat_model, (attack, options) in runs.items():
        if matches_filter(threat_model, row_filter):
            for workload in _ATTACK_WORKLOADS:
                print_row(threat_model, *_time_attack(harness, attack, workload, options))


def _time_attack(harness: Harness, attack: str, workload: _Workload, options: dict[str, Any]) -> list[object]:
    """Run `attack` with `options` as a command and then from Python, and return the cells after a row's first."""
    gateway = harness.shared_memory_gateway
    options = options | {"model": workload.model, "data": workload.data_path, "limit": workload.image_count}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    command_seconds = measure_seconds(
        partial(harness.run_command, "attack-client", "run", attack, *arguments, "--out", _get_new_path(harness))
    )
    initial_query_count = gateway.usage().spent
    seconds = measure_seconds(partial(run_attack, gateway, attack, out=_get_new_path(harness), **options))
    query_count = gateway.usage().spent - initial_query_count
    time_cells = f"{command_seconds:.1f}", f"{seconds:.1f}", f"{1000 * seconds / query_count:.2f}"
    return [f"`{workload.model}`", workload.image_count, f"{query_count:,}", *time_cells]


def measure_stored_results(harness: Harness, row_filter: str) -> None:
    """Print the median seconds of the report, the release gate and the export, on a run of `pgd` at L∞ 8/255."""
    print_header("tool", "model", "images", "command, s", "Python, s")
    for workload in _STORED_WORKLOADS:
        if not matches_filter(workload.model, row_filter):
            continue
        run_path, baseline_path = _get_new_path(harness), _get_new_path(harness)
        options: dict[str, Any] = {"data": workload.data_path, "limit": workload.image_count, "eps": 8 / 255}
        run_attack(
            harness.shared_memory_gateway, "pgd", model=harness.serve_model(workload.model), out=run_path, **options
        )
        run_path.copy(baseline_path)
        for tool, functions in _list_tools(harness, workload.model, run_path, baseline_path).items():
            seconds = measure_interleaved(*(partial(measure_seconds, function) for function in functions))
            print_row(tool, f"`{workload.model}`", f"{workload.image_count:,}", *(f"{value:.2f}" for value in seconds))


def _list_tools(
    harness: Harness, model: str, run_path: Path, baseline_path: Path
) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Return, for each tool, a function that runs its command on `run_path`, and one that calls it from Python."""
    run_client = partial(harness.run_command, "attack-client")
    return {
        "`report`": (partial(run_client, "report", run_path), partial(create_report, [run_path])),
        "`compare`": (
            partial(run_client, "compare", run_path, "--baseline", baseline_path),
            partial(compare_results, run_path, baseline_path),
        ),
        "`export`, PNG": (
            lambda: run_client("export", run_path, "--out", _get_new_path(harness)),
            lambda: export_examples(run_path, _get_new_path(harness), model=harness.shared_memory_gateway.model(model)),
        ),
        "`export`, NPZ": (
            lambda: run_client("export", run_path, "--format=npz", "--out", _get_new_path(harness)),
            lambda: export_examples(run_path, _get_new_path(harness), format="npz"),
        ),
    }


def _get_new_path(harness: Harness) -> Path:
    """Return a path in the harness's directory on disk, at which nothing exists yet."""
    return harness.directory / uuid4().hex
