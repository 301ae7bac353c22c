"""The supported image file formats, and how a file is opened in one of them."""

from io import BytesIO
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from zoogate.errors import InvalidInput

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif"),
)
# Without an explicit list, Pillow passes a PostScript file that is named .png to Ghostscript.
_BUILTIN_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")  # At byte 4.


def is_image_name(name: str) -> bool:
    """Return whether `name` ends with the suffix of a supported image format, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def open_image_file(file: Path | BytesIO) -> Image.Image:
    """Open `file` by its content without decoding it. Raise UnidentifiedImageError if no supported format matches."""
    try:
        return Image.open(file, formats=_BUILTIN_FORMATS)
    except UnidentifiedImageError:
        if not has_heif_signature(file):
            raise
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise InvalidInput(
            f"{file if isinstance(file, Path) else 'an embedded image'} is a HEIC image, "
            "and the decoder pillow-heif is not installed.",
            code="missing_dependency",
            value="pillow-heif",
            hint="Install zoogate with the extra `heic`, or convert the images to PNG or JPEG.",
        ) from None
    register_heif_opener()
    return Image.open(file, formats=("HEIF",))


def has_heif_signature(file: Path | BytesIO) -> bool:
    """Return whether `file` begins like a HEIF or HEIC image."""
    with file.open("rb") if isinstance(file, Path) else BytesIO(file.getvalue()) as stream:
        return stream.read(12)[4:].startswith(_HEIF_SIGNATURES)
