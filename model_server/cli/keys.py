"""`model-server keys`."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from model_server.cli.options import HomeOption, LedgerOption, open_existing_ledger
from model_server.cli.tables import print_rows
from model_server.data_directory import DataDirectory
from model_server.timestamps import format_timestamp, parse_timestamp
from zoogate.access import Access
from zoogate.cli import create_app, print_stderr, print_table
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.formatting import format_count
from zoogate.output_policy import DECIMALS_HELP, TOP_K_HELP, OutputPolicy
from zoogate.settings import Between, Setting

if TYPE_CHECKING:
    from model_server.ledger.store import Key
    from zoogate.challenge import ChallengeRules

app = create_app("Create, list, top up and revoke API keys.")

_RATE_SETTING = Setting("--rate", 0.0, float, Between(1e-6, 1e9))
_KEY_COLUMNS = ("key", "access", "models", "budget", "spent", "left", "state", "rate", "expires", "policy", "challenge")
_MAX_KEYS_PER_COMMAND = 10_000  # Their transaction blocks the charges of a SQLite ledger.


@app.command("create")
def create_key(
    names: Annotated[list[str], Argument(metavar="NAME...")],
    budget: Annotated[
        int | None,
        Option(
            help="The query budget. One query is one image through a model. "
            "With --challenge, the default is the sum over its images."
        ),
    ] = None,
    access: Annotated[Access, Option(case_sensitive=False, help="The key's highest access level.")] = Access.LABEL,
    models: Annotated[str, Option(metavar="GLOB", help="The models that it may query, separated by commas.")] = "*",
    expires: Annotated[
        str | None, Option(metavar="WHEN", help="The expiry time, such as 7d, or 2030-01-31T18:00 in UTC.")
    ] = None,
    rate: Annotated[
        str | None, Option(metavar="N", help="The rate limit in queries per second, such as 500 or 1000/60.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help=TOP_K_HELP)] = None,
    decimals: Annotated[int | None, Option(metavar="D", help=DECIMALS_HELP)] = None,
    challenge: Annotated[
        str | None, Option(metavar="NAME", help="Limit the key to this challenge's model, and its budget per image.")
    ] = None,
    count: Annotated[int | None, Option(metavar="N", min=1, help="Create the keys NAME-1 to NAME-N.")] = None,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Create a key, and print its token, which is printed only once and is the only output on stdout.

    With several names or --count, print CSV with the columns key and token. All the keys are created, or none.
    """
    from model_server.ledger import keys
    from model_server.ledger.store import Ledger

    expires_at = None if expires is None else parse_timestamp(expires, "--expires", in_future=True)
    rate_limit = 0 if rate is None else _RATE_SETTING.parse_value(rate.removesuffix("/s"), "keys create")
    policy = OutputPolicy.from_options(top_k, decimals)
    access = policy.limit_access(access)
    directory = DataDirectory.from_options(home, ledger_url)
    key_names = _expand_names(names, count)
    rules = None if challenge is None else _read_challenge_rules(directory, challenge, models)
    if budget is None:
        if rules is None:
            raise InvalidInput(
                "--budget is required, except with --challenge.",
                code="budget_required",
                parameter="--budget",
                hint="Pass the number of queries that the key may make.",
            )
        budget = rules.sample_count * rules.queries_per_sample
    patterns = rules.model if rules else models
    tokens = keys.create_keys(
        Ledger(directory), key_names, budget, access, patterns, expires_at, rate_limit, policy, rules
    )
    limits = [format_count(budget, "query", "queries"), f"{access} access"]
    if rules:
        limits.append(f"{rules.queries_per_sample:,} for each image of the challenge {rules.name!r}")
    if not policy.is_default:
        limits.append(str(policy))
    if rate_limit:
        limits.append(f"{rate_limit:g} per second")
    if expires_at:
        limits.append(f"until {format_timestamp(expires_at)}")
    if count is None and len(names) == 1:
        print(tokens[names[0]])
        print_stderr(f"Created the key {names[0]!r}: {', '.join(limits)}. Its token is not shown again.")
    else:
        print_rows(("key", "token"), [{"key": name, "token": token} for name, token in tokens.items()], as_csv=True)
        summary = f"{format_count(len(tokens), 'key')}, each with {', '.join(limits)}"
        print_stderr(f"Created {summary}. The tokens are not shown again.")
    if models != "*":
        _report_unmatched_patterns(keys.parse_model_patterns(models), directory)


