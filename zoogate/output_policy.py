"""Output policies: scores that are cut to the top classes, or rounded, as a production API returns them.

Such scores are float32 log-probabilities of full width. A class that is unlisted, or rounded to zero, is -inf. The
model's label is always the strict maximum, so an argmax finds it even where the rounded probabilities are tied.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from zoogate.access import Access
from zoogate.errors import InvalidInput

if TYPE_CHECKING:
    from zoogate.arrays import Floats, Ints

MAX_TOP_K = 2**31 - 1
MAX_DECIMALS = 6  # A float32 log-probability cannot represent finer steps.
TOP_K_HELP = "Return only the K highest probabilities, and no gradients."
DECIMALS_HELP = "Round the probabilities to D decimals, and return no gradients."

_MAX_CHUNK_VALUES = 2**18  # Bounds the float64 temporaries, which take eight times the memory of the logits.
_MIN_TIE_BREAK = 1e-30  # The successor of 0 is subnormal, which some libraries flush to zero.


@dataclass(frozen=True, slots=True)
class OutputPolicy:
    """Limits the returned scores to the `top_k` classes, rounded to `decimals`.

    None means no limit. The default policy leaves logits unchanged.
    """

    top_k: int | None = None
    decimals: int | None = None

    @staticmethod
    def from_options(top_k: int | None, decimals: int | None) -> OutputPolicy:
        """Return the policy of `--top-k` and `--decimals`, or raise InvalidInput."""
        for flag, value, low, high in (("--top-k", top_k, 1, MAX_TOP_K), ("--decimals", decimals, 0, MAX_DECIMALS)):
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise InvalidInput(
                    f"{flag} must be an integer from {low} to {high:,}; got {value!r}.",
                    code="invalid_output_policy",
                    parameter=flag,
                    value=value,
                    hint="Omit it for no limit.",
                )
        return OutputPolicy(top_k, decimals)

    def __str__(self) -> str:
        """Return a text such as "top-5, 2 decimals", which is empty for the default policy."""
        parts = [] if self.top_k is None else [f"top-{self.top_k}"]
        if self.decimals is not None:
            parts.append("1 decimal" if self.decimals == 1 else f"{self.decimals} decimals")
        return ", ".join(parts)

    @property
    def is_default(self) -> bool:
        """Whether neither limit is set, so that callers receive the logits themselves."""
        return self.top_k is None and self.decimals is None

    def to_fields(self) -> dict[str, int]:
        """Return `top_k` and `decimals` by name, without those that are None. Ledgers and fingerprints store this."""
        fields = {"top_k": self.top_k, "decimals": self.decimals}
        return {name: value for name, value in fields.items() if value is not None}

    def combine_with(self, other: OutputPolicy) -> OutputPolicy:
        """Return the policy with the stricter value of each limit."""
        if other.is_default:
            return self
        return OutputPolicy(_get_min_limit(self.top_k, other.top_k), _get_min_limit(self.decimals, other.decimals))

    def limit_access(self, access: Access) -> Access:
        """Return `access`, lowered to at most `scores` if a limit is set, since gradients would reveal the logits."""
        return access if self.is_default else access.limit_to(Access.SCORES)

    def apply_to_logits(self, logits: Floats) -> Floats:
        """Return N×classes `logits` as the log-probabilities that the module describes; the default policy keeps them.

        Under a limit, the softmax is over all classes, and a row whose maximum is not finite becomes NaN. The result
        depends only on the label and the listed float32 probabilities.
        """
        if self.is_default:
            return logits
        import numpy as np

        scores = np.empty(logits.shape, np.float32)
        chunk_size = max(_MAX_CHUNK_VALUES // logits.shape[1], 1)
        for start in range(0, len(logits), chunk_size):
            scores[start : start + chunk_size] = self._compute_scores(logits[start : start + chunk_size])
        return scores

    def _compute_scores(self, logits: Floats) -> Floats:
        """Return the scores that the policy reveals of the N×K `logits`: softmax, top-k and rounding, then encoded.

        A row whose maximum is not finite becomes NaN.
        """
        import numpy as np

        labels = logits.argmax(axis=1)
        with np.errstate(invalid="ignore"):  # A row whose maximum is not finite becomes NaN.
            weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        is_invalid = np.isnan(probabilities[:, 0])
        if self.top_k is not None and self.top_k < logits.shape[1]:
            # The sort is stable, so of equal logits the first is listed, as it is the label.
            hidden_classes = np.argsort(-logits, axis=1, kind="stable")[:, self.top_k :]
            np.put_along_axis(probabilities, hidden_classes, 0, axis=1)
        if self.decimals is not None:
            probabilities = probabilities.round(self.decimals)
        scores = self.encode_probabilities(probabilities, labels)
        scores[is_invalid] = np.nan
        return scores

    def encode_probabilities(self, probabilities: Floats, labels: Ints) -> Floats:
        """Return the float32 logarithm of N×classes `probabilities`, with each row's class in `labels` strictly first.

        `probabilities` already follow the policy, and are 0 where unlisted. A tied label is raised just above the
        others, and one that is rounded to zero gets the centre of its rounding interval.
        """
        import numpy as np

        with np.errstate(divide="ignore"):
            scores: Floats = np.log(probabilities.astype(np.float32), dtype=np.float64).astype(np.float32)
        rows = np.arange(len(scores))
        zero_score = np.float32(np.log(self._half_step / 2 or np.finfo(np.float32).tiny))
        label_scores = np.where(np.isneginf(scores[rows, labels]), zero_score, scores[rows, labels])
        scores[rows, labels] = -np.inf
        runner_up = scores.max(axis=1)
        above_runner_up = np.maximum(np.nextafter(runner_up, np.float32(np.inf)), runner_up + _MIN_TIE_BREAK)
        scores[rows, labels] = np.maximum(label_scores, above_runner_up)
        return scores

    def compute_probability_bounds(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return float64 lower and upper bounds on each class's probability, from N×classes `scores` of this policy.

        They are exact up to float32 rounding. A missing class is bounded by the listed ones, and by the remaining mass.
        """
        import numpy as np

        probabilities = np.exp(scores.astype(np.float64))
        if self.decimals is not None:
            probabilities = probabilities.round(self.decimals)
        lower = (probabilities - self._half_step).clip(min=0)
        upper = (probabilities + self._half_step).clip(max=1)
        is_listed = probabilities > 0
        missing_upper = np.full((len(scores), 1), self._half_step)
        if self.top_k is not None:
            is_full = is_listed.sum(axis=1, keepdims=True) >= self.top_k
            last_upper = np.where(is_listed, upper, 1).min(axis=1, keepdims=True)
            missing_upper = np.where(is_full, last_upper, missing_upper)
        # Near 1, a float32 probability hides a remaining mass of up to its own precision.
        remaining_mass = (1 - lower.sum(axis=1, keepdims=True)).clip(min=0) + np.finfo(np.float32).eps
        return lower, np.where(probabilities == 0, np.minimum(missing_upper, remaining_mass), upper)

    @property
    def _half_step(self) -> float:
        """The largest rounding error of a probability: 0.005 for two `decimals`, and 0 without rounding."""
        return 0.0 if self.decimals is None else 10.0**-self.decimals / 2


NO_POLICY = OutputPolicy()


def _get_min_limit(*limits: int | None) -> int | None:
    """Return the smallest of `limits` that is set, or None if none is."""
    return min((limit for limit in limits if limit is not None), default=None)
