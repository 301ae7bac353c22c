"""The checks that precede the parsing of any model file."""

from pathlib import Path

from zoogate.errors import InvalidInput

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_HTML_PREFIXES = (b"<!doctype html", b"<html")


def validate_model_file(name: str | Path) -> Path:
    """Return the path `name` with `~` expanded. Raise if the file is missing or is the result of a failed download."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise InvalidInput(f"There is no file {path}.", code="model_file_not_found", value=path, hint="Check the path.")
    with path.open("rb") as file:
        header = file.read(256)
    if not header:
        raise create_invalid_file_error(path, "is empty")
    if header.startswith(_LFS_POINTER_PREFIX):
        raise create_invalid_file_error(path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    if header.lstrip().lower().startswith(_HTML_PREFIXES):
        raise create_invalid_file_error(path, "is a web page, not a model", "Download the raw file.")
    return path


def create_invalid_file_error(path: Path, problem: str, hint: str = "Download or export it again.") -> InvalidInput:
    """Return the error for an unusable model file. `problem` is the predicate of the message, such as "is empty"."""
    return InvalidInput(f"{path} {problem}.", code="invalid_model_file", value=path, hint=hint)
