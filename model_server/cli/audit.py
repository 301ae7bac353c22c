"""`model-server audit`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from model_server.cli.options import HomeOption, LedgerOption, open_existing_ledger
from model_server.cli.tables import CsvOption, JsonOption, Row, check_output_options, print_rows, watch_rows
from model_server.cli.verification_summary import report_verification
from model_server.timestamps import parse_timestamp
from zoogate.cli import create_app, print_stderr
from zoogate.errors import CheckFailed, InvalidInput
from zoogate.settings import Between, Setting

if TYPE_CHECKING:
    from model_server.ledger.usage import TimeRange
    from zoogate.receipts import Receipt

app = create_app("Query and verify the ledger.")

_INTERVAL_SETTING = Setting("--interval", 2.0, float, Between(0.05, 86_400))

SinceOption = Annotated[
    str | None, Option(metavar="WHEN", help="The start time, such as 2030-01-31, 2030-01-31T18:00 in UTC, or 7d.")
]
UntilOption = Annotated[str | None, Option(metavar="WHEN", help="The end time, which is exclusive.")]


@app.command("usage")
def show_usage(
    by: Annotated[
        str, Option(help="Group by any of key, model, access, run, sample, day and hour, separated by commas.")
    ] = "key,model",
    since: SinceOption = None,
    until: UntilOption = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page that charts usage over time.")] = None,
    watch: Annotated[bool, Option("--watch", help="Print the rows again whenever they change, until Ctrl-C.")] = False,
    interval: Annotated[float, Option(metavar="SECONDS", help="The time between two reads of --watch.")] = 2,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Count the queries that were charged or replayed, and the requests that were rejected."""
    from model_server.ledger.usage import USAGE_COLUMNS, aggregate_usage

    check_output_options(as_json, as_csv, html)
    dimensions = list(dict.fromkeys(name.strip().lower() for name in by.split(",") if name.strip()))
    header = [*dimensions, *USAGE_COLUMNS]

    def read_usage() -> list[Row]:
        """Return the current rows, and write any page. A relative --since is counted from this call."""
        time_range = _parse_time_range(since, until)
        ledger = open_existing_ledger(home, ledger_url)
        with closing(ledger.database):
            rows = aggregate_usage(ledger, dimensions, time_range)
            if html:
                from model_server.usage_page import write_usage_page

                html.parent.mkdir(parents=True, exist_ok=True)
                write_usage_page(ledger, time_range, header, rows, html)
        return rows

    if watch:
        watch_rows(header, read_usage, _INTERVAL_SETTING.parse_value(interval, "audit usage"), as_json, as_csv)
        return
    print_rows(header, read_usage(), as_json, as_csv)
    if html:
        print_stderr(f"Wrote {html}.")


@app.command("suspects")
def show_flagged_keys(
    since: SinceOption = None,
    until: UntilOption = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """List the keys that sent near-duplicate images, as black-box attacks do."""
    from model_server.ledger.usage import DETECTION_COLUMNS, summarize_detections

    check_output_options(as_json, as_csv)
    rows = summarize_detections(open_existing_ledger(home, ledger_url), _parse_time_range(since, until))
    print_rows(DETECTION_COLUMNS, rows, as_json, as_csv)
    if not rows:
        print_stderr("note: the detector inspected no query. Enable it with `model-server watch NAME flag`.")


@app.command("verify")
def verify_ledger(
    run_directories: Annotated[
        list[Path] | None,
        Option("--receipts", metavar="RUN_DIR", help="Also check the ledger against this run's receipts. Repeatable."),
    ] = None,
    export_path: Annotated[
        Path | None,
        Option("--export", metavar="FILE", help="Verify this output of `audit export` instead of the ledger."),
    ] = None,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Verify every hash chain and signature. The exit status is 0 only if the ledger is intact."""
    from model_server.ledger import verification
    from zoogate.exports import LedgerExport

    if export_path:
        export = LedgerExport.from_file(export_path)
        public_key = export.public_key
        receipts = _load_run_receipts(run_directories or [], public_key, export.head.key)
        export.verify_chain(receipts)
        result = verification.VerificationResult([export.head], problems=[])
    else:
        ledger = open_existing_ledger(home, ledger_url)
        public_key = ledger.public_key
        receipts = _load_run_receipts(run_directories or [], public_key)
        result = verification.verify_ledger(ledger, receipts)
    report_verification(result, len(receipts))
    print(f"It is signed by {public_key}.")


@app.command("export")
def export_chain(key: str, home: HomeOption = None, ledger_url: LedgerOption = None) -> None:
    """Print the public key, the signed head and the entries of a key's chain, as JSON lines."""
    from model_server.ledger import verification

    for line in verification.export_chain(open_existing_ledger(home, ledger_url), key):
        print(line)


def _load_run_receipts(run_directories: list[Path], public_key: str, key_name: str | None = None) -> list[Receipt]:
    """Return the runs' receipts that are signed by `public_key`, and are for `key_name` if that is given.

    Raise CheckFailed if a run has none.
    """
    from zoogate.receipts import load_receipts

    receipts = []
    for directory in run_directories:
        gateway_receipts = load_receipts(directory).get(public_key, [])
        run_receipts = [receipt for receipt in gateway_receipts if key_name in (None, receipt.key)]
        if not run_receipts:
            raise CheckFailed(
                f"the receipts in {directory} come from another gateway or key, or this gateway's secret was replaced.",
                code="no_matching_receipts",
                parameter="--receipts",
                value=directory,
                hint=f"Pass that gateway's --home. For a --local run, it is {directory / 'gateway'}.",
            )
        receipts += run_receipts
    return receipts


def _parse_time_range(since: str | None, until: str | None) -> TimeRange:
    """Return the range of --since and --until; an omitted end is open. Raise InvalidInput if it is empty."""
    from model_server.ledger.usage import TimeRange

    time_range = TimeRange()
    if since:
        time_range = time_range._replace(since=parse_timestamp(since, "--since", in_future=False))
    if until:
        time_range = time_range._replace(until=parse_timestamp(until, "--until", in_future=False))
    if time_range.since >= time_range.until:
        raise InvalidInput(
            f"--until must be later than --since; got --since {since} and --until {until}.",
            code="empty_time_range",
            parameter="--until",
            value=until,
            hint="--until is exclusive: to select one day, pass the next day.",
        )
    return time_range
