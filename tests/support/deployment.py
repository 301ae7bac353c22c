"""A gateway's directory and server process, with helpers that run the commands against it."""

import json
import os
import secrets
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import chdir, closing
from pathlib import Path
from unittest.mock import patch

import grpc
import onnx
import psycopg
import pyarrow.parquet as pq
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from attack_client import connect
from model_server.data_directory import DataDirectory
from model_server.ledger.keys import create_key
from model_server.ledger.store import Ledger
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.registration import stage_model
from model_server.zoo.store import Zoo
from tests.support.commands import create_command_result, run_command
from zoogate.access import Access
from zoogate.errors import JSON_ERRORS_VARIABLE, ZoogateError
from zoogate.limits import MESSAGE_SIZE_OPTIONS
from zoogate.tensors import pack_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

BIN = Path(sys.executable).parent


class NamedToken(str):
    """A token, with the name of its key."""

    name = ""


class Deployment:
    def __init__(self, directory, ledger_url=None):
        self.directory = directory
        self.home = DataDirectory(directory / "home", ledger_url)
        self.zoo = Zoo(self.home)
        self.ledger = Ledger(self.home)
        self.endpoint = "127.0.0.1:0"
        self.server = None
        self.environment = {}  # Extra variables for every child process.

    def add_model(self, name, source, *defenses, expose="gradient", precision=None, **import_options):
        """Add a model in this process, which saves importing torch in a child. Return `name`."""
        if isinstance(source, onnx.ModelProto):
            path = self.directory / f"{name}.onnx"
            onnx.save(source, path)
            source = path
        with stage_model(
            self.zoo, name, str(source), Access(expose), defenses, ImportOptions(**import_options), precision
        ) as staged_model:
            self.zoo.add_entry(staged_model.entry, staged_model.graph_files.values())
        return name

    def create_key(self, budget=10**9, access="gradient", models="*", **key_options):
        """Create a key with a random name directly in the ledger, and return its token."""
        name = f"key-{secrets.token_hex(4)}"
        key = NamedToken(create_key(self.ledger, name, budget, Access(access), models, **key_options))
        key.name = name
        return key

    def start(self, *options):
        """Start the server. A restart listens at the same address."""
        with (self.directory / "server.log").open("a") as log:
            arguments = ["serve", f"--listen={self.endpoint}", "--until-stdin-closes", *options]
            self.server = self.spawn_program("model-server", *arguments, stdin=subprocess.PIPE, stderr=log)
        self.endpoint = self.server.stdout.readline().strip().partition("Listening on ")[2]
        assert self.endpoint, self.log
        return self

    def stop(self, signal_number=signal.SIGTERM):
        if self.server:
            self.server.send_signal(signal_number)
            self.server.communicate(timeout=60)
            self.server = None

    def close(self):
        self.stop(signal.SIGKILL)
        self.ledger.database.close()

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def get_environment(self, key=""):
        """Return the variables that point a command at this deployment."""
        variables = {
            "ZOOGATE_HOME": str(self.home.path),
            "ZOOGATE_LEDGER": self.home.ledger_url or "",
            "ZOOGATE_ENDPOINT": self.endpoint,
            "ZOOGATE_KEY": key,
        }
        return variables | self.environment

    def spawn_program(self, program, *arguments, key="", environment=None, **streams):
        """Start `program` with this deployment's environment, and return the process. Its output is piped."""
        environment = os.environ | self.get_environment(key) | (environment or {})
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [BIN / program, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, cwd=self.directory, text=True, **streams)

    def run_command(self, program, *arguments, key="", expected_status=0, in_process=False):
        """Run `program` and check its exit status. The result has `stdout`, `stderr` and `error`.

        `in_process` saves a child process and its imports, for a test that is not about the process itself.
        """
        if in_process:
            with patch.dict(os.environ, self.get_environment(key)), chdir(self.directory):
                return run_command(program, *arguments, expected_status=expected_status)
        process = self.spawn_program(program, *arguments, key=key, environment={JSON_ERRORS_VARIABLE: "1"})
        stdout, stderr = process.communicate(timeout=500)
        assert process.returncode == expected_status, stdout + stderr
        assert "Traceback" not in stderr and "nanobind" not in stderr, stderr
        return create_command_result(process.args, expected_status, stdout, stderr)

    def run_server_cli(self, *arguments, **options):
        return self.run_command("model-server", *arguments, **options)

    def run_client_cli(self, *arguments, **options):
        return self.run_command("attack-client", *arguments, **options)

    def connect(self, key=None, **options):
        return connect(self.endpoint, key or self.create_key(), **options)

    def run_audit(self, *arguments):
        """Return the parsed JSON output of `model-server audit` with `arguments`."""
        return json.loads(self.run_server_cli("audit", *arguments, "--json").stdout)

    def create_raw_client(self, key):
        return RawClient(self.endpoint, key)

    def execute_sql(self, statement, *values):
        """Execute `statement` directly on the ledger database, bypassing the server."""
        if self.home.ledger_url:
            with psycopg.connect(self.home.ledger_url) as database:
                cursor = database.execute(statement.replace("?", "%s"), values)
                return cursor.fetchall() if cursor.description else []
        with closing(sqlite3.connect(self.home.ledger_file)) as database, database:
            return database.execute(statement, values).fetchall()

    def get_spent_queries(self, key):
        """Return the sum of the key's charges, read directly from the ledger's entries."""
        statement = "SELECT coalesce(sum(count), 0) FROM entries WHERE key = ? AND kind = 'charge'"
        return self.execute_sql(statement, key.name)[0][0]


