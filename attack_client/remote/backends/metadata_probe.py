"""Infers an external model's metadata from a few queries: its access level, its classes, and whether it is random."""

import logging
from dataclasses import replace

import numpy as np
from blake3 import blake3

from attack_client.remote.backends.external_config import BackgroundClassMode, ExternalModelConfig, Predictor
from attack_client.remote.backends.external_output import RawOutput, parse_outputs
from attack_client.remote.backends.probabilities import infer_probability_format
from attack_client.remote.backends.score_conversion import ScoreConverter, infer_output_policy
from attack_client.remote.model_metadata import DEFAULT_BATCHING, ModelMetadata
from zoogate.access import Access
from zoogate.arrays import Floats, Pixels, to_unit_range
from zoogate.conventions import has_background_class
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_card import ModelCard
from zoogate.receipts import encode_canonical_json

log = logging.getLogger(__name__)

_PROBE_COUNT, _BISECTION_STEPS, _REPEAT_COUNT = 16, 10, 16
_TOLERANCE = 2e-3  # Relative to the scores' range. Kernels that sum in a different order differ by less.
_MIN_SORTED_WIDTH = 5  # Fewer class scores may be in descending order by chance.


class ProbedModel:
    """A predictor whose outputs are converted to labels or logits, by the conventions that the probes showed."""

    def __init__(self, name: str, predictor: Predictor, config: ExternalModelConfig) -> None:
        """Query `predictor` with probe images to infer `metadata`. They are counted in `query_count`."""
        self._name, self._predictor, self._config = name, predictor, config
        self._normalize = config.create_normalizer(predictor.shape[0])
        self._has_background = False
        self._converter = ScoreConverter()
        self.query_count = 0
        self.metadata = self._probe_metadata()

    def predict(self, images: Pixels) -> Pixels:
        """Query the model on N×C×H×W `images` in [0,1] or uint8.

        Return N×classes logits, or N labels if it has no scores.
        """
        output = self._predict_raw(to_unit_range(images))
        if self._has_background:
            output = output.drop_background()
        return output.values if output.values.ndim == 1 else self._converter.convert_scores(output)

    def _probe_metadata(self) -> ModelMetadata:
        """Send the probe images, set up the conversion that `predict` applies, and return the inferred metadata.

        Raise InvalidInput if the model returns only labels, and the configuration has no valid class count.
        """
        config, predictor = self._config, self._predictor
        images = _create_probe_images(predictor.shape)
        raw_output = self._predict_raw(images)
        if np.isnan(raw_output.values).any() and not predictor.is_uint8:  # The model may accept only 8-bit images.
            images = np.rint(images * 255) / np.float32(255)
            raw_output = self._predict_raw(images)
        output = raw_output.resolve_ties()
        has_scores = output.ndim == 2
        if not has_scores and config.classes <= max(output.max(), 1):
            raise InvalidInput(
                f"{self._name!r} returns only labels, so its number of classes is unknown.",
                code="class_count_required",
                parameter="classes",
                value=config.classes,
                hint="Pass it with ?classes=N.",
            )
        width = output.shape[1] if has_scores else config.classes
        conventions = [*predictor.conventions, *self._infer_output_conventions(raw_output.values, width)]
        self._log_conventions(conventions)
        is_stochastic = self._has_varying_output(images, output) or self._has_varying_boundary(images, output)
        signature = is_stochastic or _compute_signature(output)
        identity = [self._name, config.to_fingerprint_fields(), signature, *conventions, *predictor.class_names]
        class_names, policy = predictor.class_names[self._has_background :], self._converter.policy
        return ModelMetadata(
            name=self._name,
            fingerprint=blake3(encode_canonical_json(identity)).hexdigest(16),
            access=Access.SCORES if has_scores else Access.LABEL,
            card=ModelCard(predictor.shape, width - self._has_background, class_names, config.framing),
            random=is_stochastic,
            resolves_ties=not has_scores,
            batching=replace(
                DEFAULT_BATCHING,
                batch_size=max(predictor.batch_size, config.batch),
                concurrent_requests=predictor.concurrent_requests,
            ),
            top_k=policy.top_k,
            decimals=policy.decimals,
            has_score_floor=self._converter.has_finite_scores and not policy.is_default,
            is_uint8=predictor.is_uint8,
        )

    def _infer_output_conventions(self, output: Pixels, width: int) -> list[str]:
        """Set whether `predict` drops class 0 and how it converts scores, from the probes' `output` of `width` classes.

        Return a phrase for each unusual finding, such as a top-k; they enter the fingerprint. Raise InvalidInput if a
        background class would leave one class, or the scores look like a top-k without indices.
        """
        background, conventions = self._config.background, []
        requested = None if background == BackgroundClassMode.AUTO else background == BackgroundClassMode.TRUE
        self._has_background = has_background_class(width, requested)
        if self._has_background:
            if width < 3:
                raise InvalidInput(
                    "background=true would leave fewer than two classes.",
                    code="too_few_classes",
                    parameter="background",
                    value=True,
                    hint="Remove it.",
                )
            conventions.append(f"class 0 of {width:,} is a background class, and is dropped")
        scores = output[np.isfinite(output.max(axis=1))] if output.ndim == 2 else output[:0]
        if not len(scores):
            return conventions
        if np.isneginf(scores).any():
            conventions.append(f"its output lists the top {np.isfinite(scores).sum(axis=1).max()} classes")
        elif width >= _MIN_SORTED_WIDTH and width != self._config.classes and _is_descending(scores):
            raise InvalidInput(
                f"the {width} scores of {self._name!r} are in descending order for every image, like a top-k, and no "
                "output has their class indices.",
                code="top_k_without_indices",
                parameter="classes",
                value=self._config.classes,
                hint=f"Return the indices too or, if these are the scores of all classes, pass ?classes={width}.",
            )
        self._converter = self._create_converter(scores)
        probability_format = self._converter.probability_format
        if probability_format and probability_format.scale != 1:
            conventions.append(f"its scores are probabilities multiplied by {probability_format.scale}")
        if probability_format and not probability_format.is_complete:
            conventions.append("its scores are partial or rounded probabilities, and their logarithm is taken")
        return conventions

    def _create_converter(self, scores: Floats) -> ScoreConverter:
        """Return the converter for the probes' `scores`. A declared `top_k` or `decimals` replaces the inferred one.

        Raise InvalidInput if `decimals` is declared for scores that are not probabilities.
        """
        declared_policy, probability_format = self._config.declared_policy, infer_probability_format(scores)
        if declared_policy.decimals is not None and not probability_format:
            raise InvalidInput(
                f"decimals applies to probabilities, and the scores of {self._name!r} are not probabilities.",
                code="decimals_require_probabilities",
                parameter="decimals",
                value=declared_policy.decimals,
                hint="Remove it.",
            )
        is_enforced = self._predictor.enforces_policy or not declared_policy.is_default
        if not (is_enforced or probability_format):
            return ScoreConverter()
        policy = replace(infer_output_policy(scores, probability_format), **declared_policy.to_fields())
        return ScoreConverter(probability_format, policy, has_finite_scores=policy.is_default or not is_enforced)

    def _log_conventions(self, conventions: list[str]) -> None:
        """Log one note with `conventions` and any rounding of the probabilities, unless there is nothing to report."""
        probability_format = self._converter.probability_format
        if probability_format and probability_format.decimals is not None:
            decimals = format_count(probability_format.decimals, "decimal")
            conventions = [*conventions, f"its probabilities are rounded to {decimals}"]
        if conventions:
            log.warning("note: %r is read with these conventions: %s.", self._name, "; ".join(conventions))

    def _has_varying_output(self, images: Floats, output: Pixels) -> bool:
        """Query `images` again, and return whether a label differs from `output`, or a score by over `_TOLERANCE`."""
        repeated_output = self._predict_raw(images).resolve_ties()
        if output.ndim == 1:
            return bool((output != repeated_output).any())
        tolerance = _TOLERANCE * np.ptp(np.nan_to_num(output, posinf=0, neginf=0))
        return not np.allclose(output, repeated_output, rtol=0, atol=tolerance, equal_nan=True)

    def _has_varying_boundary(self, images: Floats, output: Pixels) -> bool:
        """Bisect between two `images` whose labels in `output` differ, and return whether the label there is random.

        This detects even weak noise, with up to 26 queries. If all the labels are equal, it returns False without a
        query.
        """
        labels = _get_labels(output)
        other_indices = np.flatnonzero(labels != labels[0])
        if not other_indices.size:
            return False
        endpoints = images[[0, int(other_indices[0])]]
        for _ in range(_BISECTION_STEPS):
            midpoint = endpoints.mean(axis=0, keepdims=True)
            has_crossed = _get_labels(self._predict_raw(midpoint).resolve_ties())[0] != labels[0]
            endpoints[int(has_crossed)] = midpoint[0]
        repeated_labels = _get_labels(self._predict_raw(endpoints[[0] * _REPEAT_COUNT]).resolve_ties())
        return len(np.unique(repeated_labels)) > 1

    def _predict_raw(self, images: Floats) -> RawOutput:
        """Query the predictor in batches, and return its labels or scores, before the conventions are applied.

        The images are added to `query_count`.
        """
        normalized, batch_size = self._normalize(images), self._predictor.batch_size
        self.query_count += len(images)
        batches = (normalized[start : start + batch_size] for start in range(0, len(images), batch_size))
        outputs = [parse_outputs(self._predictor.predict(batch), len(batch), self._config) for batch in batches]
        return RawOutput._make(map(np.concatenate, zip(*outputs, strict=True)))


