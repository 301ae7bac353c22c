"""The gateway process that the benchmarks run against, with its durable ledger, and Markdown table output."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from threading import Thread
from typing import IO, Any
from unittest.mock import patch

import numpy as np

from attack_client import connect, run_attack
from attack_client.remote.gateway import Gateway
from benchmarks.peers.jobs import PeerJob, PeerResult, get_model_path, run_peer, run_peer_cached

HUB_SOURCES = {
    "mobilenetv3": "timm:mobilenetv3_small_100.lamb_in1k",
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "resnet50-v1": "timm:resnet50.tv_in1k",
    "vit_tiny": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
_FILE_NAMES = {"keras_cnn": "foreign/keras_cnn_nhwc_softmax"}
_MEMORY_FILESYSTEM = Path("/dev/shm")
_MIN_FREE_BYTES = 8 * 2**30

Rows = list[dict[str, Any]]
printed_rows: list[str] = []
tested_row_names: set[str] = set()  # Those that `matches_filter` has seen.


class ServerProcess:
    """A `model-server serve` process, which is listening at `address` when the constructor returns."""

    def __init__(self, *options: str, address: str = "127.0.0.1:0", stderr: int | None = None) -> None:
        """Start `model-server serve` with `options` on `address`, and wait until it prints its address."""
        command = [get_program_path("model-server"), "serve", f"--listen={address}", "--until-stdin-closes", *options]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
        assert self.process.stdout
        self.address = self.process.stdout.readline().split()[-1]

    def stop(self) -> None:
        """Close the server's stdin, which shuts it down, and wait for it to exit."""
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()


