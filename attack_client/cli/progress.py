"""Shows a job's progress on stderr, and handles interrupts."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Event, Thread

from attack_client.jobs.progress import Progress
from attack_client.storage.directories import OutputDirectory
from zoogate.cli import print_stderr
from zoogate.errors import ZoogateError
from zoogate.formatting import format_count

_BAR_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 10
_UNLIMITED_BUDGET = 10**11  # Local servers and external models have more than this.


@contextmanager
def handle_interrupts(directory: OutputDirectory) -> Iterator[None]:
    """Return a context that converts SIGINT and SIGTERM into a ZoogateError with the code "interrupted".

    The error says how to resume in `directory`. The signal handlers stay installed after the context ends.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # A script's background job starts with SIGINT ignored.
        signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        hint = f"Finished images are saved in {directory.path}. The same command resumes."
        raise ZoogateError("interrupted.", code="interrupted", hint=hint) from None


@contextmanager
def show_progress(progress: Progress, title: str = "") -> Iterator[None]:
    """Show a progress bar on a terminal, and otherwise print a line periodically and at the end.

    The display lasts as long as the context, and a background thread refreshes it.
    """
    title = title if title.isprintable() else ascii(title)
    is_terminal = sys.stderr.isatty()
    interval = _BAR_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS
    stop_event = Event()

    def print_line() -> None:
        print_stderr(title + format_progress(progress))

    with _open_progress_bar(progress, title) if is_terminal else nullcontext(print_line) as refresh:

        def refresh_until_stopped() -> None:
            """Call `refresh` every `interval` seconds until `stop_event` is set."""
            while not stop_event.wait(interval):
                refresh()

        thread = Thread(target=refresh_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            refresh()


@contextmanager
def _open_progress_bar(progress: Progress, title: str) -> Iterator[Callable[[], None]]:
    """Show a progress bar on stderr while the context lasts, and yield a function that redraws it from `progress`."""
    from rich import progress as rich_progress
    from rich.console import Console

    columns = (
        rich_progress.BarColumn(bar_width=None),
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.TimeElapsedColumn(),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task(title, total=None)

        def redraw_bar() -> None:
            """Show the current counts of `progress` in the bar."""
            description = title + format_progress(progress)
            bar.update(task, description=description, total=progress.image_count, completed=progress.finished_count)
            bar.refresh()

        yield redraw_bar


def format_progress(progress: Progress) -> str:
    """Return the progress line: the finished images, the count of each status, the queries and the budget left.

    It has no success rate: broken images finish first, so a rate would be biased until the end.
    """
    parts = [f"{progress.finished_count:,}/{format_count(progress.image_count, 'image')}"]
    counts = {
        "broken": progress.broken_count,
        "survived": progress.survived_count,
        "inconclusive": progress.inconclusive_count,
    }
    parts += [f"{count:,} {status}" for status, count in counts.items() if count]
    parts.append(format_count(progress.query_count, "query", "queries"))
    if progress.remaining_budget < _UNLIMITED_BUDGET:
        parts.append(f"budget left {progress.remaining_budget:,}")
    return ", ".join(parts)
