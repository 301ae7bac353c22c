"""Serving throughput for a very small model, compared with PyTriton and MLServer."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import batched, product
from multiprocessing import get_context
from statistics import median

import grpc
import numpy as np

from attack_client import connect
from benchmarks.clients import (
    ScoresClient,
    create_grpc_client,
    create_open_inference_client,
    create_open_inference_stream_client,
)
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.intervals import compute_ratio_interval
from benchmarks.peers.jobs import ROOT, get_served_graph_path
from benchmarks.timing import measure_rounds

_MODEL = "cnn_a_pgd_linf2"
_PEER_MODEL_NAME = "tiny"
_TARGETS_BY_BATCH_SIZE = {1: 2, 64: 3}
_LOAD_SECONDS = 0.6
_ROUND_COUNT = 5
_MAX_CLIENT_COUNT = 8
_STARTUP_TIMEOUT_SECONDS = 40

# A function that creates a client, and its arguments. Unlike a client, it can be pickled and hashed.
ClientSpec = tuple[Callable[..., ScoresClient], tuple[str, ...]]


def measure_serving(harness: Harness, row_filter: str) -> None:
    """Print images per second. Each client is a process that sends one request at a time.

    `row_filter` is a batch size. A ratio is to the fastest baseline.
    """
    print_header(
        *("batch", "clients", "PyTriton: unary; stream", "MLServer: unary; stream", "zoogate: unary; stream"),
        *("ratio to unary", "ratio to the fastest", "with shared memory", "target", "result"),
    )
    with ExitStack() as stack:
        addresses = [stack.enter_context(_run_peer_server(harness, name)) for name in ("pytriton", "mlserver")]
        pool = stack.enter_context(ProcessPoolExecutor(_MAX_CLIENT_COUNT, get_context("spawn")))
        specs: list[ClientSpec] = [
            (create_client, (address, _PEER_MODEL_NAME))
            for address in addresses
            for create_client in (create_open_inference_client, create_open_inference_stream_client)
        ]
        specs += [(create_grpc_client, (_MODEL,)), (_create_python_client, ("0",)), (_create_python_client, ("1",))]
        for index, spec in enumerate(specs):  # Warm-up: each process starts, and connects to each server.
            _measure_throughput(pool, spec, 1, _MAX_CLIENT_COUNT, start_delay=3 if index == 0 else 0.5)
        for batch_size, client_count in product(_TARGETS_BY_BATCH_SIZE, (1, _MAX_CLIENT_COUNT)):
            if matches_filter(str(batch_size), row_filter):
                measurements = [partial(_measure_throughput, pool, spec, batch_size, client_count) for spec in specs]
                _print_rates(batch_size, client_count, measure_rounds(*measurements, round_count=_ROUND_COUNT))


def _print_rates(batch_size: int, client_count: int, rates: list[tuple[float, ...]]) -> None:
    """Print one row. `rates` has each round's rate: unary and streamed for each server, then for shared memory."""
    *baseline_rates, _, stream_rates, shared_memory_rates = rates
    fastest_rates = max(baseline_rates, key=median)
    ratio = compute_ratio_interval(stream_rates, fastest_rates)
    target = _TARGETS_BY_BATCH_SIZE[batch_size]
    print_row(
        batch_size,
        client_count,
        *(f"{median(unary):,.0f}; {median(stream):,.0f}" for unary, stream in batched(rates[:-1], 2, strict=True)),
        compute_ratio_interval(stream_rates, max(baseline_rates[::2], key=median)),
        ratio,
        compute_ratio_interval(shared_memory_rates, fastest_rates),
        f"{target}×",
        ratio.format_verdict(target),
    )


def _measure_throughput(
    pool: Executor, spec: ClientSpec, batch_size: int, client_count: int, start_delay: float = 0.1
) -> float:
    """Return the total images per second of `client_count` clients that start together in `start_delay` seconds."""
    start_time = time.time() + start_delay
    futures = [pool.submit(_generate_load, spec, batch_size, start_time) for _ in range(client_count)]
    return sum(future.result() for future in futures)


def _create_python_client(shared_memory_setting: str) -> ScoresClient:
    os.environ["ZOOGATE_SHARED_MEMORY"] = shared_memory_setting
    return connect().model(_MODEL).scores


@cache
def _get_client(spec: ClientSpec) -> ScoresClient:
    """Return this process's client for `spec`, which the first call creates."""
    create_client, arguments = spec
    return create_client(*arguments)


def _generate_load(spec: ClientSpec, batch_size: int, start_time: float) -> float:
    """Send requests for `_LOAD_SECONDS` from `start_time`, and return the images per second."""
    client = _get_client(spec)
    images = np.random.default_rng(0).random((batch_size, 3, 32, 32), np.float32)
    client(images)
    time.sleep(max(start_time - time.time(), 0))
    request_count = 0
    while time.time() < start_time + _LOAD_SECONDS:
        client(images)
        request_count += 1
    return request_count * batch_size / (time.time() - start_time)


@contextmanager
def _run_peer_server(harness: Harness, name: str) -> Iterator[str]:
    """Start the server `name`, and yield its gRPC address once it is ready. Exit if it does not start in time."""
    with socket.create_server(("127.0.0.1", 0)) as grpc_socket, socket.create_server(("127.0.0.1", 0)) as http_socket:
        grpc_port, http_port = grpc_socket.getsockname()[1], http_socket.getsockname()[1]
    python = ROOT / ".peer-servers" / name / "bin/python"
    script = ROOT / f"benchmarks/peers/servers/with_{name}.py"
    graph_path = get_served_graph_path(harness.serve_model(_MODEL))
    command = [str(argument) for argument in (python, script, graph_path, grpc_port, http_port)]
    environment = os.environ | {
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(python.resolve().parents[1] / "lib"),
    }
    log_path = harness.directory / f"{name}.log"
    with log_path.open("w") as log:
        server = subprocess.Popen(command, env=environment, cwd=harness.directory, stdout=log, stderr=log)
    try:
        address = f"127.0.0.1:{grpc_port}"
        if not _wait_until_ready(address):
            raise SystemExit(f"{name} did not start in {_STARTUP_TIMEOUT_SECONDS} s:\n{log_path.read_text()[-2000:]}")
        yield address
    finally:
        server.terminate()
        server.wait()


def _wait_until_ready(address: str) -> bool:
    """Return whether the server at `address` responds to a request within `_STARTUP_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            create_open_inference_client(address, _PEER_MODEL_NAME)(np.zeros((1, 3, 32, 32), np.float32))
        except grpc.RpcError:
            time.sleep(0.2)
        else:
            return True
    return False
