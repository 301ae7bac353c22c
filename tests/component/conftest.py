"""Whole attacks and jobs run in one process: a test that opens a socket or starts a subprocess fails."""

from tests.support.isolation_fixture import isolation_guard

__all__ = ["isolation_guard"]