class Harness:
    grpc_gateway: Gateway  # With shared memory disabled.
    shared_memory_gateway: Gateway  # The default for a client on the server's host.
    server_pid: int

    def __init__(self, directory: Path, scratch_directory: Path) -> None:
        """Point this process's ZOOGATE_HOME into `directory`. Datasets and results go to `scratch_directory`."""
        self.directory = directory  # On disk. It holds the ledger.
        self.scratch_directory = scratch_directory  # For datasets and results.
        self.server_log: list[str] = []
        self._served_names: set[str] = set()
        os.environ["ZOOGATE_HOME"] = str(directory / "home")

    @property
    def gateways(self) -> tuple[Gateway, Gateway]:
        return self.grpc_gateway, self.shared_memory_gateway

    def run_command(self, program: str, *arguments: object) -> str:
        """Return the stdout of `program`, or exit with its stderr if it fails."""
        result = subprocess.run([get_program_path(program), *map(str, arguments)], capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(result.stderr)
        return result.stdout

    def serve_model(self, name: str, *defenses: str) -> str:
        """Add the reference model `name` with `defenses` to the zoo, unless it is there. Return its served name."""
        served_name = "-".join([name, *defenses]).replace(":", "-").replace("=", "-")
        source: str | Path
        if defenses:
            source = f"zoo:{self.serve_model(name)}"
        else:
            source = HUB_SOURCES.get(name) or get_model_path(_FILE_NAMES.get(name, name))
        return self.add_model(served_name, source, *(f"--defense={defense}" for defense in defenses))

    def add_model(self, served_name: str, source: str | Path, *options: str) -> str:
        """Add `source` to the zoo with gradient access, unless `served_name` is there. Return `served_name`."""
        if served_name not in self._served_names:
            self.run_command("model-server", "add", served_name, source, "--expose=gradient", *options)
            self._served_names.add(served_name)
        return served_name

    def run_peer(self, job: PeerJob) -> PeerResult:
        """Serve the models of `job`, and run it. The result of a job that is not timed is cached."""
        for name in (job.model, job.surrogate):
            if name:
                self.serve_model(name)
        return run_peer(job) if job.is_timed else run_peer_cached(job)

    def save_dataset(self, images: Any, labels: Any) -> Path:
        """Write `images` and `labels` to a new .npz file in the scratch directory, and return its path."""
        path = Path(mkdtemp(dir=self.scratch_directory), "data.npz")
        np.savez(path, images=images, labels=labels)
        return path

    def run_attack(self, name: str, model: str, data: Path, gateway: Gateway | None = None, /, **options: Any) -> Rows:
        """Return the result rows of the attack `name`, run through shared memory unless `gateway` is given."""
        gateway = gateway or self.shared_memory_gateway
        with TemporaryDirectory(dir=self.scratch_directory) as output_directory:
            return run_attack(gateway, name, model=model, data=data, out=output_directory, **options)


@contextmanager
def start_harness() -> Iterator[Harness]:
    """Start a server with a temporary home and a gradient key, and yield a harness that is connected to it.

    It sets ZOOGATE_HOME, ZOOGATE_ENDPOINT and ZOOGATE_KEY, for the commands that the benchmarks run.
    """
    with TemporaryDirectory(prefix="zoogate-") as directory, _create_scratch_directory() as scratch_directory:
        harness = Harness(Path(directory), Path(scratch_directory))
        token = harness.run_command(
            "model-server", "keys", "create", "bench", f"--budget={10**12}", "--access=gradient"
        )
        server = ServerProcess(stderr=subprocess.PIPE)
        log_reader = Thread(target=_capture_log, args=(server.process.stderr, harness.server_log), daemon=True)
        log_reader.start()
        try:
            harness.server_pid = server.process.pid
            os.environ.update(ZOOGATE_ENDPOINT=server.address, ZOOGATE_KEY=token.strip())
            with patch.dict(os.environ, ZOOGATE_SHARED_MEMORY="0"):
                harness.grpc_gateway = connect()
            with harness.grpc_gateway, connect() as harness.shared_memory_gateway:
                yield harness
        finally:
            server.stop()
            log_reader.join(timeout=30)


def _create_scratch_directory() -> TemporaryDirectory[str]:
    """Return a temporary directory, on the memory file system if that has `_MIN_FREE_BYTES` free."""
    in_memory = _MEMORY_FILESYSTEM.is_dir() and shutil.disk_usage(_MEMORY_FILESYSTEM).free >= _MIN_FREE_BYTES
    return TemporaryDirectory(prefix="zoogate-", dir=_MEMORY_FILESYSTEM if in_memory else None)


def _capture_log(stream: IO[str], lines: list[str]) -> None:
    """Append each line of `stream` to `lines`, and copy it to stderr."""
    for line in stream:
        lines.append(line)
        sys.stderr.write(line)


def read_cpu_seconds(process_id: int) -> float:
    """Return the user and system time of all threads of the process."""
    user, system = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure_command(program: str, *arguments: str) -> tuple[float, float]:
    """Return the command's seconds and its peak resident megabytes. Exit if the command fails."""
    command = [get_program_path(program), *arguments]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_kilobytes = 0
    while process.poll() is None:  # The peak that `wait4` reports includes the memory of this process at the fork.
        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if match:
            peak_kilobytes = int(match[1])
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"`{program} {' '.join(arguments)}` exited with status {process.returncode}.")
    return time.perf_counter() - start_time, peak_kilobytes / 1000


def matches_filter(row_name: str, row_filter: str) -> bool:
    """Return whether `row_filter` selects the row: it is the row's name, or empty. Record the name."""
    tested_row_names.add(row_name)
    return row_filter in ("", row_name)


def print_header(*columns: str) -> None:
    """Start a Markdown table."""
    print(_format_row(columns), _format_row(["---"] * len(columns)), sep="\n", flush=True)


def print_row(*cells: object) -> None:
    """Print a row of the current Markdown table, and record it in `printed_rows`."""
    printed_rows.append(_format_row(cells))
    print(printed_rows[-1], flush=True)


def _format_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def count_robust(rows: Rows) -> int:
    """Count the correctly classified images that were not broken, including those with an inconclusive attack."""
    return sum(row["status"] in ("survived", "unfinished") for row in rows)


def count_broken(rows: Rows) -> int:
    """Count the images that did not survive, including any that the model misclassifies unperturbed."""
    return len(rows) - count_robust(rows)


def get_program_path(program: str) -> str:
    """Return the path of the console script `program` in this interpreter's environment."""
    return str(Path(sys.executable).with_name(program))
