"""Resolves a file name from a labels file to an image inside that file's directory."""

import os.path
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from attack_client.data.image_formats import is_image_name
from attack_client.data.listing import list_directory
from zoogate.errors import InvalidInput


class ImagePathResolver:
    """Resolves names that may omit the subdirectory or suffix, or differ in letter case or path separator.

    `images` lists the images under `directory`. If it is None, the directory is listed on the first inexact name.
    """

    def __init__(self, directory: Path, images: Sequence[str] | None = None) -> None:
        self.directory = directory
        self._images = images

    def resolve_path(self, name: str, location: str) -> str:
        """Return the path, relative to `directory`, of the one image that `name` matches, or else of the file `name`.

        Raise InvalidInput, naming `location`, if there is none, if several match, or if it is outside `directory`.
        """
        if not name:
            raise InvalidInput(
                f"{location}: the file name is empty.", code="empty_file_name", hint="Add it, or remove the row."
            )
        relative_path = self._make_relative(name)
        if relative_path is None:
            raise InvalidInput(
                f"{location}: {name!r} is outside {self.directory}.",
                code="path_outside_directory",
                value=name,
                hint="Use a path inside the directory of the labels file.",
            )
        matches = self.find_matches(name)
        if len(matches) > 1:
            raise InvalidInput(
                f"{location}: {name!r} may be {matches[0]} or {matches[1]}.",
                code="ambiguous_file_name",
                value=name,
                hint="Write the full relative path.",
            )
        if matches:
            return matches[0]
        if self._is_file(relative_path):
            return relative_path  # The image reader reports its unsupported format.
        raise InvalidInput(
            f"{location}: there is no image {name!r} under {self.directory}.",
            code="image_not_found",
            value=name,
            hint="Correct the name, or remove the row.",
        )

    def find_matches(self, name: str) -> list[str]:
        """Return the relative paths of the images that `name` may denote; empty if there is none.

        An exact path wins. Otherwise those at the depth of `name` are preferred, and then those in its letter case.
        """
        relative_path = self._make_relative(name)
        if relative_path is None:
            return []
        if is_image_name(relative_path) and self._is_file(relative_path):
            return [relative_path]
        matches = self._images_by_partial_path.get(_fold_case(relative_path), [])
        matches = [file for file in matches if file.count("/") == relative_path.count("/")] or matches
        return [file for file in matches if posixpath.basename(relative_path) in file] or matches

    def _is_file(self, relative_path: str) -> bool:
        return os.path.isfile(self.directory / relative_path)  # noqa: PTH113 - false for a name that is too long.

    def _make_relative(self, name: str) -> str | None:
        """Return `name` as a normalized relative path, or None if it is outside `directory`."""
        path = posixpath.normpath(name.replace("\\", "/"))
        for prefix in self._absolute_prefixes:
            if path.startswith(prefix):
                return path.removeprefix(prefix)
        is_outside = PureWindowsPath(path).anchor or path.partition("/")[0] == ".."
        return None if is_outside else path

    @cached_property
    def _absolute_prefixes(self) -> tuple[str, ...]:
        """`directory` as an absolute path with a trailing slash, before and after resolving symbolic links."""
        roots = (self.directory.absolute(), self.directory.resolve())
        return tuple(f"{root.as_posix().rstrip('/')}/" for root in roots)

    @cached_property
    def _images_by_partial_path(self) -> dict[str, list[str]]:
        """Each image under every trailing part of its case-folded path, with and without the suffix."""
        images = list_directory(self.directory).images if self._images is None else self._images
        index = defaultdict(list)
        for file in images:
            parts = _fold_case(file).split("/")
            for start in range(len(parts)):
                partial_path = "/".join(parts[start:])
                index[partial_path].append(file)
                index[partial_path.rpartition(".")[0]].append(file)
        return index


def _fold_case(path: str) -> str:
    """Normalize `path` for comparison: letter case, decomposed accents and no-break spaces vary between systems."""
    return unicodedata.normalize("NFKC", path).casefold()
