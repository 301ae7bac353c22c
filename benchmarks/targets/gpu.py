"""The rows for a GPU. Only `auto` needs ZOOGATE_TEST_DATA: the other rows have random weights and images.

`gpu:A:B,C` selects the rows that have the tag A, and B or C. The tags are attacks, models and `black-box`.
With `gpu:cpu`, the same code runs on one or two images without a GPU.
"""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.harness import Harness, count_broken, count_robust, print_header, print_row, tested_row_names
from benchmarks.intervals import compute_ratio_interval
from benchmarks.peers.plain_pgd import EPS
from benchmarks.targets.gpu_setup import (
    CPU_SCALE,
    GPU_SCALE,
    ROBUST_MODEL,
    BaselineProcess,
    Scale,
    TimedRun,
    Workload,
    log_progress,
    prepare_workload,
    warm_up_server,
)
from benchmarks.targets.verdicts import format_verdict

_AUTO_EPS = 8 / 255
_MAX_DATASET_BYTES = 2**30
_WARM_UP_QUERIES = 8


@dataclass(frozen=True)
class Benchmark:
    model_name: str
    tags: tuple[str, ...]
    measure: Callable[[Workload], None]


def measure_pgd(workload: Workload) -> None:
    """Print the gradients per second of `pgd` at each step count, compared with torchattacks and compiled torch."""
    scale = workload.scale
    run_pgd = partial(_time_attack, workload, "pgd", eps=EPS)
    run_short = partial(run_pgd, _save_images(workload, scale.image_count), steps=scale.step_counts[0])
    run_short()
    # The factor allows for the higher rate of longer runs, and of the compiled model.
    gradients_per_round = 2 * scale.round_seconds * run_short().rate
    attacks = {
        steps: partial(run_pgd, _save_images(workload, gradients_per_round / steps), steps=steps)
        for steps in scale.step_counts
    }
    warm_up_server(workload, list(attacks.values()))
    targets = {"torchattacks": 2.0, "compiled": 0.8}
    baseline_rates: dict[str, list[float]] = {name: [] for name in targets}
    runs: dict[int, list[TimedRun]] = {steps: [] for steps in attacks}
    for _ in range(scale.round_count):
        for name, rates in baseline_rates.items():
            rates.append(workload.baseline.call_method(f"measure_{name}", scale.round_seconds))
        for steps, run_attack in attacks.items():
            runs[steps].append(run_attack())
    for steps, timed_runs in runs.items():
        note = f"{count_broken(timed_runs[0].rows)} of {len(timed_runs[0].rows):,} broken"
        for name, rates in baseline_rates.items():
            _print_rate_row(f"`pgd`, {steps} steps", workload, name, rates, timed_runs, targets[name], note)


def measure_auto(workload: Workload) -> None:
    """Print the time and the robust count of `auto`, compared with one run of AutoAttack on the same device."""
    data = _save_images(workload, workload.scale.auto_image_count)
    run_auto = partial(_time_attack, workload, "auto", data, eps=_AUTO_EPS)
    warm_up_server(workload, [run_auto])
    runs = [run_auto() for _ in range(workload.scale.round_count)]
    seconds = median(run.seconds for run in runs)
    robust_count = max(count_robust(run.rows) for run in runs)
    log_progress(f"{workload.model_name}: {seconds:.2f} s, {robust_count} robust. AutoAttack starts.")
    baseline_seconds, baseline_robust_count = workload.baseline.call_method("run_autoattack", str(data), _AUTO_EPS)
    ratio = compute_ratio_interval([baseline_seconds] * len(runs), [run.seconds for run in runs])
    print_row(
        f"`auto`, {len(runs[0].rows):,} images",
        f"`{workload.model_name}`",
        "AutoAttack",
        f"{baseline_seconds:.1f} s",
        f"{seconds:.2f} s",
        ratio,
        "20×",
        f"robust: {baseline_robust_count}, zoogate {robust_count}",
        ratio.format_verdict(20) if robust_count <= baseline_robust_count else format_verdict(False),
    )


def measure_black_box(attack: str, norm: str, eps: float | None, workload: Workload) -> None:
    """Print the queries per second of `attack`, compared with float32 forward passes in process."""
    scale = workload.scale
    data = _save_images(workload, scale.image_count)
    run_attack = partial(_time_attack, workload, attack, data, norm=norm, eps=eps)
    run_attack(queries=_WARM_UP_QUERIES)
    baseline_rates, runs = [], []
    for _ in range(scale.round_count):
        baseline_rates.append(workload.baseline.call_method("measure_forward", scale.round_seconds / 2))
        runs.append(run_attack(queries=scale.black_box_queries))
    note = f"{len(runs[0].rows)} images, {scale.black_box_queries:,} queries each"
    if eps:
        note += f", {count_broken(runs[0].rows)} broken"
    _print_rate_row(f"`{attack}`, {norm}", workload, "float32 forward", baseline_rates, runs, 0.6, note)