def _create_probe_images(shape: tuple[int, int, int]) -> Floats:
    """Return fixed images that range from solid colours to uniform noise."""
    rng = np.random.default_rng(0)
    colors = rng.random((_PROBE_COUNT, shape[0], 1, 1))
    noise = rng.random((_PROBE_COUNT, *shape))
    noise_fraction = np.linspace(0, 1, _PROBE_COUNT)[:, None, None, None]
    return ((1 - noise_fraction) * colors + noise_fraction * noise).astype(np.float32)


def _compute_signature(output: Pixels) -> list[object]:
    """Return what identifies a deterministic model: the probes' labels and, with scores, their mean range."""
    if output.ndim == 1:
        return [output.tolist()]
    scores = np.nan_to_num(output, posinf=0, neginf=0)
    return [scores.argmax(axis=1).tolist(), f"{np.ptp(scores, axis=1).mean():.2g}"]


def _is_descending(scores: Floats) -> bool:
    """Return whether every row of `scores` is in descending order, and not all rows are constant."""
    differences = np.diff(scores)
    return bool((differences <= 0).all() and differences.any())


def _get_labels(output: Pixels) -> Pixels:
    """Return the labels in `output`, which is N labels or N×classes scores."""
    return output if output.ndim == 1 else output.argmax(axis=1)
