"""A challenge's leaderboard, from the ledger or from the exports of its keys."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from model_server.challenges.store import IMAGES_FILE
from model_server.ledger.sample_budgets import fetch_sample_usage
from model_server.ledger.store import SELECT_ALL_KEYS, Key, Ledger
from model_server.ledger.verification import export_chain
from zoogate.challenge import ChainUsage, ChallengeRules
from zoogate.cli import format_cell
from zoogate.errors import CheckFailed, InvalidInput
from zoogate.exports import LedgerExport
from zoogate.files import write_atomically
from zoogate.formatting import format_count
from zoogate.receipts import Receipt

COLUMNS = ("rank", "key", "successes", "median_distance", "queries", "submissions", "access", "policy", "revoked")

type Row = dict[str, Any]  # By column name.


@dataclass(frozen=True)
class Leaderboard:
    """The ranking of a challenge's keys, as rows of COLUMNS. "successes" counts the images with an accepted example."""

    rules: ChallengeRules
    rows: list[Row]  # The best first.
    public_key: str


def read_leaderboard(ledger: Ledger, rules: ChallengeRules) -> Leaderboard:
    """Return the current leaderboard. It reads the tables that `audit verify` checks, and no entries."""
    usage_by_head = {}
    with ledger.database.begin_snapshot() as connection:
        for key in map(Key.from_row, connection.fetch_all(SELECT_ALL_KEYS)):
            if key.challenge == rules:
                samples = fetch_sample_usage(connection, key.name)
                usage_by_head[key.state] = ChainUsage(
                    key.access.value, key.output_policy, rules, key.is_revoked, samples
                )
    return Leaderboard(rules, _rank_keys(usage_by_head), ledger.public_key)


def verify_leaderboard(name: str, paths: Iterable[Path]) -> Leaderboard:
    """Verify the exported chains in `paths`, files or directories, and return their leaderboard.

    Raise CheckFailed if one is broken, repeated or not in the challenge `name`, or if their rules or signers differ.
    The caller must decide whether it trusts the result's `public_key`. Raise InvalidInput if there is no export.
    """
    files = [file for path in paths for file in (sorted(path.glob("*.jsonl")) if path.is_dir() else [path])]
    usage_by_head: dict[Receipt, ChainUsage] = {}
    key_names = set()
    leaderboard = None
    for export in map(LedgerExport.from_file, files):
        usage = export.verify_usage()
        if usage.rules is None or usage.rules.name != name:
            raise _create_export_error(export, f"is not in the challenge {name!r}")
        leaderboard = leaderboard or Leaderboard(usage.rules, [], export.public_key)
        if (usage.rules, export.public_key) != (leaderboard.rules, leaderboard.public_key):
            raise _create_export_error(export, f"has other rules or another signer than {files[0]}")
        if export.head.key in key_names:
            raise _create_export_error(export, "is exported twice")
        key_names.add(export.head.key)
        usage_by_head[export.head] = usage
    if leaderboard is None:
        raise InvalidInput(
            "--export has no .jsonl file.",
            code="no_exports",
            parameter="--export",
            hint="Pass the --out directory of `challenge export`, or the output of `audit export`.",
        )
    return Leaderboard(leaderboard.rules, _rank_keys(usage_by_head), leaderboard.public_key)


def export_challenge(ledger: Ledger, rules: ChallengeRules, images_path: Path, output_directory: Path) -> int:
    """Write the chain of each key, and the images, to the new `output_directory`.

    Return the number of keys. Raise InvalidInput if the directory exists.
    """
    if output_directory.exists():
        raise InvalidInput(
            f"{output_directory} already exists.",
            code="export_exists",
            parameter="--out",
            value=output_directory,
            hint="Choose a new directory; an export overwrites nothing.",
        )
    key_names = [key.name for key in ledger.list_keys() if key.challenge == rules]
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{output_directory.name}.", dir=output_directory.parent) as temporary_directory:
        staged_directory = Path(temporary_directory, "export")
        staged_directory.mkdir()
        shutil.copyfile(images_path, staged_directory / IMAGES_FILE)
        for key_name in key_names:
            with (staged_directory / f"{key_name}.jsonl").open("x") as file:
                file.writelines(f"{line}\n" for line in export_chain(ledger, key_name))
        staged_directory.rename(output_directory)
    return len(key_names)


def format_row(row: Row) -> list[object]:
    """Return the cells of `row` for display, with the distance at four significant digits."""
    distance = row["median_distance"]
    return list((row | {"median_distance": None if distance is None else f"{distance:.4g}"}).values())


def write_leaderboard_page(leaderboard: Leaderboard, path: Path) -> None:
    """Write `leaderboard` to `path` as a self-contained HTML page."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(cell=format_cell, format_count=format_count)
    rows = list(map(format_row, leaderboard.rows))
    page = environment.get_template("leaderboard.html").stream(leaderboard=leaderboard, columns=COLUMNS, rows=rows)
    with write_atomically(path) as temporary_path:
        page.dump(str(temporary_path), encoding="utf-8")


def _rank_keys(usage_by_head: Mapping[Receipt, ChainUsage]) -> list[Row]:
    """Return a row of COLUMNS for each key, sorted by `_get_sort_key`. Keys with equal sort keys share a rank."""
    rows = [_build_row(head, usage) for head, usage in usage_by_head.items()]
    rows.sort(key=lambda row: (_get_sort_key(row), row["key"]))
    ranks: dict[Sequence[float], int] = {}
    for rank, row in enumerate(rows, start=1):
        row["rank"] = ranks.setdefault(_get_sort_key(row), rank)
    return rows


def _build_row(head: Receipt, usage: ChainUsage) -> Row:
    """Return a key's leaderboard row, from its latest receipt and its usage. `rank` is 0 until `_rank_keys` sets it."""
    distances = [sample.distance for sample in usage.samples.values() if sample.distance is not None]
    return {
        "rank": 0,
        "key": head.key,
        "successes": len(distances),
        "median_distance": median(distances) if distances else None,
        "queries": head.spent,
        "submissions": sum(sample.submissions for sample in usage.samples.values()),
        "access": usage.access,
        "policy": str(usage.output_policy),
        "revoked": usage.is_revoked,
    }


def _get_sort_key(row: Row) -> tuple[float, float, float]:
    """Return a sort key: the most successes first, then the smallest median distance, then the fewest queries."""
    return -row["successes"], row["median_distance"] if row["successes"] else inf, row["queries"]


def _create_export_error(export: LedgerExport, problem: str) -> CheckFailed:
    """Return the error for an export that does not match the challenge. `problem` is the message's predicate."""
    message = f"the key {export.head.key!r} in {export.path} {problem}."
    return CheckFailed(message, code="export_mismatch", parameter="--export", value=export.path)
