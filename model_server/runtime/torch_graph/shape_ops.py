"""The ONNX operators that move values without changing them, as stateless torch functions (opset 13 and later)."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from model_server.runtime.torch_graph.kernel import Kernel, NoGradientError, move_to_device
from model_server.runtime.torch_graph.layers import to_torch_padding


def _read_integers(tensor: Tensor | None, default: Sequence[int] = ()) -> list[int]:
    """Return the values of an optional operator input as a list, or `default` if it is omitted."""
    return list(default) if tensor is None else tensor.reshape(-1).tolist()


def _index_axis(x: Tensor, axis: int, index: slice | Tensor) -> Tensor:
    """Return `x` indexed by `index` along `axis`."""
    if isinstance(index, slice) and x.ndim == 4 and x.stride(1) == 1 and x.stride(3) != 1:
        # A slice's gradient is laid out in the order of its axes, and must stay channels-last like the rest.
        return _index_axis(x.permute(0, 2, 3, 1), (0, 3, 1, 2)[axis], index).permute(0, 3, 1, 2)
    leading_axes: list[Any] = [slice(None)] * (axis % x.ndim)
    return x[(*leading_axes, index)]


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    """ONNX's Reshape. A size of 0 copies that axis of `x`, unless `allowzero`."""
    return x.reshape(
        [x.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(_read_integers(shape))]
    )


def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    """ONNX's Unsqueeze: insert an axis of size 1 at each of `axes`, which index the result."""
    for axis in sorted(axis % (x.ndim + axes.numel()) for axis in _read_integers(axes)):
        x = x.unsqueeze(axis)
    return x


def take_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Any:
    """ONNX's Slice, including negative steps."""
    count = starts.numel()
    slices = zip(
        _read_integers(axes, range(count)),
        _read_integers(starts),
        _read_integers(ends),
        _read_integers(steps, [1] * count),
        strict=True,
    )
    for axis, *bounds in slices:
        start, end, step = slice(*bounds).indices(x.shape[axis])
        if step < 0:  # torch slices only forwards.
            indices = torch.tensor(range(start, end, step), dtype=torch.int64)
            x = x.index_select(axis, move_to_device(indices, x.device))
        else:
            x = _index_axis(x, axis, slice(start, end, step))
    return x


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """ONNX's Gather: the entries of `x` at `indices` along `axis`. A scalar index removes that axis."""
    if indices.ndim == 0:
        return x.select(axis, int(indices))
    return _index_axis(x, axis, move_to_device(indices, x.device))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """ONNX's ScatterND: return a copy of `x` with `updates` written, or reduced, at `indices`."""
    depth = indices.shape[-1]
    offsets = torch.zeros_like(indices[..., 0])
    for axis in range(depth):
        offsets = offsets * x.shape[axis] + indices[..., axis] % x.shape[axis]
    rows, updates = x.reshape(prod(x.shape[:depth]), -1), updates.reshape(offsets.numel(), -1)
    offsets = offsets.reshape(-1, 1).expand_as(updates)
    if reduction == "none":
        return rows.scatter(0, offsets, updates).reshape(x.shape)
    torch_reduction = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(reduction, reduction)
    return rows.scatter_reduce(0, offsets, updates, torch_reduction).reshape(x.shape)


def split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int) -> Any:
    """ONNX's Split: into parts of `sizes`, or else into `num_outputs` equal parts, of which the last may be smaller."""
    return x.split(_read_integers(sizes) or -(-x.shape[axis] // num_outputs), axis)


def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    """ONNX's Pad, in any mode and along any axis. Negative `pads` crop."""
    pad_sizes, margins = _read_integers(pads), [0] * 2 * x.ndim
    for index, axis in enumerate(_read_integers(axes, range(x.ndim))):
        margins[axis % x.ndim :: x.ndim] = pad_sizes[index :: len(pad_sizes) // 2]
    if not any(margins):
        return x
    if mode == "constant":
        return functional.pad(x, to_torch_padding(margins), value=0 if value is None else value.item())
    for axis in range(x.ndim):
        sides = margins[axis :: x.ndim]
        if any(sides):
            x = x.index_select(axis, move_to_device(_get_padded_indices(x.shape[axis], sides, mode), x.device))
    return x


def _get_padded_indices(size: int, sides: list[int], mode: Any) -> Tensor:
    """Return the source index of each position of an axis of `size`, after padding it by `sides`.

    NumPy has ONNX's modes under the same names, and, unlike torch, for any axis. Negative `sides` crop first.
    """
    start, end = sides
    cropped = np.arange(max(-start, 0), size + min(end, 0))
    return torch.from_numpy(np.pad(cropped, (max(start, 0), max(end, 0)), mode))


def dropout(x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0) -> Tensor:
    """ONNX's Dropout at inference, which returns `x`. Raise NoGradientError if it would drop values."""
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise NoGradientError(
            "The graph's Dropout operator has training_mode=True.",
            code="training_mode",
            hint="Export the model in evaluation mode.",
        )
    return x


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    """ONNX's SpaceToDepth: move each `blocksize`×`blocksize` block of pixels into the channels."""
    blocks = functional.pixel_unshuffle(x, blocksize)
    return blocks if mode == "CRD" else blocks.unflatten(1, (x.shape[1], -1)).transpose(1, 2).flatten(1, 2)


def cast(x: Tensor, *, to: int, **_: Any) -> Tensor:
    """ONNX's Cast, where `to` is a TensorProto data type."""
    return x.to(torch.from_numpy(np.empty(0, helper.tensor_dtype_to_np_dtype(to))).dtype)


SHAPE_OPS: dict[str, Kernel] = {
    "Cast": cast,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Dropout": dropout,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(tuple(x.shape), _read_integers(shape))),
    "Flatten": lambda x, axis=1: x.reshape(prod(x.shape[:axis]), -1),
    "Gather": gather,
    "Identity": lambda x: x,
    "Pad": pad,
    "Range": lambda start, limit, delta, **_: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Reshape": reshape,
    "ScatterND": scatter_nd,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": take_slice,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_read_integers(axes)),
    "Tile": lambda x, repeats: x.repeat(_read_integers(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": unsqueeze,
}
