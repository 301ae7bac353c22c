"""Shared command-line code: process set-up, error reporting and table output."""

import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence

import typer

from zoogate.errors import JSON_ERRORS_VARIABLE, InvalidInput, ZoogateError
from zoogate.settings import format_setting_value, get_declared_settings


def create_app(summary: str) -> typer.Typer:
    """Return a Typer application with plain-text help, which starts with `summary`."""
    return typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def run_app(app: typer.Typer, name: str) -> None:
    """Run `app` as the program `name`. Turn a ZoogateError or an OSError into a message and an exit status."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's failures are reported as ZoogateError.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Matrix products are small, and idle threads busy-wait.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # An ASCII terminal has no ∞.
    gc.set_threshold(50_000)  # At the default threshold, garbage collection takes a tenth of the import time.
    emit_json = bool(os.environ.pop(JSON_ERRORS_VARIABLE, ""))  # Removed, so that child processes do not inherit it.
    try:
        app(prog_name=name)
    except (ZoogateError, OSError) as cause:
        error = cause if isinstance(cause, ZoogateError) else _convert_os_error(cause)
        print_stderr(f"error: {error}")
        if emit_json:
            _print_json_error(error)
        sys.exit(error.exit_status)
    except SystemExit as system_exit:
        usage_error = system_exit.__context__  # Typer prints a usage error itself, and exits while handling it.
        if emit_json and usage_error and hasattr(usage_error, "format_message"):
            _print_json_error(InvalidInput(usage_error.format_message(), code="usage_error"))
        raise
    finally:
        if "triton" not in sys.modules:  # At exit, triton reports each of its uncollected objects as a leak.
            gc.freeze()  # Skips the garbage collection at exit.


def _convert_os_error(error: OSError) -> ZoogateError:
    """Return `error` as InvalidInput if it names a file, and else as a general ZoogateError."""
    if error.filename:
        return InvalidInput(f"{error.filename}: {error.strerror}.", code="file_error", value=error.filename)
    return ZoogateError(f"{error}.", code="os_error")


def _print_json_error(error: ZoogateError) -> None:
    """Print `error` to stderr as one line of JSON, for a parent process to parse."""
    print_stderr(json.dumps({"error": error.to_dict()}))


def print_stderr(message: str) -> None:
    """Print a diagnostic. Stdout is reserved for the output that scripts parse."""
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns that are never wrapped or truncated, so that they can be piped. Integers align right."""
    rows = list(rows)
    lines = [header, *([format_cell(value) for value in row] for row in rows)]
    cell_formats = []
    for index, column in enumerate(zip(*lines, strict=True)):
        alignment = ">" if any(type(row[index]) is int for row in rows) else "<"
        cell_formats.append(f"{alignment}{max(map(len, column))}")
    for line in lines:
        cells = [format(cell, cell_format) for cell, cell_format in zip(line, cell_formats, strict=True)]
        print("  ".join(cells).rstrip())


def format_cell(value: object) -> str:
    """Return `value` as a table cell: a bool as yes or no, 1000 as 1,000, and None or "" as "-".

    Text with an unprintable character is quoted and escaped.
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value in (None, "") else str(value)
    return text if text.isprintable() else ascii(text)


def print_registry_entry(name: str, traits: str, function: Callable[..., object]) -> None:
    """Print an attack or a defense: the first line of its docstring, its `traits` and its settings."""
    print(f"{name}: {(function.__doc__ or '').strip().partition('\n')[0]}\n  {traits}")
    for setting in get_declared_settings(function).values():
        print(f"  {setting.name}={format_setting_value(setting.default)}  ({setting.allowed_values})")
    print()
