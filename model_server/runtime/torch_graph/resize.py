"""ONNX's Resize in every mode. It is separable, so each axis is one gather or one matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_server.runtime.torch_graph.kernel import NoGradientError

Array = NDArray[Any]

_TIE_TOLERANCE = 1e-6  # As in ONNX Runtime, a coordinate this near to a half is a tie.


@dataclass(frozen=True)
class Interpolation:
    """The node's attributes, with ONNX's names and defaults."""

    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    coordinate_transformation_mode: str = "half_pixel"
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0

    @property
    def crops(self) -> bool:
        """Whether the node crops to its `roi` input before it resizes."""
        return self.coordinate_transformation_mode == "tf_crop_and_resize"


@dataclass(frozen=True)
class AxisGeometry:
    """The resize of one axis. `roi` is the start and end of its crop, as fractions of the input."""

    input_size: int
    output_size: int
    scale: float
    roi: tuple[float, float]


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    """ONNX's Resize: interpolate each of `axes` in turn, to `sizes` or by `scales`."""
    interpolation = Interpolation(**attributes)
    axes = axes or range(x.ndim)
    input_sizes = [x.shape[axis] for axis in axes]
    output_sizes, axis_scales = _compute_output_sizes(input_sizes, scales, sizes, keep_aspect_ratio_policy)
    bounds = roi.tolist() if interpolation.crops and roi is not None else []
    for index, axis in enumerate(axes):
        axis_roi = (bounds[index], bounds[index + len(axes)]) if bounds else (0, 1)
        geometry = AxisGeometry(input_sizes[index], output_sizes[index], axis_scales[index], axis_roi)
        if (geometry.output_size, geometry.scale, axis_roi) != (geometry.input_size, 1, (0, 1)):
            x = _resize_axis(x, axis % x.ndim, geometry, interpolation)
    return x


