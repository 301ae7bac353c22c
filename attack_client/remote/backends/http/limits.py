"""The limits that the client keeps to on an HTTP endpoint. They do not enter a model's fingerprint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from attack_client.remote.backends.external import MAX_CONCURRENCY, UNLIMITED_BUDGET
from attack_client.remote.backends.external_config import ExternalModelConfig
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.settings import Between, get_declared_settings, resolve_settings

MAX_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class HttpLimits:
    """The client's limits on an endpoint's concurrency, rate, queries and waits. docs/endpoints.md explains them."""

    concurrency: Annotated[int, Between(1, MAX_CONCURRENCY)] = 4
    rate: Annotated[float, Between(0.0001)] = float("inf")
    max_queries: Annotated[int, Between(0)] = UNLIMITED_BUDGET
    timeout: Annotated[float, Between(0.01, MAX_SECONDS)] = 60.0
    retry_timeout: Annotated[float, Between(0, MAX_SECONDS)] = 60.0
    max_wait: Annotated[float, Between(0, MAX_SECONDS)] = 900.0


def parse_http_settings(*sources: Mapping[str, Any]) -> tuple[ExternalModelConfig, HttpLimits]:
    """Split the settings of an HTTP endpoint into those of the model and the limits. Later `sources` override."""
    values = {name.lower().replace("-", "_"): value for source in sources for name, value in source.items()}
    limit_names = get_declared_settings(HttpLimits).keys()
    valid_names = limit_names | get_declared_settings(ExternalModelConfig).keys()
    for name in values.keys() - valid_names:
        raise InvalidInput(
            f"the HTTP endpoint has no setting {name!r:.30}.",
            code="unknown_setting",
            parameter=name[:30],
            hint=suggest_choices(name, valid_names),
        )
    limit_values = {name: values.pop(name) for name in limit_names & values.keys()}
    limits = HttpLimits(**resolve_settings(HttpLimits, limit_values, "the HTTP endpoint"))
    return ExternalModelConfig.parse_options(values), limits
