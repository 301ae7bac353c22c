"""Detects sockets and subprocesses in a unit or component test."""

import sys
from contextlib import contextmanager

import pytest

_FORBIDDEN_EVENTS = {"socket.bind", "socket.connect", "subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
# These libraries run system tools for themselves: ldconfig, uname, fc-list and a probe for IPv6.
_EXEMPT_MODULES = {"ctypes.util", "platform", "matplotlib.font_manager", "urllib3.util.connection"}


class IsolationGuard:
    def __init__(self):
        self.is_enabled = False
        self.violations = []

    @contextmanager
    def enforce_isolation(self):
        """Fail at exit too, in case a worker thread or an `except` clause swallowed the first failure."""
        self.is_enabled, self.violations = True, []
        try:
            yield
        finally:
            self.is_enabled = False
        assert not self.violations, f"The test called {self.violations}. Move it to tests/integration."

    def reject_operation(self, operation):
        """Record `operation` as a violation, and fail the current test."""
        self.violations.append(operation)
        pytest.fail(f"A unit or component test must not call {operation}. Move the test to tests/integration.")

    def handle_audit_event(self, event, _arguments):
        """The audit hook: while the guard is enabled, reject each of `_FORBIDDEN_EVENTS`."""
        if self.is_enabled and event in _FORBIDDEN_EVENTS and not _is_called_by_exempt_module():
            self.reject_operation(event)


def _is_called_by_exempt_module():
    """Return whether any frame of the current stack belongs to one of `_EXEMPT_MODULES`."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _EXEMPT_MODULES:
        frame = frame.f_back
    return frame is not None
