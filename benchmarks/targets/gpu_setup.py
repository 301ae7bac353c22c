"""The workloads of the table `gpu`: served models, their datasets, and a baseline process for each."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import median
from typing import Any, Self

import numpy as np

from benchmarks.harness import Harness, Rows
from benchmarks.networks import IMAGE_SIZES
from benchmarks.peers import on_gpu
from benchmarks.peers.jobs import PEERS_PYTHON, ROOT, get_cifar10_test_path, get_model_path
from benchmarks.timing import REPEAT_COUNT
from benchmarks.workloads import Dataset, add_untrained_model, select_dataset

ROBUST_MODEL = "resnet20_pgd_linf8"
_START_TIME = time.perf_counter()


@dataclass(frozen=True)
class Scale:
    device: str
    batch_sizes: dict[str, int]  # Of the baselines, by model.
    image_count: int  # Distinct random images, and the smallest run.
    auto_image_count: int
    step_counts: tuple[int, ...]  # Of zoogate's `pgd`.
    round_count: int
    round_seconds: float
    black_box_queries: int  # Of each image.
    compile_timeout: float  # Seconds, for each model.


GPU_SCALE = Scale(
    device="cuda",
    batch_sizes={"resnet50": 256, "wrn-28-10": 512, ROBUST_MODEL: 1000},
    image_count=256,
    auto_image_count=1000,
    step_counts=(20, 100),
    round_count=REPEAT_COUNT,
    round_seconds=2,
    black_box_queries=100,
    compile_timeout=float(os.environ.get("ZOOGATE_BENCHMARK_COMPILE_TIMEOUT", "90")),
)
CPU_SCALE = Scale(
    device="cpu",
    batch_sizes=dict.fromkeys(GPU_SCALE.batch_sizes, 1),
    image_count=1,
    auto_image_count=2,
    step_counts=(2, 3),
    round_count=2,
    round_seconds=0,
    black_box_queries=16,
    compile_timeout=0,
)


class BaselineProcess:
    """A process of `benchmarks.peers.on_gpu`, in the peers' environment."""

    def __init__(self, model_name: str, scale: Scale) -> None:
        """Start the process that runs the baselines on `model_name`, in the peers' Python environment."""
        source = model_name if model_name in IMAGE_SIZES else str(get_model_path(model_name))
        arguments = [source, scale.device, str(scale.batch_sizes[model_name])]
        command = [str(PEERS_PYTHON), "-Wignore", "-m", on_gpu.__name__, *arguments]
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def call_method(self, method: str, *arguments: object) -> Any:
        """Return the result of that method of `Baselines` in the process. Raise RuntimeError if it fails."""
        assert self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        response = json.loads(line) if line else {"error": "The process exited."}
        if "error" in response:
            raise RuntimeError(f"The baseline failed in {method}:\n{response['error']}")
        return response["result"]


@dataclass(frozen=True)
class Workload:
    harness: Harness
    scale: Scale
    model_name: str
    served_name: str
    dataset: Dataset
    baseline: BaselineProcess


def prepare_workload(harness: Harness, scale: Scale, model_name: str, baseline: BaselineProcess) -> Workload:
    """Serve `model_name`, and select its images: random ones for an untrained network, or else CIFAR-10's."""
    if model_name in IMAGE_SIZES:
        served_name = add_untrained_model(harness, model_name)
        dataset = select_dataset(harness, served_name, IMAGE_SIZES[model_name], scale.image_count)
    else:
        served_name = harness.serve_model(model_name)
        test_set = np.load(get_cifar10_test_path())
        dataset = Dataset(test_set["images"][: scale.auto_image_count], test_set["labels"][: scale.auto_image_count])
    log_progress(f"{model_name} is served.")
    return Workload(harness, scale, model_name, served_name, dataset, baseline)


@dataclass(frozen=True)
class TimedRun:
    rows: Rows
    seconds: float

    @property
    def rate(self) -> float:
        """The attack's gradients per second, or its queries if it has no gradients. Check queries do not count."""
        return sum(int(sample["gradient_queries"] or sample["queries"]) for sample in self.rows) / self.seconds


def warm_up_server(workload: Workload, attacks: Sequence[Callable[[], TimedRun]]) -> None:
    """Repeat `attacks` until the server has finished compiling for them, or for `compile_timeout` seconds.

    The server compiles each batch size separately, so `attacks` must be the runs that are timed afterwards.
    It logs "compiling" when it starts one, and a line with "compiled" when that ends.
    """
    log = workload.harness.server_log
    log_offset = len(log)
    deadline = time.perf_counter() + workload.scale.compile_timeout
    runs = []
    for run_attack in cycle(attacks):
        runs.append(run_attack())
        started_count = sum("compiling" in line for line in log[log_offset:])
        finished_count = sum("compiled" in line for line in log[log_offset:])
        if finished_count >= max(started_count, 1) or time.perf_counter() >= deadline:
            break
    log_progress(
        f"{workload.model_name}: warm-up median {median(run.rate for run in runs):,.0f}/s in {len(runs)} runs, "
        f"the first of {runs[0].seconds:.2f} s; {finished_count} of {started_count} compilations finished."
    )


def log_progress(message: str) -> None:
    """Print `message` to stderr, after the seconds since this module was imported."""
    print(f"[{time.perf_counter() - _START_TIME:4.0f} s] {message}", file=sys.stderr, flush=True)
