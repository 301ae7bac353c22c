"""Reads the input format that an ONNX file's metadata declares. Explicit options take precedence."""

import re
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from model_server.zoo.canonical.input_adapter import is_byte_input, normalizes_input
from model_server.zoo.import_options import ImportOptions, format_flag, format_option_value
from zoogate.errors import InvalidInput

# Keys and values are compared in lower case, as ONNX specifies for its Image.* properties.
_PIXEL_FORMATS: dict[str, dict[str, Any]] = {"gray8": {"channels": 1}, "rgb8": {}, "bgr8": {"bgr": True}}
_PIXEL_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange_0_255": {"pixel_max": 255},
    "normalized_0_1": {"pixel_max": 1},
    "normalized_1_1": {"pixel_max": 1, "mean": (0.5,), "std": (0.5,)},
}
_SIZE_KEYS = ("imgsz", "img_size", "image_size", "input_size")
_MAX_CHANNEL_COUNT = 4  # A longer axis is a height or a width.
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?")


def apply_input_metadata(model: ModelProto, options: ImportOptions) -> tuple[ImportOptions, list[str]]:
    """Return `options` with unspecified fields set from the metadata, and a list of at most one phrase that names them.

    Raise InvalidInput if the metadata gives an invalid value.
    """
    metadata = {entry.key.lower(): entry.value.strip().lower() for entry in model.metadata_props}
    if not metadata or len(model.graph.input) != 1:
        return options, []
    declared = _read_pixel_format(metadata) | _read_size(model, metadata)
    if not is_byte_input(model):
        declared |= _read_pixel_range(metadata, options)
        if not normalizes_input(model):
            declared |= _read_normalization(metadata)
    if metadata.get("task") == "classify" and "imgsz" in metadata:
        declared["interpolation"] = "bilinear"  # As Ultralytics resizes.
    if options.mean or options.std:
        declared = {name: value for name, value in declared.items() if name not in ("mean", "std")}
    declared = {name: value for name, value in declared.items() if getattr(options, name) is None}
    if not declared:
        return options, []
    arguments = " ".join(_format_argument(name, value) for name, value in declared.items())
    try:
        return replace(options, **declared), [f"{arguments} from the file's metadata"]
    except InvalidInput as error:
        raise InvalidInput(
            f"The file's metadata declares {arguments}, but {error.message}",
            code="unsupported_metadata",
            parameter=error.parameter,
            value=error.value,
            hint=f"Override it with {error.parameter}.",
        ) from None


def _read_pixel_format(metadata: dict[str, str]) -> dict[str, Any]:
    """Return the import options that Image.BitmapPixelFormat implies. An alpha channel is ignored."""
    return dict(_PIXEL_FORMATS.get(metadata.get("image.bitmappixelformat", "").replace("a8", "8"), {}))


def _read_pixel_range(metadata: dict[str, str], options: ImportOptions) -> dict[str, Any]:
    """Return the import options that Image.NominalPixelRange implies; none if --pixel-max is given.

    Raise InvalidInput for a range or a gamma that is not supported.
    """
    # An 8-bit pixel format without a range means 0 to 255, as in Windows ML.
    default_range = "nominalrange_0_255" if "image.bitmappixelformat" in metadata else None
    pixel_range = metadata.get("image.nominalpixelrange", default_range)
    if options.pixel_max is not None:
        return {}
    for key, is_supported in (
        ("Image.NominalPixelRange", pixel_range is None or pixel_range in _PIXEL_RANGES),
        ("Image.ColorSpaceGamma", metadata.get("image.colorspacegamma", "srgb") == "srgb"),
    ):
        if not is_supported:
            raise InvalidInput(
                f"The file's metadata declares {key} = {metadata[key.lower()]}, which is not supported.",
                code="unsupported_metadata",
                parameter=key,
                value=metadata[key.lower()],
                hint="Put that conversion in the graph, or pass --pixel-max to feed sRGB pixels in [0,1] or [0,255].",
            )
    return _PIXEL_RANGES.get(pixel_range or "", {})


def _read_size(model: ModelProto, metadata: dict[str, str]) -> dict[str, Any]:
    """Return {"size": (height, width)} from `metadata`; {} if it declares none, or the input has a fixed size."""
    dims = model.graph.input[0].type.tensor_type.shape.dim
    sides = next((_parse_numbers(metadata[key]) for key in _SIZE_KEYS if key in metadata), ())
    if len(sides) > 2:  # A full shape, with its batch and channel axes.
        sides = tuple(side for side in sides if side > _MAX_CHANNEL_COUNT)
    fixed_side_count = sum(dim.dim_value > _MAX_CHANNEL_COUNT for dim in dims)
    has_fixed_size = bool(dims) and fixed_side_count >= min(2, len(dims) - 1)
    if len(sides) not in (1, 2) or has_fixed_size:
        return {}
    return {"size": (int(sides[0]), int(sides[-1]))}


def _read_normalization(metadata: dict[str, str]) -> dict[str, Any]:
    """Return the import options `mean` and `std`, on the [0,1] scale, and the `pixel_max` that their scale implies.

    Return {} unless `metadata` declares both a mean and a std.
    """
    mean, std = (_parse_numbers(metadata.get(name) or metadata.get(f"image_{name}", "")) for name in ("mean", "std"))
    if not mean or not std:
        return {}
    if max(mean) <= 1:
        return {"mean": mean, "std": std, "pixel_max": 1}
    # The mean is on the 0-255 scale, and the std may be on either.
    mean = tuple(value / 255 for value in mean)
    if max(std) <= 2:
        return {"mean": mean, "std": std, "pixel_max": 255}
    return {"mean": mean, "std": tuple(value / 255 for value in std), "pixel_max": 1}


def _parse_numbers(text: str) -> tuple[float, ...]:
    """Return every decimal number that occurs in `text`, in order."""
    return tuple(map(float, _NUMBER.findall(text)))


def _format_argument(field_name: str, value: Any) -> str:
    """Return an import option as it is typed on the command line, such as `--pixel-max 255`."""
    flag = format_flag(field_name)
    return flag if value is True else f"{flag} {format_option_value(field_name, value)}"