_BENCHMARKS = (
    Benchmark("resnet50", ("pgd",), measure_pgd),
    Benchmark("wrn-28-10", ("pgd",), measure_pgd),
    Benchmark("resnet50", ("black-box", "square", "linf"), partial(measure_black_box, "square", "linf", EPS)),
    Benchmark("resnet50", ("black-box", "auto-label", "linf"), partial(measure_black_box, "auto-label", "linf", None)),
    Benchmark("resnet50", ("black-box", "auto-label", "l2"), partial(measure_black_box, "auto-label", "l2", None)),
    Benchmark(ROBUST_MODEL, ("auto",), measure_auto),
)


def measure_gpu(harness: Harness, row_filter: str) -> None:
    """Print the rows that the tags in `row_filter` select. Exit with an error if one of them failed."""
    filters = [set(part.split(",")) for part in row_filter.split(":") if part not in ("", "cpu")]
    scale = CPU_SCALE if "cpu" in row_filter.split(":") else GPU_SCALE
    benchmarks = [
        benchmark
        for benchmark in _BENCHMARKS
        if all(tags & {benchmark.model_name, *benchmark.tags} for tags in filters)
    ]
    tested_row_names.update(tag for benchmark in _BENCHMARKS for tag in (benchmark.model_name, *benchmark.tags))
    if not benchmarks:
        return
    if scale.device == "cuda" and not torch.cuda.is_available():
        if row_filter:
            raise SystemExit(f"gpu:{row_filter} needs a CUDA device, and torch finds none. gpu:cpu runs without one.")
        print("Not measured: there is no CUDA device.")
        return
    if "ZOOGATE_TEST_DATA" not in os.environ and any("auto" in benchmark.tags for benchmark in benchmarks):
        print("`auto` is not measured: set ZOOGATE_TEST_DATA to the directory of reference models and images.\n")
        benchmarks = [benchmark for benchmark in benchmarks if "auto" not in benchmark.tags]
    failure_count = _run_benchmarks(harness, scale, benchmarks)
    if failure_count:
        raise SystemExit(f"{failure_count} of {len(benchmarks)} GPU benchmarks failed.")


def _run_benchmarks(harness: Harness, scale: Scale, benchmarks: list[Benchmark]) -> int:
    """Set up all models concurrently, then measure one side at a time. Return the number of failed benchmarks."""
    failure_count = 0
    with ExitStack() as stack:
        workloads = {}
        # A request that fails here fails again when it is measured, and is reported then.
        with ThreadPoolExecutor(max_workers=2 * len(_BENCHMARKS)) as executor:
            for name in dict.fromkeys(benchmark.model_name for benchmark in benchmarks):
                baseline = stack.enter_context(BaselineProcess(name, scale))
                needs_compilation = any(other.model_name == name and "pgd" in other.tags for other in benchmarks)
                executor.submit(_prepare_baseline, baseline, needs_compilation)
                workloads[name] = executor.submit(prepare_workload, harness, scale, name, baseline)
        log_progress("Set-up is complete.")
        print_header("workload", "model", "baseline", "its result", "zoogate", "ratio", "target", "notes", "result")
        for benchmark in benchmarks:
            try:
                benchmark.measure(workloads[benchmark.model_name].result())
            except Exception, SystemExit:
                log_progress(f"{benchmark.model_name}, {', '.join(benchmark.tags)} failed:\n{traceback.format_exc()}")
                failure_count += 1
    return failure_count


def _prepare_baseline(baseline: BaselineProcess, needs_compilation: bool) -> None:
    """Have `baseline` import its libraries and, if needed, compile its model, before anything is timed."""
    baseline.call_method("import_libraries")
    if needs_compilation:
        baseline.call_method("measure_compiled", 0)


def _save_images(workload: Workload, image_count: float) -> Path:
    """Save about `image_count` images: a whole number of copies of the dataset, and at least one."""
    images = workload.dataset.images
    copy_count = min(max(1, round(image_count / len(images))), _MAX_DATASET_BYTES // images.nbytes)
    return workload.dataset.write_images(workload.harness, copy_count * len(images))


def _time_attack(workload: Workload, attack: str, data: Path, **options: Any) -> TimedRun:
    """Run `attack` on the workload's model and `data`, and return its rows with the wall-clock seconds."""
    start_time = time.perf_counter()
    rows = workload.harness.run_attack(attack, workload.served_name, data, **options)
    return TimedRun(rows, time.perf_counter() - start_time)


def _print_rate_row(
    title: str,
    workload: Workload,
    baseline: str,
    baseline_rates: list[float],
    runs: list[TimedRun],
    target: float,
    note: str,
) -> None:
    """Print a row that compares the rates of `runs` with `baseline_rates`, round by round, against `target`."""
    rates = [run.rate for run in runs]
    ratio = compute_ratio_interval(rates, baseline_rates)
    cells = f"{median(baseline_rates):,.0f}/s", f"{median(rates):,.0f}/s", ratio, f"{target:g}×"
    print_row(title, f"`{workload.model_name}`", baseline, *cells, note, ratio.format_verdict(target))
