"""CLEVER scores compared with ART's, on the same images and targets."""

import subprocess
import time

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.peers.jobs import PEERS_PYTHON, ROOT, get_cifar10_test_path, get_model_path

_IMAGE_COUNT = 12
_SETTINGS = {"batches": 50, "samples": 20, "radius": 3.0}


def compare_clever(harness: Harness, row_filter: str) -> None:
    """Print the L2 CLEVER scores of zoogate and of ART for the same random targets, and their times."""
    print_header(
        "model",
        "images",
        "zoogate's median",
        "ART's median",
        "median ratio",
        "range",
        "zoogate's time, s",
        "ART's time, s",
    )
    for model in ("resnet2b_pgd_linf2", "resnet20_natural"):
        if matches_filter(model, row_filter):
            _compare_model(harness, model)


def _compare_model(harness: Harness, model: str) -> None:
    """Run `attack-client clever` and ART on `model`, and print one row."""
    output_directory = harness.directory / f"clever-{model}"
    data = get_cifar10_test_path()
    options = [f"--model={harness.serve_model(model)}", f"--data={data}", f"--out={output_directory}"]
    options += [f"--limit={_IMAGE_COUNT}", "--target=random"]
    options += [f"--set={name}={value}" for name, value in _SETTINGS.items()]
    start_time = time.perf_counter()
    harness.run_command("attack-client", "clever", *options)
    seconds = time.perf_counter() - start_time
    rows = [row for row in pq.read_table(output_directory / "results.parquet").to_pylist() if row["clever"]]
    scores = [row["clever"] for row in rows]

    input_path = output_directory / "peer.npz"
    images = np.load(data)["images"][[row["sample"] for row in rows]].transpose(0, 3, 1, 2) / np.float32(255)
    np.savez(input_path, images=images, targets=[row["target"] for row in rows], settings=list(_SETTINGS.values()))
    command = [PEERS_PYTHON, "-Wignore", "-m", "benchmarks.peers.clever", get_model_path(model), input_path]
    output = subprocess.check_output(list(map(str, command)), cwd=ROOT)
    *baseline_scores, baseline_seconds = map(float, output.split())

    ratios = np.divide(scores, baseline_scores)
    medians = [f"{np.median(values):.3f}" for values in (scores, baseline_scores, ratios)]
    ratio_range = f"{ratios.min():.2f} to {ratios.max():.2f}"
    print_row(f"`{model}`", len(scores), *medians, ratio_range, f"{seconds:.1f}", f"{baseline_seconds:.1f}")
