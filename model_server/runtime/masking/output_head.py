"""Finds a transformation of the logits that keeps the predicted class, but not the gradient."""

from dataclasses import dataclass

from torch import Tensor

from model_server.runtime.masking.derivative_fit import compute_cosine
from model_server.runtime.masking.trace import Block, Trace, sample_normal
from model_server.runtime.torch_graph.step import Step

_MIN_COSINE = 0.8
_MIN_LABEL_AGREEMENT = 0.6  # Rounding and noise change the labels of some probes, whose margins are small.
_CONFIDENCE_GAINS = (1, 3)  # Real images have larger logits than the probes.


@dataclass(frozen=True)
class MaskingHead:
    """A final block that transforms a network's original logits, and masks their gradient."""

    block: Block
    gain: float  # The spread of the block's output, relative to that of its input.

    @property
    def description(self) -> str:
        """The block's operators, followed by ": transformed logits"."""
        return f"{', '.join(self.block.operators)}: transformed logits"

    def build_step(self) -> Step:
        """Return the step that replaces the block's output by `gain` times its input, the original logits."""
        gain = self.gain
        return Step("ScaledLogits", lambda logits: gain * logits, (self.block.input,), (self.block.output,))


def find_masking_head(trace: Trace, output: str) -> MaskingHead | None:
    """Return the block after the original logits, if it distorts or loses a gradient with respect to them.

    Otherwise, or if no block's input gives the labels of `output`, return None.
    """
    scores = trace.values[output]
    # Averaged probabilities, as in an ensemble, are not logits: the logarithm that follows them is needed.
    blocks = [block for block in trace.iterate_blocks(output) if trace.values[block.input].min() < 0]
    if not blocks or scores.ndim != 2 or not scores.isfinite().all():
        return None
    block = max(reversed(blocks), key=lambda block: _compute_label_agreement(trace.values[block.input], scores))
    logits = trace.values[block.input]
    if _compute_label_agreement(logits, scores) < _MIN_LABEL_AGREEMENT:
        return None
    cotangent = _center_rows(sample_normal(logits))
    gradients = [block.compute_vjp(gain * logits, cotangent) for gain in _CONFIDENCE_GAINS]
    if all(compute_cosine(gradient, cotangent) >= _MIN_COSINE for gradient in gradients):
        return None
    gain = float(_center_rows(scores).norm() / _center_rows(logits).norm())
    return MaskingHead(block, gain if gain > 0 else 1)


def _compute_label_agreement(logits: Tensor, scores: Tensor) -> float:
    """Return the fraction of rows in which the top class of `logits` has the highest of `scores`, ties included."""
    is_top = scores.gather(1, logits.argmax(dim=1, keepdim=True)) >= scores.amax(dim=1, keepdim=True)
    return float(is_top.float().mean())


def _center_rows(logits: Tensor) -> Tensor:
    """Return `logits` with each row's mean subtracted."""
    return logits - logits.mean(dim=1, keepdim=True)
