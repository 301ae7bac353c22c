"""Lists and classifies the files under a directory."""

from collections.abc import Iterator
from os import scandir
from pathlib import Path, PurePath
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from attack_client.data.image_formats import has_heif_signature, is_image_name, open_image_file

_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".jxl", ".jp2", ".j2k", ".jpf", ".jpx", ".jxr", ".tga", ".pcx", ".qoi", ".dds", ".psd", ".xcf", ".svg", ".eps"),
    *(".exr", ".hdr", ".pam", ".dcm", ".dicom", ".nii", ".fits"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_METADATA_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml"),
    *(".md", ".html", ".db", ".ini", ".aae"),
)


class DirectoryListing(NamedTuple):
    """Relative paths with forward slashes, sorted by code point so that the order is the same on every machine."""

    images: list[str]
    unsupported_images: list[str]
    metadata_files: list[str]
    unknown_files: list[str]


def list_directory(directory: Path) -> DirectoryListing:
    """Return the files at any depth under `directory`, except hidden ones, grouped by kind.

    The suffix decides the kind. A file with an unknown suffix counts as an image if its header is that of one.
    """
    listing = DirectoryListing([], [], [], [])
    for file in sorted(_walk_files(directory, "", frozenset())):
        if is_image_name(file):
            listing.images.append(file)
            continue
        suffix = PurePath(file).suffix.lower()
        if suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
            listing.unsupported_images.append(file)
        elif suffix in _METADATA_SUFFIXES:
            listing.metadata_files.append(file)
        elif (directory / file).is_file():
            files = listing.images if _has_image_content(directory / file) else listing.unknown_files
            files.append(file)
    return listing


def _has_image_content(path: Path) -> bool:
    """Return whether the file's header is that of a supported image format, even if the rest is corrupt."""
    if has_heif_signature(path):
        return True
    try:
        open_image_file(path).close()
    except UnidentifiedImageError:
        return False
    except OSError, ValueError, Image.DecompressionBombError:
        pass  # A corrupt or oversized image, which the image reader reports.
    return True


def _walk_files(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yield `prefix` + the relative path of each file under `directory`, except hidden and system entries.

    Symbolic links are followed, except to one of `ancestors`, the resolved directories above this one.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    with scandir(directory) as iterator:
        entries = [entry for entry in iterator if entry.name[0] != "." and entry.name not in _SYSTEM_DIRECTORIES]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_files(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {resolved_directory})
        else:
            yield prefix + entry.name
