"""The input shape, classes and preprocessing of a classifier."""

from dataclasses import dataclass

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class Framing:
    """Resize-and-crop preprocessing: resize an image to the input size divided by `crop_fraction`, then centre-crop."""

    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    squash: bool = False  # Resize both sides exactly, without preserving the aspect ratio.
    floor_crop: bool = False  # Round the crop's offset down, as transformers does, instead of half to even.
    border_color: tuple[int, ...] = ()  # If set, fit the longer side, and pad the shorter with these 8-bit values.
    torch_resampling: bool = False  # Round the filter weights as torch does for uint8 images, not as Pillow does.


@dataclass(frozen=True)
class ModelCard:
    shape: tuple[int, int, int]  # Channels, height, width.
    classes: int
    class_names: tuple[str, ...] = ()  # One per class, or empty.
    framing: Framing = Framing()
