"""The autouse fixture of the tiers that run in one process."""

import multiprocessing.process
import sys

import grpc
import pytest

from tests.support.isolation import IsolationGuard

guard = IsolationGuard()
sys.addaudithook(guard.handle_audit_event)


@pytest.fixture(autouse=True)
def isolation_guard(monkeypatch, request):
    """gRPC's C core and `multiprocessing` raise no audit events, so their entry points are replaced."""
    if {"shared_server", "postgres"} & set(request.fixturenames):
        pytest.fail("A test that needs a server belongs in tests/integration.")
    for name in ("insecure_channel", "secure_channel", "server"):
        monkeypatch.setattr(grpc, name, lambda *_, name=name, **__: guard.reject_operation(f"grpc.{name}"))
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: guard.reject_operation("Process.start"))
    with guard.enforce_isolation():
        yield guard
