"""Converts an external model's scores to logits, and infers the output policy that limits them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from attack_client.remote.backends.external_output import RawOutput
from attack_client.remote.backends.probabilities import ProbabilityFormat
from attack_client.remote.backends.protocol import Batch, ModelBackend, ModelOutput
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.arrays import Floats
from zoogate.output_policy import NO_POLICY, OutputPolicy

_MIN_PROBABILITY = 1e-38
_MAX_FLOOR_SCORE = np.log(2 * _MIN_PROBABILITY)


@dataclass(frozen=True)
class ScoreConverter:
    """Converts an external model's raw scores, which may be probabilities or a top-k, to the client's logits."""

    probability_format: ProbabilityFormat | None = None  # None for logits.
    policy: OutputPolicy = NO_POLICY
    has_finite_scores: bool = True  # Otherwise, scores have the encoding of zoogate/output_policy.py.

    def convert_scores(self, output: RawOutput) -> Floats:
        """Return N×classes logits, whose strict maximum is the model's own label where it reports one.

        Probabilities become their logarithms. An omitted class gets a low finite score or, without `has_finite_scores`,
        -inf.
        """
        if not self.has_finite_scores:
            return self._encode_policy_scores(output)
        scores = output.resolve_ties()
        if self.probability_format:
            logits: Floats = np.log((scores / self.probability_format.scale).clip(min=_MIN_PROBABILITY))
            return logits
        return _fill_omitted_logits(scores)

    def _encode_policy_scores(self, output: RawOutput) -> Floats:
        """Return log-probabilities with -inf for missing classes. A tie stays in a row that has no label."""
        if self.probability_format:
            probabilities = output.values.clip(min=0).astype(np.float64) / self.probability_format.scale
        else:  # An omitted logit is at most the last listed one, so this softmax keeps the policy's bounds valid.
            weights = np.exp(output.values.astype(np.float64) - output.values.max(axis=1, keepdims=True))
            is_omitted = np.isneginf(output.values)
            min_weights = np.where(is_omitted, 1, weights).min(axis=1, keepdims=True)
            probabilities = weights / np.where(is_omitted, min_weights, weights).sum(axis=1, keepdims=True)
        with np.errstate(divide="ignore"):
            scores: Floats = np.log(probabilities.astype(np.float32), dtype=np.float64).astype(np.float32)
        has_label = output.labels >= 0
        if has_label.any():
            scores[has_label] = self.policy.encode_probabilities(probabilities[has_label], output.labels[has_label])
        return scores


def infer_output_policy(scores: Floats, probability_format: ProbabilityFormat | None) -> OutputPolicy:
    """Return the `top_k` and `decimals` that a model appears to apply, from its N×classes `scores` on the probes.

    A class outside a top-k has the score -inf or, among probabilities that sum to too little, 0.
    """
    decimals = probability_format.probability_decimals if probability_format else None
    if np.isneginf(scores).any():
        return OutputPolicy(int(np.isfinite(scores).sum(axis=1).max()), decimals)
    if probability_format and not probability_format.is_complete and (scores == 0).any(axis=1).all():
        max_rounding_loss = 0 if decimals is None else scores.shape[1] * 10.0**-decimals / 2
        if (scores.sum(axis=1) / probability_format.scale).min() < 1 - max_rounding_loss:
            return OutputPolicy(int(np.count_nonzero(scores, axis=1).max()), decimals)
    return OutputPolicy(None, decimals)


def _fill_omitted_logits(logits: Floats) -> Floats:
    """Return `logits` with each -inf replaced by its row's smallest finite value, less 1."""
    is_omitted = np.isneginf(logits)
    if not is_omitted.any():
        return logits
    min_logits = np.where(is_omitted, np.inf, logits).min(axis=1, keepdims=True)
    return np.where(is_omitted, min_logits - 1, logits)


@dataclass(frozen=True)
class PolicyEncodingBackend:
    """Wraps a `backend` with `has_score_floor`, and returns -inf for a missing class, as an output policy does.

    The score floor is log(1e-38), which `ScoreConverter` gives to a class that is omitted or has a probability of 0.
    """

    backend: ModelBackend

    @property
    def metadata(self) -> ModelMetadata:
        """The metadata of `backend` with `has_score_floor` cleared, since missing classes are -inf here."""
        return replace(self.backend.metadata, has_score_floor=False)

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Start `batch` on the wrapped backend, and return a function that waits for its output.

        Scores at the floor become -inf, except a row's top score.
        """
        receive = self.backend.start_batch(batch, blocking)

        def receive_encoded() -> ModelOutput:
            """Wait for the output, and return it with each score at the floor replaced by -inf."""
            predictions = receive().predictions
            if predictions.ndim == 2:
                is_below_top = predictions < predictions.max(axis=1, keepdims=True)
                predictions[is_below_top & (predictions < _MAX_FLOOR_SCORE)] = -np.inf
            return ModelOutput(predictions)

        return receive_encoded
