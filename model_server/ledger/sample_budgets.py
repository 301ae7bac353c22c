"""The budgets of a challenge key for each image. They change only in the transaction that holds the key's lock."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, cycle

from sqlalchemy import bindparam, select
from sqlalchemy.sql import ClauseElement

from model_server.ledger.database import Connection, Database
from model_server.ledger.schema import sample_usage
from zoogate.challenge import NO_USAGE, SAMPLE_BUDGET_SPENT, SUBMISSION_LIMIT_REACHED, ChallengeRules, SampleUsage
from zoogate.errors import BudgetSpent
from zoogate.formatting import format_count

# A statement is compiled once, so its list of samples has a fixed length.
_SAMPLE_PARAMETERS = [f"sample_{index}" for index in range(32)]
_SELECT_KEY_USAGE = select(sample_usage).where(sample_usage.c.key == bindparam("key"))
_SELECT_LISTED_USAGE = _SELECT_KEY_USAGE.where(sample_usage.c.sample.in_(list(map(bindparam, _SAMPLE_PARAMETERS))))


def fetch_sample_usage(connection: Connection, key_name: str) -> dict[int, SampleUsage]:
    """Return the usage of every image that the key has used, by sample."""
    rows = connection.fetch_all(_SELECT_KEY_USAGE, key=key_name)
    return {sample: SampleUsage(*values) for _, sample, *values in rows}


def add_within_budgets(
    connection: Connection,
    key_name: str,
    rules: ChallengeRules,
    costs: Mapping[int, SampleUsage],
    copying_samples: Mapping[int, int],
) -> dict[int, SampleUsage]:
    """Return the stored usage plus `costs`, for each sample in `costs`. It writes nothing.

    Raise BudgetSpent if that exceeds an image's limit in `rules`. `copying_samples` is for that error: it has, for an
    image that the request has a near copy of, the sample that the copy names.
    """
    stored_usage = dict(_fetch_listed_usage(connection, key_name, costs))
    new_usage = {}
    for sample, cost in costs.items():
        usage = stored_usage.get(sample, NO_USAGE)
        new_usage[sample] = usage.add_cost(cost)
        if new_usage[sample].exceeds_limits(rules):
            raise _create_budget_error(rules, sample, copying_samples.get(sample, sample), usage, cost)
    return new_usage


def build_usage_upsert(database: Database) -> ClauseElement:
    """Return the statement that inserts or replaces a row of `build_usage_rows`."""
    insert = database.backend.build_insert(sample_usage)
    new_values = {name: insert.excluded[name] for name in SampleUsage._fields}
    upsert: ClauseElement = insert.on_conflict_do_update(index_elements=sample_usage.primary_key, set_=new_values)
    return upsert


def build_usage_rows(key_name: str, usage_by_sample: Mapping[int, SampleUsage]) -> list[dict[str, object]]:
    """Return the rows of the table `sample_usage` for the key's `usage_by_sample`."""
    return [{"key": key_name, "sample": sample, **usage._asdict()} for sample, usage in usage_by_sample.items()]


def _fetch_listed_usage(
    connection: Connection, key_name: str, samples: Iterable[int]
) -> Iterator[tuple[int, SampleUsage]]:
    """Yield the sample and the key's stored usage, for each of `samples` that the key has used."""
    for batch in batched(samples, len(_SAMPLE_PARAMETERS), strict=False):
        parameters = dict(zip(_SAMPLE_PARAMETERS, cycle(batch)))
        for _, sample, *values in connection.fetch_all(_SELECT_LISTED_USAGE, key=key_name, **parameters):
            yield sample, SampleUsage(*values)


def _create_budget_error(
    rules: ChallengeRules, sample: int, named_sample: int, usage: SampleUsage, cost: SampleUsage
) -> BudgetSpent:
    """Return the error for a `cost` that exceeds what image `sample` has left after `usage`.

    `named_sample` is the image that the request declared, which differs for a near copy.
    """
    if cost.queries:
        code, limit, used_count = SAMPLE_BUDGET_SPENT, rules.queries_per_sample, usage.queries
        amount = format_count(cost.queries, "query", "queries")
    else:
        code, limit, used_count = SUBMISSION_LIMIT_REACHED, rules.submissions_per_sample, usage.submissions
        amount = format_count(cost.submissions, "submission")
    message = f"the request costs image {sample} {amount}, and it has {limit - used_count:,} of its {limit:,} left."
    if named_sample != sample:
        message += f" An image that names sample {named_sample} is a near copy of it."
    hint = "Send the request without that image. A top-up does not raise an image's limit."
    return BudgetSpent(message, code=code, parameter="samples", value=named_sample, hint=hint)
