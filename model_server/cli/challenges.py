"""`model-server challenge`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from model_server.cli.options import HomeOption, LedgerOption, open_existing_ledger
from model_server.cli.tables import CsvOption, JsonOption, check_output_options, print_rows
from model_server.data_directory import DataDirectory, validate_name
from zoogate.cli import create_app, print_stderr, print_table
from zoogate.formatting import format_count
from zoogate.settings import parse_eps

app = create_app("Run challenges: sets of images, each with a query budget that the server enforces.")

_MAX_COUNT_PER_SAMPLE = 10**9  # Times the most images, it is within the largest budget of a key.
_COLUMNS = ("challenge", "model", "norm", "eps", "images", "scored", "queries", "submissions")


class ChallengeNorm(StrEnum):
    LINF = "linf"
    L2 = "l2"
    L1 = "l1"


@app.command("create")
def create_challenge(
    name: str,
    model: Annotated[str, Option(metavar="NAME", help="The model to attack.")],
    data: Annotated[Path, Option(help="The images, in any format that `attack-client` reads.")],
    norm: Annotated[ChallengeNorm, Option(case_sensitive=False, help="The norm of an example's distance.")],
    queries_per_sample: Annotated[
        int, Option(metavar="N", min=0, max=_MAX_COUNT_PER_SAMPLE, help="Each key's query budget for each image.")
    ],
    eps: Annotated[
        str | None, Option("--eps", metavar="EPS", help="The largest distance, such as 8/255. Default: any.")
    ] = None,
    submissions_per_sample: Annotated[
        int, Option(metavar="N", min=1, max=_MAX_COUNT_PER_SAMPLE, help="The examples that a key may submit per image.")
    ] = 3,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Use N images, as the client's --limit does.")] = None,
    home: HomeOption = None,
) -> None:
    """Create a challenge, which never changes. `keys create --challenge` adds participants."""
    from model_server.challenges import creation
    from model_server.challenges.store import ChallengeStore
    from model_server.zoo.store import Zoo

    radius = None if eps is None else parse_eps(eps, norm)
    options = creation.ChallengeOptions(model, norm.value, radius, queries_per_sample, submissions_per_sample)
    directory = DataDirectory.from_options(home)
    store = ChallengeStore(directory)
    store.require_unused_name(validate_name(name, "challenge"))
    samples, notes = creation.read_samples(data, Zoo(directory).get_entry(model).card, limit)
    for note in notes:
        print_stderr(f"note: {note}")
    rules = creation.create_challenge(directory, name, options, samples)
    print(
        f"Created the challenge {name!r}: {format_count(rules.sample_count, 'image')}, with "
        f"{format_count(queries_per_sample, 'query', 'queries')} for each. "
        f"The model classifies {rules.scored_count:,} correctly, and those are scored."
    )
    print(f"Participants need --data, or a copy of {store.get_images_path(name)}")


@app.command("list")
def list_challenges(home: HomeOption = None) -> None:
    """List the challenges, with their limits for each image."""
    from model_server.challenges.store import ChallengeStore

    store = ChallengeStore(DataDirectory.from_options(home))
    rows = []
    for rules in map(store.read_rules, store.list_names()):
        counts = rules.sample_count, rules.scored_count, rules.queries_per_sample, rules.submissions_per_sample
        rows.append((rules.name, rules.model, rules.norm, rules.eps and f"{rules.eps:.4g}", *counts))
    print_table(_COLUMNS, rows)


@app.command("leaderboard")
def show_leaderboard(
    name: str,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page.")] = None,
    export_paths: Annotated[
        list[Path] | None,
        Option("--export", metavar="PATH", help="Verify and rank exports, instead of reading the ledger. Repeatable."),
    ] = None,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Rank the challenge's keys by successes, then by median distance, then by queries."""
    from model_server.challenges import leaderboard
    from model_server.challenges.store import ChallengeStore

    check_output_options(as_json, as_csv, html)
    if export_paths:
        result = leaderboard.verify_leaderboard(name, export_paths)
        key_count = format_count(len(result.rows), "key")
        print_stderr(f"Verified the chains and the budgets of {key_count}, signed by {result.public_key}.")
    else:
        rules = ChallengeStore(DataDirectory.from_options(home)).read_rules(name)
        result = leaderboard.read_leaderboard(open_existing_ledger(home, ledger_url), rules)
    if as_json or as_csv:
        print_rows(leaderboard.COLUMNS, result.rows, as_json, as_csv)
    else:
        print_table(leaderboard.COLUMNS, map(leaderboard.format_row, result.rows))
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        leaderboard.write_leaderboard_page(result, html)
        print_stderr(f"Wrote {html}.")


@app.command("export")
def export_challenge(
    name: str,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory.")],
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Write the challenge's images and the chain of each key, from which `leaderboard --export` ranks them."""
    from model_server.challenges import leaderboard
    from model_server.challenges.store import ChallengeStore

    store = ChallengeStore(DataDirectory.from_options(home))
    rules = store.read_rules(name)
    ledger = open_existing_ledger(home, ledger_url)
    key_count = leaderboard.export_challenge(ledger, rules, store.get_images_path(name), out)
    print(f"Wrote the images and the chains of {format_count(key_count, 'key')} to {out}.")
