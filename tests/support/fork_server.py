"""Starts the commands by forking an interpreter that has already imported their third-party libraries.

That saves one to four seconds for each child process. The result is an ordinary `subprocess.Popen` child with its own
environment, working directory and standard streams, which imports zoogate's modules itself.
"""

import atexit
import ctypes
import gc
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from tests.support.commands import PACKAGES

# onnxruntime and pyarrow are left out: each starts a thread at import, which a fork would lose.
PRELOADED_MODULES = (
    *("alembic.command", "alembic.config", "filelock", "grpc", "matplotlib.figure", "numpy", "onnx"),
    *("prometheus_client", "psycopg", "pydantic.main", "pydantic.types", "sqlalchemy", "torch"),
    *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "torch.fx.experimental.symbolic_shapes", "typer"),
)
# These variables are read at startup or at import, so a command that changes one needs a new interpreter.
STARTUP_VARIABLE_PREFIXES = ("CUDA", "LANG", "LC_", "LD_", "MALLOC", "OMP_", "PYTHON")
MAX_MESSAGE_BYTES = 2**20
PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child


class ForkServer:
    """The test process's handle on the server, which is started on first use and exits when its socket closes."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._socket = self._process = None

    @contextmanager
    def intercept_commands(self):
        """Make `subprocess.Popen` fork zoogate's commands from the server. Other programs are executed as usual."""

        def execute_child(process, *arguments):
            options = inspect.signature(_execute_child).bind(process, *arguments).arguments
            environment = dict(options["env"] or os.environ)
            argv = parse_command(options["args"])
            if not argv or select_startup_variables(environment) != select_startup_variables(self._environment):
                _execute_child(process, *arguments)
                return
            sys.audit("subprocess.Popen", None, options["args"], options["cwd"], environment)
            working_directory = str(Path(options["cwd"] or ".").resolve())
            request = [argv, environment, working_directory, options["start_new_session"]]
            child_ends = (options[name] for name in ("p2cread", "c2pwrite", "errwrite"))
            descriptors = [inherited if end == -1 else end for inherited, end in enumerate(child_ends)]
            process.pid = self._fork_child(request, descriptors)
            process._child_created = True
            pipe_ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            process._close_pipe_fds(*(options[name] for name in pipe_ends))

        with patch.object(subprocess.Popen, "_execute_child", execute_child):
            yield

    def close(self):
        if self._process:
            self._socket.close()
            self._process.kill()
            self._process.communicate()

    def _fork_child(self, request, descriptors):
        """Return the PID of a new child of this process, which runs `request` with `descriptors` as its streams."""
        with self._lock:
            if not self._process:
                self._start_server()
            with adopt_orphans():
                socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
                reply = self._socket.recv(MAX_MESSAGE_BYTES)
        assert reply, f"The fork server exited with status {self._process.wait()}."
        return int(reply)

    def _start_server(self):
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(server_socket.fileno())],
                cwd=Path(__file__).parents[2],
                env={"GRPC_VERBOSITY": "NONE", "OPENBLAS_NUM_THREADS": "1"} | self._environment,  # As `run_app` does.
                pass_fds=[server_socket.fileno()],
                stdin=subprocess.PIPE,  # The children inherit `sys.stdin` and `sys.stdout`, which must not be seekable.
                stdout=subprocess.PIPE,
            )


def parse_command(command):
    """Return the script or package of a zoogate command followed by its arguments, or None for another `command`."""
    match list(map(str, command)) if isinstance(command, list | tuple) else None:
        case [sys.executable, "-m", package, *arguments] | [sys.executable, "-P", "-m", package, *arguments]:
            return [package, *arguments] if package in PACKAGES.values() else None
        case [script, *arguments] if Path(script) in {Path(sys.executable).with_name(name) for name in PACKAGES}:
            return [script, *arguments]
    return None


def select_startup_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(STARTUP_VARIABLE_PREFIXES)}


@contextmanager
def adopt_orphans():
    """Make this process the parent of each descendant whose own parent exits within the context."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def serve_requests(connection):
    """Fork a child for each request, and return the request and its descriptors in that child. Exit at end of file.

    An intermediate process exits at once, so that the test process adopts the child and can wait for it.
    """
    while True:
        message, descriptors, *_ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, 3)
        if not message:
            os._exit(0)
        pid_reader, pid_writer = os.pipe()
        if not (intermediate_pid := os.fork()):
            if child_pid := os.fork():
                os.write(pid_writer, str(child_pid).encode())
                os._exit(0)
            os.close(pid_reader)
            os.close(pid_writer)
            return json.loads(message), descriptors
        for descriptor in (pid_writer, *descriptors):
            os.close(descriptor)
        os.waitpid(intermediate_pid, 0)
        with os.fdopen(pid_reader, "rb") as pipe:
            connection.send(pipe.read())


def run_request(request, descriptors):
    """Give this forked process the state that `exec` would, and run the command of `request` as `__main__`."""
    sys.argv, environment, working_directory, start_new_session = request
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if start_new_session:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, the server ignores SIGINT.
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    del sys.path[0]  # The repository's root, which -m added.
    if sys.argv[0] in PACKAGES.values():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def exit_without_teardown(status):
    """Exit as the interpreter does, but without deallocating the modules, which takes 0.3 s with torch."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main():
    gc.disable()
    for name in PRELOADED_MODULES:
        import_module(name)
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "A module of PRELOADED_MODULES started a thread."
    gc.freeze()  # A garbage collection in a child would copy every page that holds an object.
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        request, descriptors = serve_requests(connection)
    try:
        run_request(request, descriptors)
    except SystemExit as error:
        exit_without_teardown(error.code or 0)


if __name__ == "__main__":
    main()
