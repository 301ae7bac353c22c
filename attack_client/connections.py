"""The public ways to open a `Gateway`. Their imports are deferred, so that `import attack_client` stays fast."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attack_client.remote.gateway import Gateway


def connect(
    endpoint: str | None = None,
    key: str | None = None,
    *,
    patience: float = 60,
    tls_ca: str | Path | None = None,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
) -> Gateway:
    """Connect to a gateway. Omitted arguments come from ZOOGATE_ENDPOINT, ZOOGATE_KEY, ZOOGATE_TLS_CA and so on.

    `patience` is the retry timeout in seconds. While the server is unavailable, a request is retried for that long.
    Retries are idempotent, so they cost no extra queries.
    """
    from attack_client.remote.backends.gateway.tls import TlsConfig
    from attack_client.remote.gateway import open_gateway

    return open_gateway(endpoint, key, patience, TlsConfig.from_arguments(ca=tls_ca, cert=tls_cert, key=tls_key))


def wrap(function: Callable[..., Any], **options: Any) -> Gateway:
    """Return a gateway without a ledger, which serves `function` under any model name.

    `function` maps a NumPy batch to scores or labels. Of the `options`, which docs/endpoints.md lists, `size` is
    required.
    """
    from attack_client.remote.backends.external import connect_to_predictors
    from attack_client.remote.backends.external_config import ExternalModelConfig
    from attack_client.remote.backends.python_function import create_function_predictor
    from attack_client.remote.gateway import Gateway

    config = ExternalModelConfig.parse_options(options)
    return Gateway(
        connect_to_predictors("python:function", config, lambda *_: create_function_predictor(function, config))
    )
