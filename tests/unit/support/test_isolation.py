import multiprocessing
import socket
import subprocess
import sys

import grpc
import pytest


def bind_socket(directory):
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.bind(str(directory / "socket"))


@pytest.mark.parametrize(
    "operation",
    [
        bind_socket,
        lambda directory: grpc.insecure_channel(f"unix:{directory}/socket"),
        lambda _: subprocess.run([sys.executable, "--version"]),
        lambda _: multiprocessing.Process(target=int).start(),
    ],
)
def test_socket_or_subprocess_fails_a_unit_test(isolation_guard, operation, tmp_path):
    with pytest.raises(pytest.fail.Exception):
        operation(tmp_path)
    assert len(isolation_guard.violations) == 1
    isolation_guard.violations.clear()
