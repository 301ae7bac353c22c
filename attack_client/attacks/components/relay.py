"""Runs one black-box search inside another, which observes its queries."""

from collections.abc import Callable

from attack_client.engine.contract import Fallback, Search, Step, SurrogateGradientRequest
from attack_client.engine.threat_model import QueryResult
from zoogate.arrays import Floats


def relay_queries[Outcome](
    search: Search,
    find_outcome: Callable[[Floats, QueryResult], Outcome | None],
    convert_result: Callable[[QueryResult], QueryResult] | None = None,
) -> Step[Outcome | str | Fallback | None]:
    """Relay the queries of `search`. Return its own outcome, or the first that `find_outcome` gives for a query.

    `search` receives each result through `convert_result`. Neither function sees the gradients of surrogates. The
    result is None if `search` ends without an outcome.
    """
    result = None
    while True:
        try:
            points = next(search) if result is None else search.send(result)
        except StopIteration as end:
            own_outcome: str | Fallback | None = end.value
            return own_outcome
        result = yield points
        if isinstance(points, SurrogateGradientRequest):
            continue
        outcome = find_outcome(points, result)
        if outcome is not None:
            return outcome
        if convert_result:
            result = convert_result(result)
