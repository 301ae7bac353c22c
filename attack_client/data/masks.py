"""Reads a mask from an image file, a PIL image, an array or a tensor."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from attack_client.data.image_files import apply_orientation, open_image
from attack_client.data.memory.items import convert_to_array
from attack_client.data.preprocessing import resize_and_crop
from zoogate.arrays import Bools, Floats
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_CONVENTION_HINT = "Make the region that the attack may change white or opaque, and the rest black or transparent."
_ONE_MASK_HINT = "One H×W mask applies to every image. For a mask per image, evaluate each image in a separate call."
_MAX_LABEL_VALUE = 32  # In an integer mask whose values stay below this, they are class labels, and not brightness.


def read_mask(source: Any) -> Floats:
    """Return H×W values in [0,1], at the size of `source`, which are above 0.5 where a pixel may change.

    `source` is a path, a PIL image, an array or a tensor. Raise InvalidInput if it is unreadable or all black.
    """
    if isinstance(source, str | os.PathLike):
        location = f"--mask {source}"
        if not Path(source).is_file():
            raise _create_mask_error(f"{location} is not a file.", "mask_not_found", "Give the path of a PNG file.")
        with open_image(Path(source), location) as image:
            return _compute_coverage(_convert_image(image), location)
    if isinstance(source, Image.Image):
        return _compute_coverage(_convert_image(source), "mask")
    return _compute_coverage(_move_channels_last(convert_to_array(source, "mask")), "mask")


def fit_mask(coverage: Floats, card: ModelCard) -> Bools:
    """Return the H×W boolean region of `read_mask`'s `coverage`, at the model's input size.

    Another size is resized and cropped as images are. Raise InvalidInput if its aspect ratio is the inverse of the
    model's, or if no pixel remains.
    """
    _, height, width = card.shape
    if coverage.shape != (height, width):
        row_count, column_count = coverage.shape
        if height != width and row_count * height == column_count * width:
            message = f"--mask has {row_count} rows of {column_count} pixels, and the model takes {height} of {width}."
            raise _create_mask_error(message, "transposed_mask", "Transpose or rotate the mask to match the images.")
        # A letterbox's border is black here, so that it is outside the region.
        framing = replace(card.framing, interpolation="bilinear", border_color=card.framing.border_color and (0, 0, 0))
        coverage = np.asarray(resize_and_crop(Image.fromarray(coverage), replace(card, framing=framing)))
    region = coverage > 0.5
    if not region.any():
        message = f"--mask covers no pixel after it is resized and cropped to the model's {width}×{height}."
        raise _create_mask_error(message, "empty_mask", f"Enlarge the region, or save the mask at {width}×{height}.")
    return region


def _convert_image(image: Image.Image) -> NDArray[Any]:
    """Return H×W×C values of `image` as it is displayed. The last of two or four channels is alpha."""
    image = apply_orientation(image)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    return np.asarray(image.convert("RGBA"))


def _move_channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Return H×W×C from H×W, H×W×C or C×H×W, each with or without a batch axis of one.

    Raise InvalidInput for any other shape, or an array that holds several regions.
    """
    values = array[0] if array.ndim == 4 and len(array) == 1 else array
    if values.dtype.kind in "buif" and values.size and values.ndim in (2, 3):
        values = np.atleast_3d(values)
        if values.shape[2] <= 4:
            if values.dtype == bool:  # No color image has this dtype.
                _require_one_region(values, array.shape)
            return values
        if len(values) in (1, 3):
            if array.ndim == 3:
                _require_one_region(values.transpose(1, 2, 0), array.shape)
            return values.transpose(1, 2, 0)
    message = f"mask must be a path, or numbers of shape H×W, H×W×C or C×H×W; got {array.dtype} of shape {array.shape}."
    raise _create_mask_error(message, "invalid_mask_shape", _ONE_MASK_HINT)


def _require_one_region(values: NDArray[Any], shape: tuple[int, ...]) -> None:
    """Reject H×W×C `values` whose channels cover different regions, since they may be the masks of C images."""
    regions = values > (0 if _has_class_labels(values) else values.max() / 2)
    if (regions != regions[..., :1]).any():
        count = values.shape[2]
        raise _create_mask_error(
            f"mask of shape {shape} has {count} different regions, so it may be one color mask or {count} masks.",
            "ambiguous_mask",
            f"For a color mask, pass the maximum over its channels. {_ONE_MASK_HINT}",
        )


def _has_class_labels(values: NDArray[Any]) -> bool:
    """Return whether `values` are class ids and not brightness: integers or booleans below `_MAX_LABEL_VALUE`."""
    return values.dtype.kind != "f" and bool(values.max() < _MAX_LABEL_VALUE)


def _compute_coverage(values: NDArray[Any], location: str) -> Floats:
    """Return H×W values in [0,1]: the brightest color channel of H×W×C `values`, scaled to a maximum of 1.

    Every nonzero class id counts as 1, and an alpha channel applies as in `_apply_alpha`. Raise InvalidInput if a value
    is negative or not finite, or if the result is zero everywhere.
    """
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise _create_mask_error(f"{location} has negative or non-finite values.", "invalid_mask", _CONVENTION_HINT)
    has_alpha = values.shape[2] in (2, 4)
    colors = values[..., :-1] if has_alpha else values
    coverage = colors.max(axis=2).astype(np.float32)
    if _has_class_labels(colors):
        coverage = coverage.clip(max=1)
    if has_alpha:
        coverage = _apply_alpha(coverage, values[..., -1].astype(np.float32))
    if not coverage.any():
        raise _create_mask_error(f"{location} is entirely black or transparent.", "empty_mask", _CONVENTION_HINT)
    return np.asarray(coverage / coverage.max(), np.float32)


def _apply_alpha(brightness: Floats, alpha: Floats) -> Floats:
    """Return `alpha` alone if the image is partly transparent, and otherwise `brightness` times `alpha`.

    The product also applies if the opaque part is a drawing in black and white.
    """
    is_opaque = alpha > alpha.max() / 2
    if is_opaque.all() or not is_opaque.any():
        return brightness * alpha
    levels = brightness[is_opaque]
    is_black, is_white = levels < 0.1 * levels.max(), levels > 0.9 * levels.max()
    is_black_and_white = min(is_black.mean(), is_white.mean()) > 0 and (is_black | is_white).mean() > 0.9
    return brightness * alpha if is_black_and_white else alpha


def _create_mask_error(message: str, code: str, hint: str) -> InvalidInput:
    return InvalidInput(message, code=code, parameter="--mask", hint=hint)
