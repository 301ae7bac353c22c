"""Compiles networks with TorchInductor in a subprocess, which leaves the server's GIL free, and caches them on disk."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from threading import Thread

import torch
from torch import Tensor

from model_server.runtime.backends.variants import describe_error
from zoogate.version import get_version

log = logging.getLogger(__name__)

CONSTANTS_SUFFIX = ".constants"  # Of the file that holds an artifact's first arguments.
CompiledFunction = Callable[..., Sequence[Tensor]]  # Takes the weights, then the inputs. Returns the logits in a list.


@dataclass(frozen=True)
class CompileJob:
    """One graph to compile, for one device, precision and batch size. The subprocess receives it as JSON."""

    graph_path: str
    digest: str
    batchable: bool
    shape: tuple[int, int, int]
    noisy: bool
    device: str
    precision: str
    row_count: int
    differentiable: bool

    def get_cache_name(self) -> str:
        """Return the artifact's file stem: a hash of the job, the GPU model, and the torch and zoogate versions."""
        hardware = torch.cuda.get_device_name(self.device) if self.device != "cpu" else ""
        identity = [asdict(replace(self, graph_path="")), hardware, torch.__version__, get_version()]
        return sha256(json.dumps(identity).encode()).hexdigest()[:32]


class BackgroundCompiler:
    """Runs one job at a time."""

    def __init__(self, cache_directory: Path) -> None:
        """Start the daemon thread that runs compile jobs, and caches their results in `cache_directory`."""
        self._cache_directory = cache_directory
        self._jobs: SimpleQueue[tuple[CompileJob, Callable[[CompiledFunction], object]]] = SimpleQueue()
        Thread(target=self._run_jobs, name="compiler", daemon=True).start()

    def submit_job(self, job: CompileJob, on_ready: Callable[[CompiledFunction], object]) -> None:
        """Queue `job`, without waiting.

        Call `on_ready` from a background thread, unless compilation fails, which is logged.
        """
        self._jobs.put((job, on_ready))

    def _run_jobs(self) -> None:
        """Run the queued jobs one at a time, forever. This is the background thread's body."""
        while True:
            self._run_job(*self._jobs.get())

    def _run_job(self, job: CompileJob, on_ready: Callable[[CompiledFunction], object]) -> None:
        """Pass the compiled function of `job` to `on_ready`. Any failure is logged, and not raised."""
        try:
            on_ready(self._load_or_compile(job))
        except Exception as error:  # A missing C compiler, a read-only directory, or an operator that cannot be traced.
            fields = {"graph": job.digest[:12], "batch_size": job.row_count, "cause": describe_error(error)}
            log.warning("compiled network not used", extra={"fields": fields})

    def _load_or_compile(self, job: CompileJob) -> CompiledFunction:
        """Return the function of `job` from the disk cache, compiling it first if it is not there.

        It sets Inductor's cache directory and thread count for the whole process. A cache file that fails to load is
        deleted, and the error is raised.
        """
        self._cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._cache_directory / "inductor")
        path = self._cache_directory / f"{job.get_cache_name()}.bin"
        if not path.exists():
            _run_subprocess(job, path)
        from torch._inductor import config
        from torch._inductor.standalone_compile import CompiledArtifact

        config.compile_threads = 1  # The kernels are in the cache, so the server needs no pool of compilers.
        try:
            constants = torch.load(path.with_suffix(CONSTANTS_SUFFIX), weights_only=True)
            return partial(CompiledArtifact.load(path=str(path), format="binary"), *constants)
        except Exception:
            path.unlink()  # The next attempt compiles it again.
            raise


def bind_weights(compiled: CompiledFunction, weights: Sequence[Tensor]) -> Callable[..., Tensor]:
    """Return a function that calls `compiled` with `weights` before its own inputs, and returns the logits tensor."""
    call = partial(compiled, *weights)
    return lambda *inputs: call(*inputs)[0]


def _run_subprocess(job: CompileJob, output_path: Path) -> None:
    """Compile `job` into `output_path`, or raise RuntimeError with the subprocess's last error line.

    The subprocess exits when its stdin closes, so it does not outlive the server.
    """
    module = "model_server.runtime.backends.compile_process"
    command = [sys.executable, "-P", "-m", module, json.dumps(asdict(job)), str(output_path)]
    with TemporaryFile("w+") as output:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process:
            status = process.wait()
        if status:
            output.seek(0)
            errors = [line for line in output.read().splitlines() if "Error" in line and not line.startswith(" ")]
            raise RuntimeError(f"the compiler exited with status {status}: {errors[-1] if errors else 'no message'}")
