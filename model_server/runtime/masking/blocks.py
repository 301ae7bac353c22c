"""Tests a block numerically: it masks gradients if its derivative disagrees with its behaviour at a coarse scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from model_server.runtime.masking.derivative_fit import (
    DerivativeTable,
    compute_bandwidth,
    compute_cosine,
    fit_derivatives,
    fit_line,
)
from model_server.runtime.masking.operators import MONOTONIC_OPERATORS, ORDINARY_OPERATORS, UNSATURATED_OPERATORS
from model_server.runtime.masking.trace import Block, Trace, sample_normal
from model_server.runtime.torch_graph.step import Step

# A block masks if the cosine between its derivative and a coarse finite difference is below this. A ReLU's kink has at
# least 0.71, and the smooth staircase x - sin(x), which is nearly affine, has 0.82.
_MIN_COSINE, _MIN_NEAR_AFFINE_COSINE = 0.6, 0.93
_NEAR_AFFINE_R_SQUARED = 0.95
_MIN_NORM_RATIO = 0.1  # Between the derivative and the coarse finite difference, in either order.
_MIN_FIT_R_SQUARED = 0.5
_MIN_FIT_SAMPLES, _MAX_FIT_DRAWS = 2**15, 64


@dataclass(frozen=True)
class SmoothedBlock:
    """A block that masks gradients, the `table` of derivatives that replaces its own, and the `cause` as a phrase."""

    block: Block
    table: DerivativeTable
    cause: str

    @property
    def description(self) -> str:
        """The block's operators and the cause of the masking, as one phrase."""
        return f"{', '.join(self.block.operators)}: {self.cause}"

    def build_step(self) -> Step:
        """Return a step to run after the block, which keeps its output's value and gives it the fitted derivative."""
        table = self.table  # The kernel must not refer to the block, which holds the whole trace.

        def attach_derivative(y: Tensor, x: Tensor) -> Tensor:
            """Return the value of the block's output `y`, with the fitted derivative with respect to its input `x`."""
            return y.detach() + (table.get_derivatives(x.detach()) * (x - x.detach())).to(y.dtype)

        return Step("SmoothedBlock", attach_derivative, (self.block.output, self.block.input), (self.block.output,))


def find_masking_blocks(trace: Trace, skipped_outputs: set[str]) -> tuple[list[SmoothedBlock], set[str]]:
    """Return the blocks that mask gradients, last first, and the names of the tensors that need no further analysis.

    Those are `skipped_outputs`, at which no tested block ends, and the outputs within each masking or elementwise
    block. Outer blocks come first: a step of GELU's may saturate, although the activation as a whole does not.
    """
    smoothed_blocks, resolved_names = [], set(skipped_outputs)
    for step in reversed(trace.steps):
        output = step.outputs[0]
        blocks = trace.iterate_blocks(output)
        block = None if output in resolved_names else next(blocks, None)
        if block is None or not _needs_test(trace, block):
            continue
        block = _extend_block(trace, block, blocks)
        x = trace.values[block.input].float()
        is_elementwise = "TopK" not in block.operators and _is_elementwise(block, x)
        smoothed = _test_elementwise_block(block, x) if is_elementwise else _test_mixing_block(trace, block, x)
        if smoothed:
            smoothed_blocks.append(smoothed)
        if smoothed or is_elementwise:
            resolved_names.update(name for inner_step in block.steps for name in inner_step.outputs)
    return smoothed_blocks, resolved_names


def _extend_block(trace: Trace, block: Block, larger_blocks: Iterator[Block]) -> Block:
    """Return `block`, extended backwards over `larger_blocks` while those are nearly affine, with unusual operators.

    Derivatives that are each mild may compound along such a chain.
    """
    for larger_block in larger_blocks:
        added_steps = larger_block.steps[: -len(block.steps)]
        if all(step.onnx_operator in ORDINARY_OPERATORS for step in added_steps):
            break
        _, r_squared = fit_line(trace.values[larger_block.input], trace.values[block.output])
        if not (r_squared >= _NEAR_AFFINE_R_SQUARED and _needs_test(trace, larger_block)):
            break
        block = larger_block
    return block


def _needs_test(trace: Trace, block: Block) -> bool:
    """Return whether `block` could mask gradients, and has finite, varying float values to test it on.

    A single unsaturated or monotonic operator cannot, and neither can a gate (`_is_gate`) of ordinary operators.
    """
    x, y = trace.values[block.input], trace.values[block.output]
    if x.dtype != torch.float32 and x.dtype != torch.float64:
        return False
    if len(block.steps) == 1 and block.operators[0] in UNSATURATED_OPERATORS | MONOTONIC_OPERATORS:
        return False
    if ORDINARY_OPERATORS.issuperset(block.operators) and _is_gate(trace, block.output):
        return False
    return bool(x.isfinite().all() and y.isfinite().all()) and compute_bandwidth(x) > 0


def _is_gate(trace: Trace, name: str) -> bool:
    """Return whether the tensor `name` is only ever multiplied with other activations.

    A saturated gate, as in squeeze-and-excitation, leaves the gradient through the other factor intact.
    """
    readers = [step for step in trace.steps if name in step.inputs]
    return bool(readers) and all(
        step.operator == "Mul" and all(map(trace.is_variable, step.inputs)) for step in readers
    )


