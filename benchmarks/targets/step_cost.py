"""The CPU time of one 224×224 step of `pgd`, on a model that costs nearly nothing, compared with plain torch."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from attack_client.remote.gateway import Gateway
from benchmarks.harness import Harness, count_broken, print_header, print_row, read_cpu_seconds
from benchmarks.networks import IMAGE_SIZES
from benchmarks.peers import plain_pgd
from benchmarks.peers.jobs import ROOT
from benchmarks.targets.verdicts import format_verdict
from benchmarks.timing import measure_interleaved
from benchmarks.workloads import add_untrained_model, select_dataset

_IMAGE_COUNT = 128
_BASELINE_BATCH_SIZES = (4, 32)  # At 4 the tensors fit in the CPU cache, which is fastest. 32 is a usual batch.
_MAX_RATIO = 2.5


def measure_step_cost(harness: Harness, row_filter: str) -> None:
    """Print the CPU milliseconds per gradient of client and server together, for each transport."""
    if torch.cuda.is_available():
        print("Not measured: this table is for the CPU. Run it with CUDA_VISIBLE_DEVICES set to an empty string.")
        return
    model = add_untrained_model(harness, "pooling")
    data = select_dataset(harness, model, IMAGE_SIZES["pooling"], _IMAGE_COUNT).write_images(harness, _IMAGE_COUNT)
    transports = {"shared memory": harness.shared_memory_gateway, "gRPC": harness.grpc_gateway}
    broken_counts = {
        name: count_broken(harness.run_attack("pgd", model, data, gateway, eps=plain_pgd.EPS))  # Also the warm-up.
        for name, gateway in transports.items()
    }
    timers = [partial(_measure_attack, harness, gateway, model, data) for gateway in transports.values()]
    medians = measure_interleaved(
        *timers, *(partial(_measure_baseline, batch_size) for batch_size in _BASELINE_BATCH_SIZES)
    )
    costs, baselines = medians[: len(timers)], medians[len(timers) :]
    print_header(
        "transport", "torch's batch", "torch, ms", "client and server, ms", "ratio", "broken", f"≤ {_MAX_RATIO}×"
    )
    for name, cost in zip(transports, costs, strict=True):
        for batch_size, baseline in zip(_BASELINE_BATCH_SIZES, baselines, strict=True):
            result = (
                format_verdict(cost <= _MAX_RATIO * baseline)
                if transports[name] is harness.shared_memory_gateway
                else ""
            )
            cells = f"{1000 * baseline:.2f}", f"{1000 * cost:.2f}", f"{cost / baseline:.2f}×"
            print_row(name, batch_size, *cells, broken_counts[name], result)


def _measure_baseline(batch_size: int) -> float:
    """Return the CPU seconds per gradient of plain PGD, from a new process."""
    command = [sys.executable, "-m", plain_pgd.__name__, str(batch_size)]
    return float(subprocess.check_output(command, cwd=ROOT))


def _measure_attack(harness: Harness, gateway: Gateway, model: str, data: Path) -> float:
    """Return the CPU seconds of this process and the server, per gradient."""
    start_seconds = time.process_time() + read_cpu_seconds(harness.server_pid)
    rows = harness.run_attack("pgd", model, data, gateway, eps=plain_pgd.EPS)
    seconds = time.process_time() + read_cpu_seconds(harness.server_pid) - start_seconds
    return seconds / sum(int(sample["gradient_queries"]) for sample in rows)
