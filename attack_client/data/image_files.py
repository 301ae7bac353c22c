"""Decodes image files as an image viewer displays them, and preprocesses them for the model."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from attack_client.data.bit_depth import (
    FULL_RANGE_MIN_PEAK,
    compute_peak,
    convert_wide_integers,
    has_wide_integers,
    scale_to_uint8,
)
from attack_client.data.classes import ClassMapper
from attack_client.data.dataset import Dataset
from attack_client.data.image_formats import open_image_file
from attack_client.data.preprocessing import ImageSize, compute_resized_size, describe_preprocessing, resize_and_crop
from zoogate.arrays import Floats, Ints, to_unit_range
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing, ModelCard

MAX_PIXELS = 80_000_000
PREPROCESSED_KEY = "zoogate:preprocessed"  # A PNG text chunk, which marks an image as a model's exact input.
_CHECKED_HEADER_COUNT = 500
_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}
_TRANSPOSITIONS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def create_file_dataset(
    directory: Path,
    files: Sequence[str],
    card: ModelCard,
    class_mapper: ClassMapper,
    labels: Ints | None = None,
    targets: Ints | None = None,
) -> Dataset:
    """Return a dataset of `files`, which are relative to `directory` and are decoded on demand.

    `labels` and `targets` are the model's class indices; `class_mapper` only supplies the class names and its notes.
    Raise InvalidInput if a file is missing or empty, or if one of the first files is not an image.
    """
    check_channel_count(card, str(directory))
    for file in files:
        path = directory / file
        if not path.is_file() or not path.stat().st_size:
            raise InvalidInput(
                f"{path} is empty or is a broken link.", code="empty_image_file", hint="Replace or remove it."
            )
    checked_paths = [directory / file for file in files[:_CHECKED_HEADER_COUNT]]
    notes, dataset_peak = inspect_images((open_image(path, str(path), card) for path in checked_paths), card)
    root = directory.absolute()

    def read_image(sample: int) -> Floats:
        """Decode the file of `sample` as C×H×W floats in [0,1], converted for the model of `card`."""
        path = root / files[sample]
        with open_image(path, str(path), card) as image:
            return read_opened_image(image, card, dataset_peak, str(path))

    return Dataset(
        size=len(files),
        read=read_image,
        labels=labels,
        targets=targets,
        files=tuple(files),
        class_names=class_mapper.names,
        notes=(*class_mapper.notes, *notes),
    )


def check_channel_count(card: ModelCard, location: str) -> None:
    """Raise InvalidInput, naming `location`, unless the model takes 1 or 3 channels, as image files have."""
    if card.shape[0] not in _MODES_BY_CHANNEL_COUNT:
        raise InvalidInput(
            f"{location}: image files have 1 or 3 channels, and the model takes {card.shape[0]}.",
            code="unsupported_channel_count",
            value=card.shape[0],
            hint="Save the images in an .npz file.",
        )


def inspect_images(openers: Iterable[AbstractContextManager[Image.Image]], card: ModelCard) -> tuple[list[str], int]:
    """Return notes for the user on how the images of `openers` are converted for `card`, and their `dataset_peak`.

    That is the largest value in the images of more than 8 bits, or 0 without any. The search for it ends once it
    reaches `FULL_RANGE_MIN_PEAK`.
    """
    sizes_by_card: dict[ModelCard, set[ImageSize]] = {}
    peak = 0
    for opener in openers:
        with opener as image:
            sizes_by_card.setdefault(_select_card(image, card), set()).add(image.size)
            if peak < FULL_RANGE_MIN_PEAK and has_wide_integers(image):
                peak = max(peak, compute_peak(image))
    notes = [note for image_card, sizes in sizes_by_card.items() for note in describe_preprocessing(sizes, image_card)]
    if 0 < peak <= 255:
        notes.append("images with more than 8 bits per channel have no value above 255, so 255 is the white level")
    return notes, peak


def read_opened_image(image: Image.Image, card: ModelCard, dataset_peak: int, location: str) -> Floats:
    """Return an image from `open_image` as float32 C×H×W in [0,1], resized and cropped for the model of `card`.

    `dataset_peak` comes from `inspect_images`, or is 0. `location` names the image in errors.
    """
    return preprocess_image(decode_image(image, dataset_peak, location), _select_card(image, card))


def _select_card(image: Image.Image, card: ModelCard) -> ModelCard:
    """Return `card`, with the default `Framing` if `image` is marked with `PREPROCESSED_KEY` as a model's input."""
    return replace(card, framing=Framing()) if PREPROCESSED_KEY in image.info else card


