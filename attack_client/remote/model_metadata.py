"""The metadata of a served model, at one key's access level."""

from dataclasses import dataclass

from zoogate.access import Access
from zoogate.gradient_modes import GradientMode
from zoogate.model_card import Framing, ModelCard
from zoogate.output_policy import OutputPolicy
from zoogate.v1 import gateway_pb2 as pb


@dataclass(frozen=True)
class BatchingConfig:
    """`BatchingConfig` in gateway.proto explains the fields."""

    batch_size: int
    gradient_batch_size: int
    concurrent_requests: int
    # False if the model computes on the client's own cores, where smaller, overlapping requests gain nothing.
    overlaps_client: bool = True


# For a model that publishes none.
DEFAULT_BATCHING = BatchingConfig(batch_size=32, gradient_batch_size=32, concurrent_requests=3)


@dataclass(frozen=True)
class ModelMetadata:
    """`Model` in gateway.proto explains the fields."""

    name: str
    fingerprint: str
    access: Access
    card: ModelCard
    random: bool = False
    defenses: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()
    device: str = "cpu"
    gradient_device: str = ""
    outermost: str = ""
    parameters: int = 0
    training: str = ""
    batching: BatchingConfig = DEFAULT_BATCHING
    precision: str = "float32"
    gradient_modes: tuple[GradientMode, ...] = ()
    masking_operators: tuple[str, ...] = ()
    resolves_ties: bool = True  # False for an external model with scores, where the client takes the argmax.
    top_k: int | None = None
    decimals: int | None = None
    source: str = ""
    challenge: str = ""
    # The output policy was inferred, and a missing class has a finite score instead of -inf, so every attack may run.
    has_score_floor: bool = False
    is_uint8: bool = False  # Images are rounded to 8 bits on their way to the model, so attacks use --pixels uint8.

    @property
    def output_policy(self) -> OutputPolicy:
        """The limits on the scores. zoogate/output_policy.py specifies how such scores are encoded."""
        return OutputPolicy(self.top_k, self.decimals)


def parse_metadata(model: pb.Model) -> ModelMetadata:
    """Convert a gateway's `Model` message, with defaults for the fields that an older server omits."""
    framing = Framing(
        model.framing.crop_fraction,
        model.framing.interpolation,
        model.framing.squash,
        model.framing.floor_crop,
        tuple(model.framing.border_color),
        model.framing.torch_resampling,
    )
    batching = BatchingConfig(
        model.batching.batch_size or DEFAULT_BATCHING.batch_size,
        model.batching.gradient_batch_size or DEFAULT_BATCHING.gradient_batch_size,
        model.batching.concurrent_requests or DEFAULT_BATCHING.concurrent_requests,
    )
    return ModelMetadata(
        name=model.name,
        fingerprint=model.fingerprint,
        access=Access.from_rank(model.access),
        card=ModelCard((model.channels, model.height, model.width), model.classes, tuple(model.class_names), framing),
        random=model.random,
        defenses=tuple(model.defenses),
        stand_ins=tuple(model.stand_ins),
        device=model.device,
        gradient_device=model.gradient_device,
        outermost=model.outermost,
        parameters=model.parameters,
        training=model.training,
        source=model.source,
        batching=batching,
        precision=model.precision or "float32",
        gradient_modes=tuple(mode for mode in GradientMode if mode in list(map(int, model.gradient_modes))),
        masking_operators=tuple(model.masking_operators),
        top_k=model.top_k if model.HasField("top_k") else None,
        decimals=model.decimals if model.HasField("decimals") else None,
        challenge=model.challenge,
    )