@app.command("list")
def list_keys(home: HomeOption = None, ledger_url: LedgerOption = None) -> None:
    """List the keys, with their budgets."""
    directory = DataDirectory.from_options(home, ledger_url)
    directory.check_ledger_location()
    has_ledger = directory.ledger_url or directory.ledger_file.exists()
    keys = open_existing_ledger(home, ledger_url).list_keys() if has_ledger else []
    print_table(_KEY_COLUMNS, map(_build_key_row, keys))


@app.command("top-up")
def add_key_budget(
    name: str,
    query_count: Annotated[int, Argument(metavar="N")],
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Add N queries to a key's budget."""
    from model_server.ledger import keys

    state = keys.add_key_budget(open_existing_ledger(home, ledger_url), name, query_count)
    print(f"The key {name!r} has {state.remaining:,} of {format_count(state.budget, 'query', 'queries')} left.")


@app.command("revoke")
def revoke_key(name: str, home: HomeOption = None, ledger_url: LedgerOption = None) -> None:
    """Revoke a key, with immediate effect in running servers. Its entries stay in the ledger."""
    from model_server.ledger import keys

    keys.revoke_key(open_existing_ledger(home, ledger_url), name)
    print(f"Revoked the key {name!r}.")


def _expand_names(names: list[str], count: int | None) -> list[str]:
    """Return `names` or, with `count`, NAME-1 to NAME-`count` for each, zero-padded: "a-01" to "a-10" for 10.

    Raise InvalidInput for more than _MAX_KEYS_PER_COMMAND names.
    """
    key_count = len(names) * (count or 1)
    if key_count > _MAX_KEYS_PER_COMMAND:
        raise InvalidInput(
            f"one command can create at most {_MAX_KEYS_PER_COMMAND:,} keys; got {key_count:,}.",
            code="too_many_keys",
            parameter="--count",
            value=key_count,
            hint="Run it several times, with different names.",
        )
    if count is None:
        return names
    return [f"{name}-{number:0{len(str(count))}}" for name in names for number in range(1, count + 1)]


def _read_challenge_rules(directory: DataDirectory, name: str, models: str) -> ChallengeRules:
    """Return the rules of the challenge `name`. Raise InvalidInput unless `models` is "*" or its model's name."""
    from model_server.challenges.store import ChallengeStore

    rules = ChallengeStore(directory).read_rules(name)
    if models not in ("*", rules.model):
        raise InvalidInput(
            f"a key of the challenge {name!r} can query only {rules.model!r}; got --models {models!r}.",
            code="conflicting_options",
            parameter="--models",
            value=models,
            hint="Omit --models, and create a separate key for other models.",
        )
    return rules


def _report_unmatched_patterns(patterns: list[str], directory: DataDirectory) -> None:
    """Print a note for each pattern that matches no model. It is not an error: the model can be added later."""
    from model_server.zoo.store import Zoo

    model_names = Zoo(directory).list_names()
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in model_names):
            print_stderr(f"note: --models {pattern!r} matches no model yet. {suggest_choices(pattern, model_names)}")


def _build_key_row(key: Key) -> list[object]:
    """Return the cells of `key` for `keys list`, in the order of `_KEY_COLUMNS`."""
    if key.is_revoked:
        status = "revoked"
    elif key.is_expired:
        status = "expired"
    else:
        status = "active"
    rate_limit = f"{key.rate_limit:g}/s" if key.rate_limit else ""
    expiry = format_timestamp(key.expires_at) if key.expires_at else ""
    query_counts = key.state.budget, key.state.spent, key.state.remaining
    limits = rate_limit, expiry, str(key.output_policy), key.challenge and key.challenge.name
    return [key.name, key.access, key.model_patterns, *query_counts, status, *limits]