def preprocess_image(image: Image.Image, card: ModelCard) -> Floats:
    """Return the decoded `image` with the model's channels, resized and cropped, as float32 C×H×W in [0,1]."""
    image = image.convert(_MODES_BY_CHANNEL_COUNT[card.shape[0]])
    pixels = np.atleast_3d(np.asarray(resize_and_crop(image, card)))
    return to_unit_range(np.ascontiguousarray(pixels.transpose(2, 0, 1)))


@contextmanager
def open_image(file: Path | BytesIO, location: str, card: ModelCard | None = None) -> Iterator[Image.Image]:
    """Yield the undecoded image in `file`. A decoder error, also in the `with` block, raises InvalidInput.

    So does a multi-page TIFF, or more than MAX_PIXELS pixels before or after resizing for `card`. Errors name
    `location`.
    """
    try:
        with open_image_file(file) as image:
            sizes = (image.size, compute_resized_size(image.size, card) if card else image.size)
            if any(width * height > MAX_PIXELS for width, height in sizes):
                raise Image.DecompressionBombError
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise InvalidInput(
                    f"{location} is a multi-page TIFF file.",
                    code="multipage_image",
                    hint="Save each page as a file, or all pages as an .npz file.",
                )
            yield image
    except InvalidInput:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidInput(
            f"{location} has more than {MAX_PIXELS:,} pixels when decoded or resized.",
            code="image_too_large",
            hint="Downscale, crop or remove it.",
        ) from error
    except UnidentifiedImageError as error:
        raise InvalidInput(
            f"{location} is not an image in a supported format.",
            code="unsupported_image_format",
            hint="Convert it to PNG or JPEG, or remove it.",
        ) from error
    except Exception as error:  # Pillow's decoders raise a dozen exception types for a corrupt file.
        raise InvalidInput(
            f"{location} cannot be decoded: {error}.", code="corrupt_image", hint="Replace or remove it."
        ) from error


def decode_image(image: Image.Image, dataset_peak: int, location: str) -> Image.Image:
    """Return `image` in 8 bits, composited over white, with its EXIF orientation applied.

    `dataset_peak` and `location` are as in `convert_wide_integers`, and matter only for integers of more than 8 bits.
    """
    is_wide = has_wide_integers(image)
    image.load()  # This applies and removes a TIFF file's orientation.
    transposition = _read_transposition(image)
    if is_wide:
        image = convert_wide_integers(image, dataset_peak, location)
    elif image.mode == "F":
        image = scale_to_uint8(image, 1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if transposition is None else image.transpose(transposition)


def get_displayed_size(image: Image.Image) -> ImageSize:
    """Return the width and the height of `image` after its EXIF orientation. It loads the image."""
    return apply_orientation(image).size


def apply_orientation(image: Image.Image) -> Image.Image:
    """Load `image`, and return it with its EXIF orientation applied."""
    image.load()
    transposition = _read_transposition(image)
    return image if transposition is None else image.transpose(transposition)


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition for the EXIF orientation of `image`; None if it is upright or the tag is corrupt.

    `ImageOps.exif_transpose` is not used, because it rewrites every tag, and raises if one is mistyped.
    """
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = tag[0] if isinstance(tag, bytes | tuple) else int(tag)
        return _TRANSPOSITIONS_BY_ORIENTATION.get(orientation)
    except SyntaxError, ValueError, TypeError, IndexError, struct.error:  # Viewers ignore corrupt EXIF data.
        return None
