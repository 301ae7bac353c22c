"""A local gateway in a child process, for `--local`. The server is only ever run as a command, never imported."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path, PurePath
from typing import IO

from attack_client.remote.backends.gateway.tls import TlsConfig
from attack_client.remote.gateway import Gateway, open_gateway
from attack_client.remote.local_sources import record_local_source
from zoogate.endpoints import remove_gateway_variables
from zoogate.errors import JSON_ERRORS_VARIABLE, ZoogateError, split_json_error

KEY_PREFIX = "local-"
_RETRY_TIMEOUT_SECONDS = 1  # A local server that has exited is not restarted.
_BUDGET = 10**12
_LISTENING_PREFIX = "Listening on "  # `serve` prints its address after this, as the first line of stdout.
_SERVER_COMMAND = (sys.executable, "-P", "-m", "model_server")


@dataclass(frozen=True)
class LocalServer:
    home: Path
    endpoint: str
    token: str

    def add_model(self, name: str, source: str, options: Sequence[str]) -> None:
        """Run `model-server add` with `options`, relay its output to stderr, and record the model in sources.jsonl."""
        print(_run_server_command(self.home, "add", *options, "--", name, source), end="", file=sys.stderr)
        record_local_source(self.home, name, source, options)


@contextmanager
def run_local_server(home: Path) -> Iterator[LocalServer]:
    """Yield a server subprocess on the data directory `home`, with a new gradient key whose budget is 10**12.

    The imported models in `home`/zoo are deleted before and afterwards, and the ledger is kept. Raise ZoogateError if
    the server does not start.
    """
    shutil.rmtree(home / "zoo", ignore_errors=True)  # A killed run may have left one.
    serve = [*_SERVER_COMMAND, "serve", "--listen=127.0.0.1:0", "--until-stdin-closes", "--private", f"--home={home}"]
    with subprocess.Popen(
        serve,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=remove_gateway_variables(os.environ),
    ) as server:
        try:
            key = KEY_PREFIX + secrets.token_hex(4)
            options = [f"--budget={_BUDGET}", "--access=gradient"]
            token = _run_server_command(home, "keys", "create", key, *options).split()[0]
            assert server.stdout
            first_line = server.stdout.readline().strip()
            if not first_line.startswith(_LISTENING_PREFIX):
                raise ZoogateError(
                    "the local server did not start.", code="local_server_failed", hint="Its error is printed above."
                )
            yield LocalServer(home, first_line.removeprefix(_LISTENING_PREFIX), token)
        finally:
            server.communicate()
            shutil.rmtree(home / "zoo", ignore_errors=True)


def connect_to_local_server(endpoint: str, token: str) -> Gateway:
    """Connect to a server from `run_local_server`, without TLS and with a short retry timeout."""
    return open_gateway(endpoint, token, _RETRY_TIMEOUT_SECONDS, TlsConfig())


def get_source_name(source: str) -> str:
    """Return a model's default name: its `source` without the scheme, the directory and a suffix of .onnx."""
    return PurePath(source.rpartition(":")[2]).name.removesuffix(".onnx")


def make_zoo_names(names: Sequence[str]) -> list[str]:
    """Return each of `names` as a name that the server accepts: up to 56 letters, digits, ".", "_" and "-".

    One that repeats an earlier name, in any letter case, then gets a numeric suffix: its index, or the next free one.
    """
    zoo_names: list[str] = []
    for name in names:
        valid_name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).lstrip("._-")[:56] or "model"
        candidates = chain([valid_name], map(f"{valid_name}-{{}}".format, count(len(zoo_names))))
        zoo_names.append(next(text for text in candidates if text.lower() not in map(str.lower, zoo_names)))
    return zoo_names


def export_chain(home: Path, key: str, file: IO[bytes]) -> None:
    """Write the signed export of the key named `key` to `file`, by running `model-server audit export` on `home`."""
    _run_server_command(home, "audit", "export", "--", key, stdout=file)


def _run_server_command(home: Path, *arguments: str, stdout: IO[bytes] | int = subprocess.PIPE) -> str:
    """Run `model-server` on `home`. Return its stdout followed by its stderr, or raise the error that it reports."""
    environment = remove_gateway_variables(os.environ) | {"ZOOGATE_HOME": str(home), JSON_ERRORS_VARIABLE: "1"}
    command = [*_SERVER_COMMAND, *arguments]
    process = subprocess.run(command, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)
    if not process.returncode:
        return (process.stdout or "") + process.stderr
    stderr, error = split_json_error(process.stderr)
    raise error or ZoogateError(
        f"`model-server {arguments[0]}` exited with status {process.returncode}. {stderr.strip()}".rstrip(),
        code="local_server_failed",
    )
