"""Infers the layout (batch, channel, height and width axes) of a model's input from its shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import NamedTuple

CHANNELS = (1, 3)
MAX_SIDE = 4096
DEFAULT_SIDE = 224
MAX_FIXED_BATCH = 1024
# The most likely order is first. "f" is a flattened image.
_AXIS_ORDERS_BY_RANK = {4: ("nchw", "nhwc"), 3: ("nhw", "chw", "hwc"), 2: ("nf", "hw")}

AxisSizes = dict[str, int | None]  # By axis letter. None is a dynamic axis.


class LayoutHints(NamedTuple):
    """The user's options for the input."""

    size: tuple[int, ...] | None = None  # Height and width.
    channels: int | None = None
    layout: str | None = None


@dataclass(frozen=True)
class Layout:
    """The axes in which a source, such as an ONNX file or a model on an inference server, takes images of `shape`."""

    shape: tuple[int, int, int]  # Channels, height, width.
    batch_size: int  # The images in one call of the source model.
    has_batch_axis: bool
    image_axes: tuple[int, ...]  # The source's shape without its batch axis.
    channels_last: bool
    assumptions: tuple[str, ...]
    has_fixed_batch: bool
    has_default_size: bool  # Neither the source nor the user specifies the height and the width.

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The shape of the source's input, with its batch axis if it has one."""
        return (self.batch_size, *self.image_axes) if self.has_batch_axis else self.image_axes


def is_image_input(dims: Sequence[int | None], hints: LayoutHints) -> bool:
    """Return whether a tensor of shape `dims` could hold images with 1 or 3 channels. A dynamic axis is None.

    `hints` matter only for a flattened input; `infer_layout` detects a conflict with them.
    """
    return bool(_list_candidates(dims, hints))


def infer_layout(dims: Sequence[int | None], hints: LayoutHints) -> Layout | None:
    """Return the most likely layout of an input of shape `dims`, or None if none agrees with `hints`."""
    candidates = [sizes for sizes in _list_candidates(dims, hints) if _matches_hints(sizes, hints)]
    if not candidates:
        return None
    # A static axis of length 1 or 3 is a more likely channel axis than a dynamic one.
    return _build_layout(min(candidates, key=lambda sizes: sizes.get("c", 1) is None), hints)


def _list_candidates(dims: Sequence[int | None], hints: LayoutHints) -> list[AxisSizes]:
    """Return each plausible assignment of `dims` to axis letters, most likely first.

    The letters are n (batch), c (channels), h (height), w (width) and f (a flattened image).
    """
    candidates = [dict(zip(order, dims, strict=True)) for order in _AXIS_ORDERS_BY_RANK.get(len(dims), ())]
    return [sizes for sizes in candidates if _is_valid_image_shape(sizes, hints)]


def _is_valid_image_shape(sizes: AxisSizes, hints: LayoutHints) -> bool:
    """Return whether axes of these `sizes` could be a batch of images with 1 or 3 channels, within the size limits."""
    if (sizes.get("n") or 1) > MAX_FIXED_BATCH:
        return False
    if "f" in sizes:
        return _infer_unflattened_shape(sizes["f"], hints) is not None
    if "c" not in sizes and (sizes.get("n") == 3 or not all((sizes[axis] or 0) > 4 for axis in "hw")):
        return False
    return sizes.get("c") in (None, *CHANNELS) and all((sizes[axis] or 1) <= MAX_SIDE for axis in "hw")


def _matches_hints(sizes: AxisSizes, hints: LayoutHints) -> bool:
    """Return whether the static axes and the channel position of `sizes` agree with the user's `hints`."""
    if "f" in sizes:
        return True
    if hints.layout and "c" in sizes and _is_channels_last(sizes) != (hints.layout == "nhwc"):
        return False
    declared_shape = sizes.get("c", 1), sizes["h"], sizes["w"]
    hinted_shape = hints.channels, *(hints.size or (None, None))
    pairs = zip(declared_shape, hinted_shape, strict=True)
    return all(declared == hinted for declared, hinted in pairs if declared and hinted)


def _is_channels_last(sizes: AxisSizes) -> bool:
    """Return whether the channel axis is the last of `sizes`."""
    return list(sizes)[-1] == "c"


def _infer_unflattened_shape(length: int | None, hints: LayoutHints) -> tuple[int, int, int] | None:
    """Return the image shape of a vector of `length` values: `hints.size`, or else a square of at least 8×8.

    Return None if neither fits.
    """
    for channels in (hints.channels,) if hints.channels else CHANNELS:
        side = isqrt((length or 0) // channels)
        height, width = hints.size or (side, side)
        if channels * height * width == length and (hints.size or side >= 8):
            return channels, height, width
    return None


def _build_layout(sizes: AxisSizes, hints: LayoutHints) -> Layout:
    """Return the layout of `sizes`, with dynamic axes from `hints`, or else 3×224×224 and a batch of 1.

    Its `assumptions` mention a flattened input, a default size, and channels last without a hint.
    """
    assumptions = []
    has_default_size = False
    shape = _infer_unflattened_shape(sizes["f"], hints) if "f" in sizes else None
    if shape:
        channels_last = hints.layout == "nhwc"
        image_axes = [prod(shape)]
        assumptions.append(f"input flattened from {'×'.join(map(str, shape))}")
    else:
        height, width = hints.size or (sizes["h"] or DEFAULT_SIDE, sizes["w"] or DEFAULT_SIDE)
        shape = (sizes.get("c", 1) or hints.channels or 3, height, width)
        channels_last = _is_channels_last(sizes)
        image_axes = [shape["chw".index(axis)] for axis in sizes if axis != "n"]
        has_default_size = not hints.size and None in (sizes["h"], sizes["w"])
        if has_default_size:
            assumptions.append(f"{height}×{width} images")
        if channels_last and not hints.layout:
            assumptions.append(f"{''.join(sizes).upper()} input")
    return Layout(
        shape,
        sizes.get("n") or 1,
        "n" in sizes,
        tuple(image_axes),
        channels_last,
        tuple(assumptions),
        has_fixed_batch=sizes.get("n", 1) is not None,
        has_default_size=has_default_size,
    )
