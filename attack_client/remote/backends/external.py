"""Models that no gateway serves. They have no ledger."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

from attack_client.remote.arrays import concatenate_on_host
from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.metadata_probe import ProbedModel
from attack_client.remote.backends.protocol import Batch, ModelBackend, ModelOutput
from attack_client.remote.backends.python_function import create_function_predictor, import_function
from attack_client.remote.backends.schemes import ExternalEndpoint
from attack_client.remote.gateway import Usage
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Pixels
from zoogate.errors import AccessDenied, BudgetSpent, InvalidInput
from zoogate.tensors import NO_LABEL, check_pixels, compute_labels

UNLIMITED_BUDGET = 10**15
MAX_CONCURRENCY = 64


class CountingBackend(ModelBackend, Protocol):
    @property
    def query_count(self) -> int:
        """The queries sent to the model so far, as the client counted them."""


class ExternalUsage(NamedTuple):
    """The queries as the client counted them."""

    spent: int
    budget: int = UNLIMITED_BUDGET

    @property
    def remaining(self) -> int:
        """`budget` minus `spent`. The default `budget` is so large that it limits no run."""
        return self.budget - self.spent


def create_cap_error(max_queries: int) -> BudgetSpent:
    """Return the error for an endpoint that has reached `max_queries`, the user's limit on its total queries."""
    return BudgetSpent(
        f"the endpoint's cap of {max_queries:,} queries is reached. Finished images are saved.",
        code="query_cap_reached",
        parameter="max_queries",
        value=max_queries,
        hint="Raise max_queries in the endpoint or its API file, and the same command resumes the run.",
    )


class ExternalConnection:
    """A connection to models without a gateway, which creates each model's backend on first use."""

    receipts = None

    def __init__(
        self,
        endpoint: str,
        create_backend: Callable[[str], CountingBackend],
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self.endpoint, self._create_backend, self._on_close = endpoint, create_backend, on_close
        self._backends: dict[str, CountingBackend] = {}

    def list_models(self) -> list[ModelMetadata]:
        """Raise InvalidInput, since only a gateway lists its models."""
        raise InvalidInput(
            f"{self.endpoint} is not a gateway, so it has no model list and no ledger.",
            code="no_model_list",
            parameter="--endpoint",
            value=self.endpoint,
            hint="Name the model with --model.",
        )

    def open_model(self, name: str) -> CountingBackend:
        """Return the backend of the model `name`, which is created once."""
        if name not in self._backends:
            self._backends[name] = self._create_backend(name)
        return self._backends[name]

    def fetch_usage(self) -> Usage:
        """Return the queries sent to all of this connection's models, as the client counted them."""
        return ExternalUsage(sum(backend.query_count for backend in self._backends.values()))

    def close(self) -> None:
        if self._on_close:
            self._on_close()


class ExternalBackend:
    """Labels and scores from a predictor: an inference server, a JSON API or a Python function."""

    def __init__(self, model: ProbedModel, threads: ThreadPoolExecutor) -> None:
        self.metadata, self._model, self._threads = model.metadata, model, threads

    @property
    def query_count(self) -> int:
        """The images sent to the model so far, including the probes that inferred its metadata."""
        return self._model.query_count

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Start classifying `batch`, and return a function that waits for its output.

        With `blocking`, that function does the work; otherwise a thread does. Seeds, or more access than the model
        offers, raise AccessDenied.
        """
        if batch.inputs.seeds is not None or not self.metadata.access.is_at_least(batch.spec.access):
            raise AccessDenied(
                f"the external model {self.metadata.name!r} offers only {self.metadata.access} access.",
                code="external_access_denied",
                parameter="--model",
                value=self.metadata.name,
                hint="For gradients or seeds, add it to a gateway, or run with --local.",
            )
        compute = partial(self._compute_output, concatenate_on_host(batch.image_parts), batch.spec.access)
        return compute if blocking else self._threads.submit(compute).result

    def _compute_output(self, images: Pixels, access: Access) -> ModelOutput:
        """Validate `images`, query the model, and return its labels or its logits, according to `access`."""
        check_pixels(images)
        output = self._model.predict(images)
        return ModelOutput(output if output.ndim == 1 else convert_logits(output, access))


def convert_logits(logits: Pixels, access: Access) -> Pixels:
    """Return the argmax of N×classes `logits` for label access, and otherwise `logits` itself, modified in place.

    A row whose maximum is not finite gives NO_LABEL, or is overwritten with NaN.
    """
    labels = compute_labels(logits).clip(min=NO_LABEL)
    if access == Access.LABEL:
        return labels
    logits[labels == NO_LABEL] = float("nan")
    return logits


def connect_to_predictors(
    endpoint: str,
    config: ExternalModelConfig,
    create_predictor: Callable[[str, ExternalModelConfig], Predictor],
    on_close: Callable[[], None] | None = None,
) -> ExternalConnection:
    """Return a connection that creates each model with `create_predictor`, from its name, and probes it with queries.

    It counts the queries, and runs batches in a thread pool. Closing it cancels the queued batches, and calls
    `on_close`.
    """
    threads = ThreadPoolExecutor(MAX_CONCURRENCY)

    def create_backend(name: str) -> ExternalBackend:
        """Create the predictor of the model `name`, and probe it for its metadata, which sends queries."""
        return ExternalBackend(ProbedModel(name, create_predictor(name, config), config), threads)

    def close() -> None:
        """Cancel the queued batches, and call `on_close`."""
        threads.shutdown(wait=False, cancel_futures=True)
        if on_close:
            on_close()

    return ExternalConnection(endpoint, create_backend, close)


def connect_to_python_module(endpoint: ExternalEndpoint) -> ExternalConnection:
    """Return the connection for python:MODULE, whose models are the module's functions."""

    def create_predictor(name: str, config: ExternalModelConfig) -> Predictor:
        """Import the module's function `name`, and return it as a predictor."""
        return create_function_predictor(import_function(endpoint.location, name), config)

    return connect_to_predictors(
        endpoint.address, ExternalModelConfig.parse_options(endpoint.settings), create_predictor
    )
