"""A zoo entry and its JSON form.

Each stored key is spelled out here, so renaming a field changes neither the files nor the fingerprints.
"""

from dataclasses import dataclass
from typing import Any

from model_server.defenses import DefenseSpec
from model_server.detection.mode import DetectorMode
from model_server.runtime.pipeline import Graph, Pipeline
from model_server.runtime.precision import Precision
from zoogate.access import Access
from zoogate.model_card import Framing, ModelCard
from zoogate.output_policy import NO_POLICY, OutputPolicy

FORMAT_VERSION = 1

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """The stored description of one served model. Its weights are in the graph files that `pipeline` refers to."""

    name: str
    source: str
    max_access: Access  # The highest access level that any key gets.
    card: ModelCard
    pipeline: Pipeline  # Refers to graphs and never to other entries, so a base model can be removed.
    parameter_count: int
    training: str  # The recipe and its settings, for a model from `model-train`.
    detector_mode: DetectorMode = DetectorMode.OFF
    precision: Precision = Precision.FLOAT32
    output_policy: OutputPolicy = NO_POLICY


def encode_entry(entry: Entry) -> JsonObject:
    """Return the content of the entry's file. The file's name stores `entry.name`."""
    encoded = {
        "format": FORMAT_VERSION,
        "source": entry.source,
        "expose": entry.max_access,
        "card": _encode_card(entry.card),
        "pipeline": encode_pipeline(entry.pipeline),
        "parameters": entry.parameter_count,
        "training": entry.training,
        "watch": entry.detector_mode,
    }
    if entry.precision != Precision.FLOAT32:
        encoded["precision"] = entry.precision
    return encoded | entry.output_policy.to_fields()


def decode_entry(name: str, encoded: JsonObject) -> Entry:
    """Return the entry `name` from the JSON object that `encode_entry` returned."""
    return Entry(
        name=name,
        source=encoded["source"],
        max_access=Access(encoded["expose"]),
        card=_decode_card(encoded["card"]),
        pipeline=_decode_pipeline(encoded["pipeline"]),
        parameter_count=encoded["parameters"],
        training=encoded["training"],
        detector_mode=DetectorMode(encoded["watch"]),
        precision=Precision(encoded.get("precision", Precision.FLOAT32)),
        output_policy=OutputPolicy.from_options(encoded.get("top_k"), encoded.get("decimals")),
    )


def encode_pipeline(pipeline: Pipeline) -> JsonObject:
    """Return the stored form of `pipeline`. Fingerprints hash it, so a new key must be omitted at its default."""
    return {
        "defenses": [{"name": spec.name, "settings": spec.settings} for spec in pipeline.defenses],
        "members": [_encode_member(member) for member in pipeline.members],
    }


def _encode_member(member: Pipeline | Graph) -> JsonObject:
    """Return the stored form of a member of a pipeline: a graph's digest, or a nested pipeline."""
    if isinstance(member, Graph):
        return {"digest": member.digest, "batchable": member.batchable}
    return encode_pipeline(member)


def _decode_pipeline(encoded: JsonObject) -> Pipeline:
    """Return the pipeline whose stored form, from `encode_pipeline`, is `encoded`."""
    defenses = tuple(DefenseSpec(spec["name"], spec["settings"]) for spec in encoded["defenses"])
    return Pipeline(defenses, tuple(_decode_member(member) for member in encoded["members"]))


def _decode_member(encoded: JsonObject) -> Pipeline | Graph:
    """Return the graph or the nested pipeline whose stored form, from `_encode_member`, is `encoded`."""
    if "digest" in encoded:
        return Graph(encoded["digest"], encoded["batchable"])
    return _decode_pipeline(encoded)


def _encode_card(card: ModelCard) -> JsonObject:
    """Return the form in which an entry's file stores `card`."""
    framing = card.framing
    encoded_framing: JsonObject = {
        "crop_fraction": framing.crop_fraction,
        "interpolation": framing.interpolation,
        "squash": framing.squash,
    }
    # Earlier releases reject keys that they do not know, so these are stored only when set.
    optional_values = {
        "floor_crop": framing.floor_crop,
        "border_color": framing.border_color,
        "torch_resampling": framing.torch_resampling,
    }
    encoded_framing |= {key: value for key, value in optional_values.items() if value}
    return {"shape": card.shape, "classes": card.classes, "class_names": card.class_names, "framing": encoded_framing}


def _decode_card(encoded: JsonObject) -> ModelCard:
    """Return the card whose stored form, from `_encode_card`, is `encoded`."""
    channels, height, width = encoded["shape"]
    encoded_framing = encoded["framing"]
    framing = Framing(
        crop_fraction=encoded_framing["crop_fraction"],
        interpolation=encoded_framing["interpolation"],
        squash=encoded_framing["squash"],
        floor_crop=encoded_framing.get("floor_crop", False),
        border_color=tuple(encoded_framing.get("border_color", ())),
        torch_resampling=encoded_framing.get("torch_resampling", False),
    )
    return ModelCard((channels, height, width), encoded["classes"], tuple(encoded["class_names"]), framing)
