"""The models of one attack. Points have the victim's size, and are converted to what each model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from attack_client.engine.config import AttackConfig
from attack_client.engine.quantization import to_uint8
from attack_client.engine.resizing import resize_backward, resize_images
from attack_client.remote.arrays import AnyArray
from attack_client.remote.backends.protocol import NO_INPUTS, ModelBackend, QuerySpec, RowInputs
from attack_client.remote.backends.score_conversion import PolicyEncodingBackend
from attack_client.remote.query import Query
from attack_client.remote.query_executor import QueryExecutor
from zoogate.access import Access
from zoogate.arrays import get_array_namespace
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss


class Endpoint:
    """One model of an attack, with the precision, draws and image size that its queries use."""

    def __init__(self, backend: ModelBackend, config: AttackConfig) -> None:
        """Derive from `config` how `backend` is queried: its pixel type, draws, image size and gradient precision."""
        if backend.metadata.has_score_floor and config.attack.supports_output_policy:
            backend = PolicyEncodingBackend(backend)
        self.backend, self.metadata = backend, backend.metadata
        self._is_uint8, self._draws = config.threat.is_uint8, config.get_draw_count(self.metadata)
        self._mask = config.threat.mask
        self._size, self._victim_size = self.metadata.card.shape[1:], config.model.card.shape[1:]
        # A search for the smallest distance ends on the boundary, where reduced precision misplaces its candidates.
        is_fast_by_default = self.metadata.gradient_device == "cuda" and config.threat.eps is not None
        self._fast = is_fast_by_default if config.fast is None else config.fast

    def get_gradient_spec(
        self,
        loss: Loss | None = None,
        targeted: bool = False,
        gradient_count: int = 1,
        mode: GradientMode = GradientMode.DEFAULT,
    ) -> QuerySpec:
        """Return the spec of `gradient_count` gradients for each image: of `loss`, or without it of cotangents.

        Cotangents are weights of the logits, which the query's inputs supply.
        """
        return QuerySpec(Access.GRADIENT, loss, targeted, gradient_count, self._draws, self._fast, mode)

    def create_query(
        self,
        spec: QuerySpec,
        points: AnyArray,
        sample_indices: list[int],
        inputs: RowInputs = NO_INPUTS,
        divisible: bool = True,
    ) -> Query:
        """Return an unsubmitted query of `points`, resized for this model, and as uint8 in an 8-bit threat model.

        `sample_indices` has each point's dataset index. Only a `divisible` query may be split across requests.
        """
        if self._size != self._victim_size:
            points = resize_images(points, *self._size).clip(0, 1)
        return Query(
            self.backend, spec, to_uint8(points) if self._is_uint8 else points, sample_indices, inputs, divisible
        )

    def convert_gradients(self, gradients: AnyArray) -> AnyArray:
        """Return the model's `gradients`, which are overwritten, as finite values at the victim's size.

        They are zero outside the mask.
        """
        xp = get_array_namespace(gradients)
        in_place = {"out": gradients} if xp.__name__ == "torch" else {"copy": False}
        resized = resize_backward(xp.nan_to_num(gradients, nan=0, posinf=0, neginf=0, **in_place), *self._victim_size)
        return resized * xp.asarray(self._mask.pixels, device=resized.device) if self._mask else resized


@dataclass(frozen=True)
class Endpoints:
    executor: QueryExecutor
    victim: Endpoint
    surrogates: Sequence[Endpoint]


def create_endpoints(
    config: AttackConfig, backends: Sequence[ModelBackend], batch_size: int | None = None
) -> Endpoints:
    """Return the models of an attack, with the executor that they share.

    `backends` are the victim's, then the surrogates'. Without `batch_size`, each model's own applies.
    """
    victim, *surrogates = (Endpoint(backend, config) for backend in backends)
    max_in_flight = max(backend.metadata.batching.concurrent_requests for backend in backends)
    # A black-box attack waits for each result, so larger requests would only need more samples in flight.
    executor = QueryExecutor(max_in_flight, bulk=config.attack.access == Access.GRADIENT, batch_size=batch_size)
    return Endpoints(executor, victim, surrogates)
