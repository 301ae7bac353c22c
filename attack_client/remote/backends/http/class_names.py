"""The classes that an API file declares, and the mapping from the names in a response to their indices."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from attack_client.data.classes import ClassMapper
from attack_client.data.imagenet import load_imagenet_names
from attack_client.remote.backends.http.client import HttpClient
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard

_OTHER_CLASS_NAME = "(other)"
_MAX_FILE_BYTES = 8 * 2**20
_MAX_NAME_LENGTH, _MAX_CACHED_NAMES = 1000, 2**15


class DeclaredClasses(NamedTuple):
    names: tuple[str, ...]  # Empty if only their number is known.
    class_count: int  # 0 if the API file declares none.
    has_other_class: bool  # The last class stands for every name that is not listed.


def list_declared_classes(
    source: int | str | list[str] | None, has_other_class: bool, directory: Path
) -> DeclaredClasses:
    """Return the classes of `source`: a count, a list of names, "imagenet", or a path relative to `directory`.

    None gives a count of 0. `has_other_class` appends a class for unlisted names. Raise InvalidInput if it is set
    without names, or if `source` gives fewer than two classes.
    """
    names = _read_class_names(source, directory) if isinstance(source, str) else source
    if has_other_class and not isinstance(names, list):
        raise InvalidInput(
            'unknown_classes = "other" requires class names.',
            code="invalid_classes",
            parameter="classes",
            hint="List the names in `classes`.",
        )
    if isinstance(names, list):
        all_names = (*names, *[_OTHER_CLASS_NAME] * has_other_class)
        classes = DeclaredClasses(all_names, len(all_names), has_other_class)
    else:
        classes = DeclaredClasses((), names or 0, has_other_class)
    if source is not None and classes.class_count < 2:
        raise InvalidInput(
            f"`classes` must give at least two classes; got {classes.class_count}.",
            code="invalid_classes",
            parameter="classes",
            hint="A text file has one name on each line.",
        )
    return classes


def _read_class_names(source: str, directory: Path) -> list[str]:
    """Return ImageNet's names if `source` is "imagenet", and otherwise those at the path `directory / source`.

    They are the non-empty lines of a file, or the sorted names of a directory's subdirectories that are not hidden.
    """
    if source.lower() == "imagenet":
        return list(load_imagenet_names())
    path = directory / source
    if path.is_dir():
        return sorted(child.name for child in path.iterdir() if child.is_dir() and not child.name.startswith("."))
    lines = read_text_file(path, _MAX_FILE_BYTES).splitlines()
    return [line.strip() for line in lines if line.strip()]


def read_text_file(path: Path, max_bytes: int) -> str:
    """Return the UTF-8 text in `path`. Raise InvalidInput if there is none, or more than `max_bytes`."""
    if not path.is_file():
        raise InvalidInput(f"{path} is not a file.", code="file_not_found", value=path, hint="Check the path.")
    if path.stat().st_size > max_bytes:
        message = f"{path} exceeds the limit of {max_bytes // 2**10:,} KiB."
        raise InvalidInput(message, code="file_too_large", value=path, hint="Check the path.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} is not UTF-8 text.", code="invalid_encoding", value=path, hint="Save it as UTF-8."
        ) from None


class ClassResolver:
    """Maps the class names in responses to indices.

    It matches them as the dataset readers do: regardless of letter case and separators, and by synonyms and synset ids.
    """

    def __init__(self, client: HttpClient, classes: DeclaredClasses) -> None:
        """Index the names of `classes`, each in full and by its part before the first comma."""
        self.names, self.class_count, self._has_other_class = classes
        self._client = client
        named_count = self.class_count - self._has_other_class
        self._mapper = ClassMapper(ModelCard((0, 0, 0), named_count, self.names[:named_count]))
        # A name that several classes share, such as ImageNet's "crane", means the first of them.
        self._indices_by_name: dict[str, int] = {}
        for spellings in (self.names, [name.partition(",")[0] for name in self.names]):
            for index, name in enumerate(spellings):
                self._indices_by_name.setdefault(name, index)
        self._map_name_cached = lru_cache(_MAX_CACHED_NAMES)(self._map_name)

    def resolve_class(self, value: object) -> int:
        """Return the index of a class that a response gives as a name or a number.

        Raise ZoogateError if it is unknown.
        """
        if type(value) not in (str, int, float) or len(str(value)) > _MAX_NAME_LENGTH:
            problem = f"has {value!r} in place of a class name or index"
            raise self._client.create_response_error(problem, "Check `names` and `label` in [response].")
        index = self._indices_by_name.get(str(value))
        return self._map_name_cached(str(value)) if index is None else index

    def _map_name(self, name: str) -> int:
        """Return the index of a name that is not spelled exactly like a class.

        An unknown name maps to the class "other" if there is one. Otherwise, or if it is ambiguous, raise an error.
        """
        try:
            return self._mapper.map_label(name, "the response")
        except InvalidInput as error:
            if error.code == "ambiguous_class":
                problem, hint = "is ambiguous", "Spell `classes` exactly as the API does."
            elif self._has_other_class:
                return self.class_count - 1
            else:
                problem = "is not in `classes`"
                hint = 'List the names in `classes`, or set unknown_classes = "other" in the API file.'
            raise self._client.create_response_error(
                f"has the class {name!r}, which {problem}", hint, error.code
            ) from None
