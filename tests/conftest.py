import gc
import os
import re
import shutil
import sys
import tomllib
from contextlib import closing, nullcontext
from functools import cache
from itertools import groupby
from pathlib import Path

# Test workers and servers share the cores, so the threads of torch and OpenBLAS would busy-wait for each other.
# OpenBLAS reads the variable when NumPy is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

from tests.support import toys
from tests.support.deployment import Deployment
from tests.support.fork_server import ForkServer
from tests.support.postgres import find_postgres_programs, run_postgres
from tests.support.results_builder import ResultsBuilder

gc.set_threshold(50_000)  # As in the commands. At the default, garbage collection takes 7% of a test process's time.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# For the workers and their children. At glibc's defaults, page faults take a tenth of the tests' time.
MALLOC_TUNABLES = {"hugetlb": 1, "arena_max": 1, "mmap_threshold": 32 * 2**20, "trim_threshold": 512 * 2**20}
TMPFS_DIRECTORY, MIN_TMPFS_FREE_BYTES = Path("/dev/shm"), 4 * 2**30


def pytest_configure():
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC_TUNABLES.items())
    os.environ.setdefault("GLIBC_TUNABLES", tunables)
    # The tests kill processes and never the kernel, so none depends on what fsync waits for on a disk.
    if TMPFS_DIRECTORY.is_dir() and shutil.disk_usage(TMPFS_DIRECTORY).free > MIN_TMPFS_FREE_BYTES:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(TMPFS_DIRECTORY))


@pytest.hookimpl(tryfirst=True)  # Before -m selects by markers.
def pytest_collection_modifyitems(items):
    """Mark a test's cases as `extended` unless `default_cases` names one of their arguments. One case always stays."""
    for _, group in groupby(items, lambda item: (item.path, item.originalname)):
        cases = list(group)
        marker = cases[0].get_closest_marker("default_cases")
        if marker and len(cases) > 1:
            other_cases = [case for case in cases if not any(has_argument(case, value) for value in marker.args)]
            for case in other_cases[len(other_cases) == len(cases) :]:
                case.add_marker("extended")


def has_argument(item, text):
    return any(isinstance(value, str) and value == text for value in item.callspec.params.values())


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture(autouse=True)
def fork_commands(request, fork_server, monkeypatch):
    """Forks the test's commands from `fork_server`. Under coverage, and so in CI, each gets a new interpreter."""
    has_marker = any(request.node.get_closest_marker(name) for name in ("new_interpreter", "cuda", "deploy", "slow"))
    if has_marker:  # These tests measure memory or start-up, so their commands get the default allocator.
        monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    uses_exec = has_marker or sys.platform != "linux" or "COVERAGE_PROCESS_CONFIG" in os.environ
    with nullcontext() if uses_exec else fork_server.intercept_commands():
        yield


@pytest.fixture(scope="session")
def get_onnx_registry():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return cache(ONNXRegistry.from_torchlib)


@pytest.fixture
def reuse_onnx_registry(get_onnx_registry, monkeypatch):
    """Builds torch's table of ONNX operators once for all tests. Each export would spend 0.6 s on its own."""
    target = "torch.onnx._internal.exporter._registration.ONNXRegistry.from_torchlib"
    monkeypatch.setattr(target, staticmethod(get_onnx_registry))


@pytest.fixture
def skip_report(monkeypatch):
    """Skips rendering report.html in this process, which takes most of the time of a small run."""
    monkeypatch.setattr("attack_client.report.page.write_report", lambda *arguments, **options: None)


@pytest.fixture(scope="session")
def test_data():
    if "ZOOGATE_TEST_DATA" not in os.environ:
        pytest.skip("ZOOGATE_TEST_DATA does not name the directory of reference models and images")
    return Path(os.environ["ZOOGATE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """One running server with the toy models, for every test that neither stops it nor damages its ledger."""
    deployment = Deployment(tmp_path_factory.mktemp("shared-server"))
    for classes, name in ((4, "linear"), (2, "two-classes"), (3, "three-classes")):
        deployment.add_model(name, toys.build_linear_model(classes))
    deployment.add_model("saturated", toys.build_saturated_model())
    deployment.add_model("rounding", toys.build_rounding_model())
    deployment.add_model("constant", toys.build_constant_model())
    deployment.add_model("nan_when_marked", toys.build_nan_model())
    deployment.add_model("convolutional", toys.build_convolutional_model())
    deployment.add_model("noisy", "zoo:linear", "noise:sigma=0.02")
    yield deployment.start()
    deployment.stop()  # A graceful exit lets the server write its coverage data.
    deployment.close()


@pytest.fixture(scope="session")
def add_reference_model(shared_server, test_data):
    """A function that adds a published model to `shared_server` on first use, and returns its name."""

    def add_model(name):
        if name not in shared_server.zoo.list_names():
            shared_server.add_model(name, test_data / "models" / f"{name}.onnx")
        return name

    return add_model


@pytest.fixture(scope="session")
def postgres():
    if not find_postgres_programs():
        assert "ZOOGATE_TEST_ALL" not in os.environ, "PostgreSQL is not installed"
        pytest.skip("PostgreSQL is not installed")
    with run_postgres(fsync=False) as server:
        yield server


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_databases"):
        metafunc.parametrize("ledger_url", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def ledger_url(request):
    if getattr(request, "param", "sqlite") == "sqlite":
        return None
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def isolated_server(tmp_path, ledger_url):
    """A deployment with the linear model, which the test starts, kills or tampers with."""
    deployment = Deployment(tmp_path, ledger_url)
    deployment.add_model("linear", toys.build_linear_model(), expose="scores")
    yield deployment
    deployment.close()


@pytest.fixture
def write_toy_data(tmp_path):
    """A function that saves images as an NPZ file. `labels` defaults to the linear model's predictions."""

    def write_dataset(images, labels=None, classes=4, name="data.npz", **arrays):
        labels = toys.compute_logits(images, classes).argmax(axis=1) if labels is None else labels
        np.savez(tmp_path / name, images=images, labels=labels, **arrays)
        return tmp_path / name

    return write_dataset


@pytest.fixture
def install_plugin(tmp_path):
    """A function that installs the example package of a docs page, and returns the environment that imports it."""

    def install_example(page):
        section = (Path(__file__).parents[1] / page).read_text().rpartition("\n## Your own")[2]
        code, project = (re.search(rf"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("python", "toml"))
        ((group, entry_points),) = tomllib.loads(project)["project"]["entry-points"].items()
        ((name, target),) = entry_points.items()
        site_directory = tmp_path / "site"
        metadata_directory = site_directory / "example-1.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Name: example\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        (site_directory / f"{target.partition(':')[0]}.py").write_text(code)
        search_path = filter(None, [str(site_directory), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(search_path)}

    return install_example


@pytest.fixture
def results_builder(tmp_path):
    return ResultsBuilder(tmp_path)


@pytest.fixture
def write_suite(tmp_path, write_toy_data):
    """A function that writes a suite and its toy dataset, and returns the arguments that run it into `out`."""

    def write_files(text, images=12):
        write_toy_data(toys.make_images(images))
        (tmp_path / "suite.toml").write_text(f'data = "data.npz"\n{text}')
        return "bench", tmp_path / "suite.toml", f"--out={tmp_path / 'out'}"

    return write_files
