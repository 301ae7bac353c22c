"""The memory use of a server process with many models."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from attack_client import ZoogateError
from tests.support import toys
from zoogate.errors import Unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

IMAGES = toys.make_images(2)
MEGABYTES = 12


def build_large_model(gain):
    """Return the linear model times `gain`, through a wide layer that makes the file large."""
    copy_count = MEGABYTES * 10**6 // (4 * 4 * (toys.SIZE + 4))
    body = "c = Sub(x, half)\n flat = Flatten(c)\n hidden = MatMul(flat, W)\n y = MatMul(hidden, V)"
    return toys.build_model(
        body, W=np.tile(toys.make_weights(), copy_count), V=np.tile(np.eye(4), (copy_count, 1)) * gain / copy_count
    )


class MemoryMonitor:
    """Measures the growth of a server's resident memory, in megabytes, since this object was created."""

    def __init__(self, server):
        self._process = Path("/proc", str(server.pid))
        (self._process / "clear_refs").write_text("5")  # Resets the peak.
        self._start = self._read_megabytes("VmRSS")

    def get_peak_growth(self):
        return self._read_megabytes("VmHWM") - self._start

    def _read_megabytes(self, field):
        fields = dict(line.split(":") for line in (self._process / "status").read_text().splitlines())
        return int(fields[field].split()[0]) * 1024 / 10**6


def query_logits(gateway, name, engine):
    model = gateway.model(name)
    return model.scores(IMAGES) if engine == "onnx" else model.gradient(IMAGES, [0, 0]).logits


@pytest.mark.parametrize("engine", ["onnx", "torch"])
@pytest.mark.new_interpreter
@pytest.mark.default_cases("onnx")
def test_nine_models_are_served_under_a_limit_that_holds_five(isolated_server, engine):
    limit_megabytes = 5 * (MEGABYTES + 4)
    access = "scores" if engine == "onnx" else "gradient"
    for gain in range(1, 10):
        isolated_server.add_model(f"large-{gain}", build_large_model(gain), expose=access)
    isolated_server.add_model("small", toys.build_linear_model())
    with (
        isolated_server.start(f"--memory-limit={limit_megabytes}MB").connect() as gateway,
        ThreadPoolExecutor(4) as executor,
    ):
        query_logits(gateway, "small", engine)  # Loads the engine's libraries, which the limit does not cover.
        monitor, gains = MemoryMonitor(isolated_server.server), [*range(1, 10)] * 2
        for gain, logits in zip(
            gains, executor.map(lambda n: query_logits(gateway, f"large-{n}", engine), gains), strict=True
        ):
            np.testing.assert_allclose(logits, gain * toys.compute_logits(IMAGES), rtol=1e-3, atol=1e-3)
    assert MEGABYTES < monitor.get_peak_growth() < limit_megabytes


def test_entries_on_one_base_share_its_file_until_the_last_is_removed(isolated_server):
    graph_directory = isolated_server.zoo.get_graph_path("digest").parent
    initial_count = len(list(graph_directory.iterdir()))
    isolated_server.add_model("base", toys.build_linear_model(3))
    names = [isolated_server.add_model(f"bits-{bits}", "zoo:base", f"bit-depth:bits={bits}") for bits in (1, 2)]
    for name in ("base", *names):
        assert len(list(graph_directory.iterdir())) == initial_count + 1
        isolated_server.zoo.remove_entry(name)
    assert len(list(graph_directory.iterdir())) == initial_count


def test_a_model_over_the_limit_is_rejected_and_others_are_still_served(isolated_server):
    isolated_server.add_model("large", build_large_model(1), expose="scores")
    key = isolated_server.create_key()
    with isolated_server.start("--memory-limit=10MB").connect(key) as gateway:
        with pytest.raises(ZoogateError, match="--memory-limit"):
            query_logits(gateway, "large", "onnx")
        query_logits(gateway, "linear", "onnx")
    assert isolated_server.get_spent_queries(key) == 2


def test_a_model_that_is_blocked_while_loading_does_not_block_others(isolated_server):
    """Its file is a pipe, which cannot be read until the test opens the other end."""
    isolated_server.add_model("blocked", toys.build_linear_model(3), expose="scores")
    path = isolated_server.zoo.get_graph_path(isolated_server.zoo.get_entry("blocked").pipeline.bare_graph.digest)
    path.unlink()
    os.mkfifo(path)
    with isolated_server.start().connect() as gateway, ThreadPoolExecutor(8) as executor:
        blocked_calls = [executor.submit(query_logits, gateway, "blocked", "onnx") for _ in range(8)]
        time.sleep(0.3)
        np.testing.assert_allclose(query_logits(gateway, "linear", "onnx"), toys.compute_logits(IMAGES), atol=1e-4)
        assert not any(call.done() for call in blocked_calls)
        gateway.close()
        assert all(
            isinstance(call.exception(timeout=10), Unavailable) for call in blocked_calls
        )  # Closing ends the calls.
