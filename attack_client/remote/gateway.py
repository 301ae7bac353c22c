"""An open connection: its models, and the key's usage and receipts."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Protocol, runtime_checkable

from attack_client.remote.backends.gateway.backend import GatewayConnection
from attack_client.remote.backends.gateway.channel import Channel
from attack_client.remote.backends.gateway.receipts import ReceiptTracker
from attack_client.remote.backends.gateway.tls import TlsConfig
from attack_client.remote.backends.protocol import ModelBackend
from attack_client.remote.backends.schemes import is_external_endpoint, open_external_connection
from attack_client.remote.model import RemoteModel
from attack_client.remote.model_metadata import ModelMetadata
from attack_client.remote.tokens import read_token_variable
from zoogate.chain import Entry
from zoogate.endpoints import DEFAULT_ENDPOINT, EXTERNAL_KEY_VARIABLE
from zoogate.errors import BadKey, InvalidInput
from zoogate.receipts import Receipt


class Usage(Protocol):
    """A query budget, with the queries that are spent and that remain."""

    @property
    def budget(self) -> int: ...

    @property
    def spent(self) -> int: ...

    @property
    def remaining(self) -> int: ...


class Connection(Protocol):
    """A connection to a gateway, or to external models."""

    @property
    def endpoint(self) -> str: ...

    @property
    def receipts(self) -> ReceiptTracker | None:
        """The tracker of the key's receipts, or None where there is no ledger."""

    def list_models(self) -> list[ModelMetadata]:
        """Return the metadata of each model that the connection offers."""

    def open_model(self, name: str) -> ModelBackend:
        """Return the backend that queries the model `name`."""

    def fetch_usage(self) -> Usage:
        """Return the queries spent so far, with the budget and what remains of it."""

    def close(self) -> None: ...


@runtime_checkable
class MeteredConnection(Protocol):
    """A connection whose client enforces the endpoint's `max_queries`, and so has to store its request counts."""

    def track_requests(self, directory: Path, is_study: bool) -> AbstractContextManager[None]:
        """Return a context in which the counts continue from, and are stored in, the run's or study's `directory`."""


class Gateway:
    """An open connection to a gateway or to external models: its models, and the key's usage and receipts."""

    def __init__(self, connection: Connection) -> None:
        """Wrap `connection`. `public_key` is empty if it has no ledger."""
        self.endpoint, self._connection = connection.endpoint, connection
        self.has_ledger = connection.receipts is not None
        self.public_key = connection.receipts.public_key if connection.receipts else ""

    def __enter__(self) -> Gateway:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def list_models(self) -> list[ModelMetadata]:
        """Return the metadata of the models that this key may use, without their class names.

        Raise InvalidInput for an external endpoint, which lists none.
        """
        return self._connection.list_models()

    def model(self, name: str) -> RemoteModel:
        """Return the model `name`.

        A gateway is asked for its metadata; an external model is probed with a few queries.
        """
        return RemoteModel(self._connection.open_model(name), self._connection.receipts, self)

    def usage(self) -> Usage:
        """Return the key's current `budget`, `spent` and `remaining`. A gateway's signature on them is checked."""
        return self._connection.fetch_usage()

    def track_requests(self, directory: Path, is_study: bool) -> AbstractContextManager[None]:
        """Return a context in which an HTTP endpoint's counts continue from, and are stored in, `directory`.

        A study has separate counts for each URL, which its workers share. Other connections store nothing.
        """
        if isinstance(self._connection, MeteredConnection):
            return self._connection.track_requests(directory, is_study)
        return nullcontext()

    @property
    def remaining_budget(self) -> int:
        """The remaining budget as of the latest response. Reading it makes no call."""
        return (self.receipt if self.has_ledger else self.usage()).remaining

    @property
    def receipts(self) -> ReceiptTracker:
        """The key's receipts. It raises InvalidInput for a connection without a ledger."""
        if self._connection.receipts is None:
            raise InvalidInput(
                f"{self.endpoint} is not a gateway, so it has no ledger.",
                code="no_ledger",
                parameter="--endpoint",
                value=self.endpoint,
            )
        return self._connection.receipts

    @property
    def receipt(self) -> Receipt:
        """The key's newest signed receipt, with its `spent` and `budget`, as of the responses so far.

        Reading it makes no call. It raises InvalidInput for a connection without a ledger.
        """
        return self.receipts.latest

    def iterate_entries(self, after: int = 0) -> Iterator[Entry]:
        """Yield the key's ledger entries that follow the sequence number `after`."""
        return self.receipts.iterate_entries(after)


def open_gateway(endpoint: str | None, key: str | None, retry_timeout: float, tls: TlsConfig) -> Gateway:
    """Connect to `endpoint`, whose scheme selects the backend, with the token `key`. `retry_timeout` is in seconds.

    `endpoint` defaults to ZOOGATE_ENDPOINT or 127.0.0.1:50051, and `key` to ZOOGATE_KEY or, for an external endpoint,
    ZOOGATE_KEY_OIP. Raise BadKey if a gateway has no token.
    """
    endpoint = endpoint or os.environ.get("ZOOGATE_ENDPOINT") or DEFAULT_ENDPOINT
    if is_external_endpoint(endpoint):
        token = read_token_variable(EXTERNAL_KEY_VARIABLE) if key is None else key
        return Gateway(open_external_connection(endpoint, token.strip(), retry_timeout, tls))
    token = (key or read_token_variable()).strip()
    if not token:
        raise BadKey(
            "no key was given.",
            code="key_missing",
            parameter="ZOOGATE_KEY",
            hint="Set ZOOGATE_KEY to the token that `model-server keys create` printed.",
        )
    return Gateway(GatewayConnection(Channel(endpoint, token, retry_timeout, tls)))