def _compute_output_sizes(
    input_sizes: list[int], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> tuple[list[int], list[float]]:
    """Return the output sizes and the scales of the axes: from `scales` if it has values, and else from `sizes`.

    `policy` is ONNX's keep_aspect_ratio_policy. The arithmetic is in float32, as in ONNX Runtime. Raise NoGradientError
    if neither is given.
    """
    lengths = np.array(input_sizes, np.float32)
    if scales is not None and scales.numel():
        factors = np.array(scales.tolist(), np.float32)
        return (factors * lengths).astype(int).tolist(), factors.tolist()
    if sizes is None:
        raise NoGradientError(
            "The graph's Resize operator has neither scales nor sizes.", code="unsupported_operator", value="Resize"
        )
    factors = np.array(sizes.tolist(), np.float32) / lengths
    if policy == "stretch":
        return sizes.tolist(), factors.tolist()
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return (factors * lengths + 0.5).astype(int).tolist(), factors.tolist()


def _resize_axis(x: Tensor, axis: int, geometry: AxisGeometry, interpolation: Interpolation) -> Tensor:
    """Resize one `axis` of `x`: a gather in the nearest mode, and otherwise a matrix product."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    table, is_outside = _get_axis_tables(geometry, interpolation, x.device, dtype)
    if interpolation.mode == "nearest":
        resized = x.index_select(axis, table)
    else:
        resized = (x.movedim(axis, -1).to(dtype) @ table).movedim(-1, axis).to(x.dtype)
    if is_outside is None:
        return resized
    return resized.masked_fill(is_outside.view(-1, *[1] * (x.ndim - axis - 1)), interpolation.extrapolation_value)


@cache  # Never evicted: a CUDA graph holds the tensors' addresses, and cannot capture their copy from the host.
def _get_axis_tables(
    geometry: AxisGeometry, interpolation: Interpolation, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Return each output's input index in the nearest mode, or else the input × output weight matrix, and a mask.

    The mask marks the outputs that a crop puts outside the input, and is None if there are none. Both are cached.
    """
    coordinates = _compute_coordinates(geometry, interpolation.coordinate_transformation_mode)
    is_outside = (coordinates < 0) | (coordinates > geometry.input_size - 1)
    with torch.inference_mode(False):  # Backward passes use the cached tensors too.
        if interpolation.mode == "nearest":
            indices = _round_coordinates(coordinates, interpolation.nearest_mode).clip(0, geometry.input_size - 1)
            table = torch.from_numpy(indices.astype(np.int64)).to(device)
        else:
            table = torch.from_numpy(_compute_weights(coordinates, geometry, interpolation)).to(dtype).to(device)
        return table, torch.from_numpy(is_outside).to(device) if interpolation.crops and is_outside.any() else None


def _compute_coordinates(geometry: AxisGeometry, mode: str) -> Array:
    """Return each output's input coordinate. ONNX Runtime's float32 rounding decides the ties of `nearest`.

    Raise NoGradientError for an unknown `mode`.
    """
    positions = np.arange(geometry.output_size, dtype=np.float32)
    scale, last_input, last_output = np.float32(geometry.scale), geometry.input_size - 1, geometry.output_size - 1
    start, end = np.array(geometry.roi, np.float32)
    coordinates: Array
    match mode:
        case "asymmetric":
            coordinates = positions / scale
        case "tf_half_pixel_for_nn":
            coordinates = (positions + 0.5) / scale
        case "align_corners" | "pytorch_half_pixel" if last_output == 0:
            coordinates = positions
        case "align_corners":
            coordinates = positions * last_input / last_output
        case "half_pixel" | "pytorch_half_pixel":
            coordinates = (positions + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            adjustment = np.float32(geometry.output_size) / (scale * geometry.input_size)
            offset = geometry.input_size / 2 * (1 - adjustment)
            coordinates = (offset + (positions.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        case "tf_crop_and_resize" if last_output == 0:
            coordinates = positions + 0.5 * (start + end) * last_input
        case "tf_crop_and_resize":
            coordinates = start * last_input + positions * (end - start) * last_input / last_output
        case _:
            raise NoGradientError(
                f"The graph's Resize operator has the unknown coordinate_transformation_mode {mode!r}.",
                code="unsupported_operator",
                value="Resize",
            )
    return coordinates.astype(np.float64)


def _round_coordinates(coordinates: Array, nearest_mode: str) -> Array:
    """Round input `coordinates` to whole numbers by ONNX's `nearest_mode`."""
    rounded: dict[str, Array] = {
        "round_prefer_floor": np.ceil(coordinates - 0.5 - _TIE_TOLERANCE),
        "round_prefer_ceil": np.floor(coordinates + 0.5 + _TIE_TOLERANCE),
        "floor": np.floor(coordinates),
        "ceil": np.ceil(coordinates),
    }
    return rounded[nearest_mode]


def _compute_weights(coordinates: Array, geometry: AxisGeometry, interpolation: Interpolation) -> Array:
    """Return the [input_size, output_size] matrix of a linear or cubic interpolation."""
    filter_scale = min(geometry.scale, 1) if interpolation.antialias else 1
    radius = int(np.ceil({"linear": 1, "cubic": 2}[interpolation.mode] / filter_scale))
    taps = np.floor(coordinates).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(taps - coordinates) * filter_scale
    if interpolation.mode == "linear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _evaluate_cubic_filter(distances, interpolation.cubic_coeff_a)
    edge_taps = taps.clip(0, geometry.input_size - 1)
    if interpolation.exclude_outside:
        weights *= taps == edge_taps
    totals = weights.sum(axis=0)
    matrix = np.zeros((geometry.input_size, geometry.output_size))
    np.add.at(matrix, (edge_taps, np.arange(geometry.output_size)), weights / np.where(totals == 0, 1, totals))
    return matrix


def _evaluate_cubic_filter(distances: Array, a: float) -> Array:
    """Keys' cubic convolution kernel with the parameter `a`."""
    inner = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    outer = a * (((distances - 5) * distances + 8) * distances - 4)
    weights: Array = np.where(distances <= 1, inner, np.where(distances < 2, outer, 0))
    return weights
