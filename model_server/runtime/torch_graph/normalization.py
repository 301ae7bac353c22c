"""ONNX's normalizations that have no learned parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model_server.runtime.torch_graph.kernel import Kernel


def _promote_to_float32(x: Tensor) -> Tensor:
    """Return `x` in at least float32. Squares overflow float16, and small log-probabilities round to 0 in it."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    """ONNX's LRN: divide by a power of the mean square of `size` adjacent channels."""
    squares = functional.pad(_promote_to_float32(x).square().movedim(1, -1), [(size - 1) // 2, size // 2])
    mean_squares = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x * (bias + alpha * mean_squares).pow(-beta)).to(x.dtype)


def lp_normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """ONNX's LpNormalization. A vector of zeros stays zero."""
    norms: Tensor = torch.linalg.vector_norm(_promote_to_float32(x), p, axis, keepdim=True)
    return (x / norms.masked_fill(norms == 0, 1)).to(x.dtype)


def mean_variance_normalize(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """ONNX's MeanVarianceNormalization: subtract the mean over `axes`, and divide by the standard deviation."""
    values = _promote_to_float32(x)
    deviation, mean = torch.std_mean(values, list(axes), correction=0, keepdim=True)
    return ((values - mean) / (deviation + epsilon)).to(x.dtype)


NORMALIZATIONS: dict[str, Kernel] = {
    "LogSoftmax": lambda x, axis=-1: _promote_to_float32(x).log_softmax(axis).to(x.dtype),
    "LpNormalization": lp_normalize,
    "LRN": local_response_norm,
    "MeanVarianceNormalization": mean_variance_normalize,
}