class RawClient:
    """The generated stub, with none of the client's validation or retries."""

    def __init__(self, endpoint, key):
        self.channel = grpc.insecure_channel(endpoint, [*MESSAGE_SIZE_OPTIONS, ("grpc.enable_http_proxy", 0)])
        self.metadata = [("authorization", f"Bearer {key}")]
        self._stub = GatewayStub(self.channel)

    def call_rpc(self, method, request):
        if method.startswith("Stream"):
            (response,) = getattr(self._stub, method)(iter([request]), metadata=self.metadata, timeout=120)
            return response
        return getattr(self._stub, method)(request, metadata=self.metadata, timeout=120)

    def get_rejection(self, method, request):
        """Return the status code's name, the reason and the message with which the server rejects `request`."""
        error, error_info = self._call_expecting_error(method, request)
        return error.code().name, error_info.reason, error.details()

    def get_error(self, method, request):
        """Return the ZoogateError with which the server rejects `request`."""
        error, error_info = self._call_expecting_error(method, request)
        return ZoogateError.from_rpc_status(error.details(), error_info.reason, dict(error_info.metadata))

    def _call_expecting_error(self, method, request):
        with pytest.raises(grpc.RpcError) as raised:
            self.call_rpc(method, request)
        status = rpc_status.from_call(raised.value)
        error_info = error_details_pb2.ErrorInfo()
        if status:
            status.details[0].Unpack(error_info)
        return raised.value, error_info


def build_query(model, images, **fields):
    """Return a `Query` message of `images` with a new request id. `fields` override its fields."""
    request = pb.Query(**{"model": model, "request_id": secrets.token_hex(8)} | fields)
    pack_tensor(images, request.images)
    return request


def build_gradients_request(model, images, labels=None, query_fields=(), **fields):
    """Return a `GradientsRequest` for the cross-entropy of `labels`, unless `fields` has cotangents."""
    loss = pb.Loss(kind=pb.Loss.KIND_CROSS_ENTROPY, labels=[0] * len(images) if labels is None else labels)
    fields = fields if "cotangents" in fields else {"loss": loss} | fields
    return pb.GradientsRequest(query=build_query(model, images, **dict(query_fields)), **fields)


def wait_until(condition, timeout=60):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        value = condition()
        if value:
            return value
        time.sleep(0.02)
    raise AssertionError(f"The condition was still false after {timeout} s.")


def read_results(directory):
    return pq.read_table(directory / "results.parquet").to_pylist()