def _is_elementwise(block: Block, x: Tensor) -> bool:
    """Return whether each output of `block` depends only on the input at the same index.

    It changes a random half of `x`, and compares the outputs of the other half.
    """
    mask = sample_normal(x) > 0
    changed = torch.where(mask, x, x.flatten().roll(x.numel() // 3 + 1).view(x.shape))
    return block.compute_output(changed)[mask].equal(block.compute_output(x.contiguous())[mask])


def _test_elementwise_block(block: Block, x: Tensor) -> SmoothedBlock | None:
    """Return the smoothed form of `block` if it masks gradients at `x`, and otherwise None.

    Compare the derivative with a central difference of about the bandwidth, within the range of `x`. If the fit
    has an R² below `_MIN_FIT_R_SQUARED`, high-frequency noise gets a zero derivative, and any other block None.
    """
    offsets = compute_bandwidth(x) * (1 + sample_normal(x).abs())
    lower, upper = (x - offsets).clamp_min(x.min()), (x + offsets).clamp_max(x.max())
    is_interior = (x > x.min()) & (x < x.max())  # The zeros after a ReLU lie on a kink of what follows.
    finite_differences = ((block.compute_output(upper) - block.compute_output(lower)) / (upper - lower)).nan_to_num(
        0, 0, 0
    ) * is_interior
    derivatives = block.compute_vjp(x, is_interior.to(x.dtype))
    if not finite_differences.any():
        return None
    cause = _diagnose_derivative(derivatives, finite_differences, fit_line(x, block.compute_output(x))[1])
    if not cause:
        return None
    table, r_squared = _fit_block(block, x)
    if r_squared >= _MIN_FIT_R_SQUARED:
        return SmoothedBlock(block, table, cause)
    is_noise = finite_differences.norm() < _MIN_NORM_RATIO * derivatives.norm()
    return SmoothedBlock(block, DerivativeTable(x.new_zeros(1)), "high-frequency noise") if is_noise else None


def _test_mixing_block(trace: Trace, block: Block, x: Tensor) -> SmoothedBlock | None:
    """Return the smoothed form of a `block` that is not elementwise if it masks gradients at `x`, or else None.

    A top-k selection counts as masking if an elementwise function fits it. A nearly affine block is compared with its
    fitted slope, unless it consists of ordinary operators after a weight layer. Any other block gives None.
    """
    if "TopK" in block.operators:
        table, r_squared = _fit_block(block, x)
        return SmoothedBlock(block, table, "top-k selection") if r_squared >= _MIN_FIT_R_SQUARED else None
    if trace.follows_weights(block.input) and ORDINARY_OPERATORS.issuperset(block.operators):
        return None  # A normalisation or a residual block.
    slope, r_squared = fit_line(x, block.compute_output(x))
    if r_squared < _NEAR_AFFINE_R_SQUARED:
        return None
    cotangent = sample_normal(x)
    gradient = block.compute_vjp(x, cotangent)
    # A blur is nearly the identity too, but its derivative predicts the effect of a coarse step.
    direction = compute_bandwidth(x) * sample_normal(x, seed=1)
    secant_gradient = block.compute_vjp(x + direction, cotangent)
    is_consistent = compute_cosine(gradient, secant_gradient) >= _MIN_NEAR_AFFINE_COSINE
    if is_consistent and slope * compute_cosine(gradient, cotangent) > 0:
        return None
    cause = _diagnose_derivative(gradient, slope * cotangent, r_squared)
    return SmoothedBlock(block, DerivativeTable(x.new_tensor([slope])), cause) if cause else None


def _diagnose_derivative(actual: Tensor, expected: Tensor, line_r_squared: float) -> str | None:
    """Return None if `actual` agrees with `expected`, and else the cause, such as "zero derivative".

    The other causes are a vanishing, saturated or oscillating derivative. `line_r_squared` is the R² of a linear fit of
    the block: a nearly affine block must agree more closely.
    """
    if not actual.any():
        return "zero derivative"
    if actual.norm() < _MIN_NORM_RATIO * expected.norm():
        return "vanishing derivative"
    min_cosine = _MIN_NEAR_AFFINE_COSINE if line_r_squared >= _NEAR_AFFINE_R_SQUARED else _MIN_COSINE
    if compute_cosine(actual, expected) >= min_cosine:
        return None
    is_mostly_flat = actual.abs().median() < _MIN_NORM_RATIO * actual.abs().mean()
    return "saturated derivative" if is_mostly_flat else "oscillating derivative"


def _fit_block(block: Block, x: Tensor) -> tuple[DerivativeTable, float]:
    """Return the smoothed derivative of `block` around `x`, and the R² of its fit.

    A small tensor, such as the logits, is evaluated repeatedly with noise, to give the fit enough samples.
    """
    draw_count = min(_MAX_FIT_DRAWS, _MIN_FIT_SAMPLES // x.numel())
    bandwidth = compute_bandwidth(x)
    noisy_inputs = [(x + bandwidth * sample_normal(x, seed)).clamp(x.min(), x.max()) for seed in range(draw_count)]
    inputs = [x, *noisy_inputs]
    return fit_derivatives(
        torch.stack(inputs), torch.stack([block.compute_output(sample) for sample in inputs]).nan_to_num()
    )
