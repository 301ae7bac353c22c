"""The models of a running server. A change to the zoo takes effect at the next request."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from model_server.data_directory import NAME_PATTERN
from model_server.detection.mode import DetectorMode
from model_server.ledger.store import Key
from model_server.runtime.batching_config import BatchingOverrides
from model_server.runtime.model_cache import MemoryLimitError
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.model_runner import ModelRunner
from model_server.runtime.worker_pool import WorkerPool
from model_server.zoo.store import Entry, Zoo
from zoogate.access import Access
from zoogate.errors import InvalidInput, NotFound, ZoogateError, suggest_choices
from zoogate.output_policy import OutputPolicy
from zoogate.receipts import encode_canonical_json
from zoogate.v1 import gateway_pb2 as pb

log = logging.getLogger(__name__)

_MAX_ECHOED_NAME_LENGTH = 80
_HUB_ID_PATTERN = re.compile(r"\w[^/]*(/[^/]+)?")  # NAME or OWNER/NAME.


@dataclass(frozen=True)
class ServedModel:
    """A zoo entry with the runner that evaluates it. All keys share it, so its methods take the key."""

    entry: Entry
    fingerprint: str  # Under the model's own output policy.
    runner: ModelRunner

    def get_access(self, key: Key) -> Access:
        """Return the lower of the key's access level and the model's; at most SCORES if either has an output policy."""
        return self.get_output_policy(key).limit_access(key.access.limit_to(self.entry.max_access))

    def get_output_policy(self, key: Key) -> OutputPolicy:
        """Return the limits on scores (--top-k, --decimals): for each, the stricter of the key's and the model's."""
        return self.entry.output_policy.combine_with(key.output_policy)

    def get_fingerprint(self, key: Key) -> str:
        """Return the hash that identifies the outputs that `key` gets, so that no run mixes two output policies.

        It is `self.fingerprint`, unless the key's output policy restricts the model's further.
        """
        policy = self.get_output_policy(key)
        if policy == self.entry.output_policy:
            return self.fingerprint
        return blake3(encode_canonical_json([self.fingerprint, policy.to_fields()])).hexdigest(16)

    def has_accessible_base(self, key: Key, models: Iterable[ServedModel]) -> bool:
        """Return whether this model is defended, and `key` has gradient access to its undefended base in `models`."""
        pipelines = (model.entry.pipeline for model in models if model.get_access(key) == Access.GRADIENT)
        return self.entry.pipeline.has_undefended_base(pipelines)


class _CacheEntry(NamedTuple):
    path: Path
    file_version: tuple[int, int, int]  # The inode, modification time and size of `path`.
    model: ServedModel


class ModelCatalog:
    def __init__(self, zoo: Zoo, pool: WorkerPool, overrides: BatchingOverrides) -> None:
        """Serve the models of `zoo` on `pool`, each created on first use. `overrides` are the --batching settings."""
        self._zoo = zoo
        self._pool = pool
        self._overrides = overrides
        self._cache: dict[str, _CacheEntry] = {}

    def get_model(self, name: str, key: Key) -> ServedModel:
        """Return the model, or raise NotFound. The error is the same for a forbidden model as for a missing one."""
        model = self._load_model(name) if _is_allowed_name(name, key) else None
        if model is None:
            name = name[:_MAX_ECHOED_NAME_LENGTH]
            raise NotFound(
                f"this key has no model {name!r}.",
                code="model_not_found",
                parameter="model",
                value=name,
                hint=suggest_choices(name, self._list_allowed_names(key)),
            )
        return model

    def has_model(self, name: str, key: Key) -> bool:
        """Return whether the zoo has the model `name`, and `key` may use it. Nothing is loaded."""
        return _is_allowed_name(name, key) and self._zoo.get_entry_path(name).exists()

    def list_models(self, key: Key) -> Iterator[ServedModel]:
        """Yield each model that `key` may use. One whose zoo entry is corrupt is skipped."""
        for name in self._list_allowed_names(key):
            with suppress(ZoogateError):  # One corrupt entry must not hide the others.
                yield self.get_model(name, key)

    def describe_models(self, key: Key) -> Iterator[pb.Model]:
        """Yield the metadata of each model that `key` may use, without class names. No model is loaded."""
        models = list(self.list_models(key))
        for model in models:
            metadata = self.build_black_box_metadata(model, key)
            if model.get_access(key) == Access.GRADIENT:
                self._add_white_box_metadata(metadata, model, key, models)
            yield metadata

    def describe_model(self, name: str, key: Key) -> pb.Model:
        """Return the metadata that `key` may see of the model `name`, with its class names, or raise NotFound.

        It can load the model, to measure its batch sizes and, with gradient access, to find its masking operators.
        """
        model = self.get_model(name, key)
        model.runner.measure_batching()
        metadata = self.build_black_box_metadata(model, key)
        metadata.class_names.extend(model.entry.card.class_names)
        if model.get_access(key) == Access.GRADIENT:
            with suppress(MemoryLimitError):  # Labels and scores can still fit; a gradient request reports the error.
                model.runner.find_masking_operators()
            self._add_white_box_metadata(metadata, model, key, self.list_models(key))
        return metadata

    def build_black_box_metadata(self, model: ServedModel, key: Key) -> pb.Model:
        """Return the fields that every access level may see, except the class names.

        They include the input shape, the class count, the fingerprint, and the key's access level and output policy.
        """
        card = model.entry.card
        access = model.get_access(key)
        policy = model.get_output_policy(key)
        batching = model.runner.batching
        channels, height, width = card.shape
        return pb.Model(
            name=model.entry.name,
            fingerprint=model.get_fingerprint(key),
            access=pb.Access.ValueType(access.rank),
            channels=channels,
            height=height,
            width=width,
            classes=card.classes,
            framing=pb.Framing(
                crop_fraction=card.framing.crop_fraction,
                interpolation=card.framing.interpolation,
                squash=card.framing.squash,
                floor_crop=card.framing.floor_crop,
                border_color=card.framing.border_color,
                torch_resampling=card.framing.torch_resampling,
            ),
            random=model.runner.model.is_stochastic,
            device=self._pool.device.scores_type,
            batching=pb.BatchingConfig(
                batch_size=batching.logits.request_rows, concurrent_requests=batching.concurrent_requests
            ),
            precision=model.entry.precision.value,
            top_k=policy.top_k,
            decimals=policy.decimals,
            challenge=key.challenge.name if key.challenge else "",
        )

    def _add_white_box_metadata(
        self, metadata: pb.Model, model: ServedModel, key: Key, models: Iterable[ServedModel]
    ) -> None:
        """Add to `metadata` the fields that need gradient access, such as the defenses, source and gradient modes.

        The caller checks that access. `models` are all those that `key` may use.
        """
        entry = model.entry
        defenses = entry.pipeline.all_defenses
        metadata.defenses.extend(map(str, defenses))
        if entry.detector_mode == DetectorMode.REFUSE:
            metadata.defenses.append("refuse-lookalikes")
        metadata.stand_ins.extend(f"{defense.name}: {defense.stand_in}" for defense in defenses if defense.stand_in)
        metadata.outermost = str(entry.pipeline.outermost_defense or "")
        metadata.parameters = entry.parameter_count
        metadata.training = entry.training
        metadata.source = _describe_source(entry.source, key)
        metadata.batching.gradient_batch_size = model.runner.batching.gradients.request_rows
        metadata.gradient_device = self._pool.device.gradient_type
        metadata.masking_operators.extend(model.runner.masking_operators)
        if metadata.masking_operators:
            metadata.gradient_modes.append(pb.GRADIENT_MODE_SMOOTHED)
        if model.has_accessible_base(key, models):
            metadata.gradient_modes.append(pb.GRADIENT_MODE_UNDEFENDED)

    def _list_allowed_names(self, key: Key) -> list[str]:
        """Return the names of the zoo's models that match the globs of `key`."""
        return [name for name in self._zoo.list_names() if key.can_access_model(name)]

    def _load_model(self, name: str) -> ServedModel | None:
        """Return the model, from the cache unless its zoo entry has changed, or None if there is no entry.

        Raise ZoogateError, and log the cause, if the entry is invalid.
        """
        cached = self._cache.get(name)
        path = cached.path if cached else self._zoo.get_entry_path(name)
        try:
            file_status = path.stat()
            file_version = (file_status.st_ino, file_status.st_mtime_ns, file_status.st_size)
            if cached is None or cached.file_version != file_version:
                cached = _CacheEntry(path, file_version, self._create_served_model(self._zoo.get_entry(name)))
                self._cache[name] = cached
            return cached.model
        except FileNotFoundError, NotFound:
            self._cache.pop(name, None)
            return None
        except InvalidInput as error:  # Its message can name paths and defenses, which only the operator may see.
            log.error("%s", error)
            raise ZoogateError(
                f"the server cannot load the model {name!r}; its log has the cause.", code="model_load_failed"
            ) from None

    def _create_served_model(self, entry: Entry) -> ServedModel:
        """Return `entry` with its fingerprint and a new runner. Its weights are loaded at the first query."""
        config = ModelConfig(entry.pipeline, entry.card, entry.precision)
        runner = ModelRunner(config, self._pool, self._overrides.get_settings(entry.name))
        return ServedModel(entry, self._zoo.compute_fingerprint(entry), runner)


def _describe_source(source: str, key: Key) -> str:
    """Return a model's import `source` for a client: a path is reduced to its last component, and a hub id is kept.

    Return "" if it names a base model in the zoo that `key` may not use.
    """
    scheme, _, location = source.partition(":")
    if scheme == "zoo":
        return source if all(key.can_access_model(name.strip()) for name in location.split(",")) else ""
    if scheme == "robustbench":  # Its location is a name in RobustBench's registry, never a path.
        return source
    if scheme not in ("timm", "torchvision", "hf", "python"):
        return Path(source).name
    is_hub_id = scheme != "python" and _HUB_ID_PATTERN.fullmatch(location)
    return source if is_hub_id else f"{scheme}:{Path(location).name}"


def _is_allowed_name(name: str, key: Key) -> bool:
    """Return whether `name` is a valid model name that matches the patterns of `key`."""
    return bool(NAME_PATTERN.fullmatch(name)) and key.can_access_model(name)
