"""Runs the commands in this process, which saves importing torch once per command."""

import gc
import io
import os
import runpy
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

from zoogate import errors

PACKAGES = {"model-server": "model_server", "attack-client": "attack_client", "model-train": "model_training"}


def run_command(program, *arguments, expected_status=0):
    """Return the output of `program`, and restore the process-wide state that a command changes."""
    argv = [program, *map(str, arguments)]
    status = 0
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    gc_threshold = gc.get_threshold()
    try:
        with (
            patch.object(sys, "argv", argv),
            patch.dict(os.environ, ZOOGATE_JSON_ERRORS="1"),
            redirect_stdout(streams[0]),
            redirect_stderr(streams[1]),
        ):
            runpy.run_module(PACKAGES[program], run_name="__main__")
    except SystemExit as error:
        status = error.code or 0
    finally:
        gc.unfreeze()
        gc.set_threshold(*gc_threshold)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    stdout, stderr = (stream.buffer.getvalue().decode() for stream in streams)
    assert status == expected_status, stdout + stderr
    return create_command_result(argv, status, stdout, stderr)


def create_command_result(argv, status, stdout, stderr):
    """Return a CompletedProcess whose `error` is the ZoogateError that the command reported, or None."""
    result = CompletedProcess(argv, status, stdout, stderr)
    result.error = None
    if status and hasattr(errors, "split_json_error"):  # tests/released/write_fixtures.py runs on an older zoogate.
        result.stderr, result.error = errors.split_json_error(stderr)
    return result
