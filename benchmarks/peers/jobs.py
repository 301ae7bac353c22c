"""Runs a peer library's attack in the peers' environment, on a reference model and reference images."""

import ast
import json
import os
import subprocess
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from hashlib import sha256
from math import nan
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from model_server.data_directory import DataDirectory
from model_server.zoo.store import Zoo
from zoogate.arrays import Floats, Ints

ROOT = Path(__file__).parents[2]
PEERS_PYTHON = ROOT / ".peers/bin/python"


@dataclass(frozen=True)
class PeerJob:
    recipe: str  # Selects the function `run_<recipe>` of recipes.py or sparse_recipes.py.
    model: str
    norm: str
    image_count: int
    epsilons: tuple[float, ...] = ()  # The attack runs once for each. Empty for a minimum-norm attack.
    max_queries: int = 0  # Per image. If set, the attack gets one image at a time and no gradients.
    surrogate: str = ""
    # Attack settings were tuned on the images before this index. For ImageNet, the index is divided by 10.
    first_index: int = 1000
    correct_only: bool = True  # Skip the images that the model misclassifies.
    is_timed: bool = False  # Evaluate only the attack's final output, so that evaluation is not in its time.
    query_checkpoints: tuple[int, ...] = ()  # The query counts at which to record the best distance.
    # The recipe's keyword arguments, and how many of the selected images to skip, so that a job can be split.
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    skip_count: int = field(default=0, repr=False)


@dataclass(frozen=True)
class PeerResult:
    images: Floats
    labels: Ints
    distances: Floats  # Shape (epsilon, image). Infinite where the attack failed.
    queries: Ints  # Shape (epsilon, image).
    checkpoint_distances: Floats  # Shape (image, checkpoint).
    pass_count: int  # Forward and backward passes, per image, summed. Counted only for a timed job.
    seconds: float

    def write_file(self, path: Path) -> None:
        np.savez(path, **asdict(self))

    @staticmethod
    def read_file(path: Path) -> PeerResult:
        with np.load(path) as arrays:
            return PeerResult(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


def get_data_directory() -> Path:
    """Return the directory that ZOOGATE_TEST_DATA names, or exit if it is not set."""
    if "ZOOGATE_TEST_DATA" not in os.environ:
        raise SystemExit("Set ZOOGATE_TEST_DATA to the directory of reference models and images.")
    return Path(os.environ["ZOOGATE_TEST_DATA"]).resolve()


def get_cifar10_test_path() -> Path:
    return get_data_directory() / "cifar10/test.npz"


def get_model_path(name: str) -> Path:
    return get_data_directory() / "models" / f"{name}.onnx"


def get_cache_directory() -> Path:
    """Return the user's cache directory for benchmark results, which is created if it is missing."""
    return user_cache_path("zoogate-benchmarks", ensure_exists=True)


def open_harness_zoo() -> Zoo:
    """Return the zoo of the running harness, which ZOOGATE_HOME names."""
    return Zoo(DataDirectory(Path(os.environ["ZOOGATE_HOME"])))


def get_served_graph_path(name: str) -> Path:
    """Return the path of the canonical ONNX graph that the harness's gateway serves as `name`."""
    zoo = open_harness_zoo()
    ((_, graph),) = zoo.get_entry(name).pipeline.iterate_graphs()
    return zoo.get_graph_path(graph.digest)


def run_peer(job: PeerJob, thread_count: int = 0) -> PeerResult:
    """Run `job` in the worker process. A `thread_count` of 0 uses all cores. Exit if the worker dies."""
    worker = _start_worker()
    assert worker.stdin and worker.stdout
    with TemporaryDirectory() as directory:
        result_path = Path(directory, "result.npz")
        print(json.dumps([asdict(job), str(result_path), thread_count]), file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            raise SystemExit(f"The peer worker exited during {job}.")
        return PeerResult.read_file(result_path)


def run_peer_cached(job: PeerJob) -> PeerResult:
    """Return the result of `job` from the disk cache, after running it on one thread if it is not there.

    `seconds` depends on the machine, so it is NaN.
    """
    path = get_cache_directory() / f"{_compute_cache_key(job)}.npz"
    if not path.exists():
        replace(run_peer(job, thread_count=1), seconds=nan).write_file(path)
    return PeerResult.read_file(path)


@cache
def _start_worker() -> subprocess.Popen[str]:
    """Return the worker process in the peers' environment, which the first call starts.

    All jobs share one process, so that a timed peer is as warm as the server. It exits when its stdin closes.
    """
    command = [str(PEERS_PYTHON), "-Wignore", "-m", "benchmarks.peers.worker"]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _compute_cache_key(job: PeerJob) -> str:
    """Hash what determines the result: `job`, the source of its recipe and of the counter, and library versions."""
    directory = Path(__file__).parent
    definitions = [node for path in directory.glob("*recipes.py") for node in ast.parse(path.read_text()).body]
    recipe = next(ast.unparse(node) for node in definitions if getattr(node, "name", "") == f"run_{job.recipe}")
    sources = [(directory / name).read_text() for name in ("query_counter.py", "requirements.txt")]
    if job.norm in ("l0", "patch"):
        sources.append((directory / "sparse_counter.py").read_text())
    if job.settings or job.skip_count:
        sources.append(repr((sorted(job.settings.items()), job.skip_count)))
    return sha256(repr((job, recipe, sources)).encode()).hexdigest()
