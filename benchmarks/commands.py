"""The wall-clock time of whole commands, including interpreter start-up."""

import subprocess
from collections.abc import Callable
from functools import partial
from time import perf_counter
from uuid import uuid4

import numpy as np

from attack_client import connect
from benchmarks.harness import Harness, ServerProcess, print_header, print_row
from benchmarks.peers.jobs import get_cifar10_test_path, get_data_directory, get_model_path
from benchmarks.targets.verdicts import format_verdict
from benchmarks.timing import measure_interleaved, measure_seconds

_SUITE = """
models = ["cnn_a_pgd_linf2", "convex_small_linf2"]
threats = [{ norm = "linf", eps = "1/255" }, { norm = "linf", eps = "2/255" }, { norm = "linf", eps = "4/255" }]
attacks = [{ name = "fgsm" }, { name = "pgd" }, { name = "square", queries = 20 }, { name = "rays", queries = 20 }]
"""
_ONE_IMAGE = "--model=resnet20_natural --data={test} --limit=1 --eps=8/255 --out={out}"
_BENCH = "attack-client bench {suite} --data={test} --limit=10"
_TRAINING = "model-train natural --arch=small-cnn --data={train} --epochs=1 --out={out}.onnx"


def measure_commands(harness: Harness, row_filter: str) -> None:
    """Print the median seconds of each command whose title contains `row_filter`."""
    print_header("command", "seconds", "target", "result")
    for model in ("resnet20_natural", "cnn_a_pgd_linf2", "convex_small_linf2", "mobilenetv3"):
        harness.serve_model(model)
    (harness.directory / "cells.toml").write_text(_SUITE)
    _time_command(harness, _BENCH + " --out={study}")  # The input of `report`.

    def create_timer(template: str) -> Callable[[], float]:
        """Return a function that runs the command line `template`, and returns its seconds."""
        return partial(_time_command, harness, template)

    benchmarks: list[tuple[str, Callable[[], float], float | None]] = [
        ("`attack-client --help`", create_timer("attack-client --help"), 0.3),
        ("`model-server --help`", create_timer("model-server --help"), 0.3),
        ("`model-train --help`", create_timer("model-train --help"), 0.3),
        ("`run auto-score`, one image, with report", create_timer(f"attack-client run auto-score {_ONE_IMAGE}"), 1.5),
        ("`run pgd`, one image, with report", create_timer(f"attack-client run pgd {_ONE_IMAGE}"), None),
        ("`add`, ResNet-20 with gradients", create_timer("model-server add {name} {model} --expose=gradient"), None),
        ("`serve`, to the first label", partial(_time_first_response, request_gradient=False), None),
        ("`serve`, to the first gradient", partial(_time_first_response, request_gradient=True), None),
        (
            "`accuracy`, array of 8,000",
            create_timer("attack-client accuracy --model=cnn_a_pgd_linf2 --data={test}"),
            None,
        ),
        ("`accuracy`, 200 files", create_timer("attack-client accuracy --model=mobilenetv3 --data={imagenet}"), None),
        ("`bench`, 24 cells of 10 images", create_timer(_BENCH + " --out={out}"), None),
        ("`report` of that study", create_timer("attack-client report {study}"), None),
        ("`audit usage`", create_timer("model-server audit usage"), None),
        ("`model-train natural`, one epoch of 12,500 images", create_timer(_TRAINING), None),
    ]
    for title, timer, target in benchmarks:
        if row_filter in title:
            (seconds,) = measure_interleaved(timer)
            print_row(title, f"{seconds:.2f}", target or "", format_verdict(seconds <= target) if target else "")


def _time_command(harness: Harness, template: str) -> float:
    """Return the seconds of the command line `template`. Its `{name}` and `{out}` are new in each call."""
    unique_name = f"new-{uuid4().hex}"
    values = {
        "test": get_cifar10_test_path(),
        "train": get_data_directory() / "cifar10/train-0.npz",
        "imagenet": get_data_directory() / "imagenet",
        "model": get_model_path("resnet20_natural"),
        "suite": harness.directory / "cells.toml",
        "study": harness.directory / "study",
        "name": unique_name,
        "out": harness.directory / unique_name,
    }
    return measure_seconds(partial(harness.run_command, *(word.format(**values) for word in template.split())))


def _time_first_response(request_gradient: bool) -> float:
    """Return the seconds from starting a server to its first response."""
    start_time = perf_counter()
    server = ServerProcess(stderr=subprocess.DEVNULL)
    with connect(server.address) as gateway:
        model = gateway.model("resnet20_natural")
        image = np.zeros((1, 3, 32, 32), np.uint8)
        if request_gradient:
            model.gradient(image, [0])
        else:
            model.labels(image)
    seconds = perf_counter() - start_time
    server.stop()
    return seconds
