"""Reads class names from the file given with --class-names, or from a graph's metadata."""

import ast
from pathlib import Path

from onnx import ModelProto

from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.canonical.output_adapter import OutputAdapter
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count

_METADATA_KEYS = ("names", "class_names", "classes", "labels", "id2label", "categories")


def read_class_names_file(path: Path) -> tuple[str, ...]:
    """Return the lines of a UTF-8 file, stripped, as the names of classes 0, 1, and so on."""
    hint = "--class-names takes a UTF-8 text file with one name on each line."
    with convert_errors(f"{path} could not be read", code="unreadable_class_names", hint=hint):
        return tuple(line.strip() for line in path.read_text(encoding="utf-8-sig").strip().splitlines())


def read_metadata_class_names(model: ModelProto) -> tuple[str, ...]:
    """Return the class names in the ONNX metadata under one of `_METADATA_KEYS`; none if there are none."""
    for entry in model.metadata_props:
        names = _parse_class_names(entry.value) if entry.key.lower() in _METADATA_KEYS else ()
        if names:
            return names
    return ()


def align_class_names(names: tuple[str, ...], adapter: OutputAdapter, *, required: bool) -> tuple[str, ...]:
    """Return `names`, without the first if it names a background class that `adapter` drops.

    If their number then differs from the served classes, raise InvalidInput if `required`, and else return ().
    """
    if adapter.drops_background and len(names) == adapter.score_count:
        names = names[1:]
    if len(names) == adapter.class_count:
        return names
    if required:
        raise InvalidInput(
            f"--class-names has {format_count(len(names), 'line')}, but the model has {adapter.class_count} classes.",
            code="class_count_mismatch",
            parameter="--class-names",
            value=len(names),
        )
    return ()


def _parse_class_names(text: str) -> tuple[str, ...]:
    """Return the class names in a metadata value, in class order.

    `text` is a list or a map from class indices, in JSON or Python syntax, or names between newlines or commas.
    """
    try:
        names = ast.literal_eval(text)
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        text = text.strip()
        separator = "\n" if "\n" in text else ","
        return tuple(name.strip() for name in text.split(separator))
