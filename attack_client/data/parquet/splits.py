"""Selects the shards of one split among the Parquet files of a dataset repository, by their paths."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from zoogate.errors import InvalidInput

# The keywords that the Hub recognizes in file and directory names, in the order in which a split is preferred.
_SPLIT_KEYWORDS = {
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train", "training"),
}
_SHARD_SUFFIX = re.compile(r"[-_](?P<index>\d+)[-_]of[-_](?P<count>\d+)(-[0-9a-f]+)?$")
_TRAILING_INDEX = re.compile(r"[-_.]*\d+$")


def list_splits(files: Sequence[str]) -> dict[str, list[str]]:
    """Return the relative paths `files` by the split that they name, in the order "test", "validation", "train".

    An empty split is omitted, and so is a file that names none. If no file names one, all are returned under "".
    """
    files_by_split = {split: [file for file in files if _get_split(file) == split] for split in _SPLIT_KEYWORDS}
    return {split: shards for split, shards in files_by_split.items() if shards} or {"": list(files)}


def order_shards(directory: Path, files: Sequence[str]) -> list[str]:
    """Return the files of one split in shard order. Raise if they are of several datasets, or if one is missing."""
    files_by_series = defaultdict(list)
    for file in files:
        files_by_series[_get_series(file)].append(file)
    if len(files_by_series) > 1:
        raise InvalidInput(
            f"{directory} contains several Parquet datasets: "
            f"{', '.join(shards[0] for shards in list(files_by_series.values())[:10])}.",
            code="ambiguous_dataset",
            hint="Pass the directory of one configuration, or one file.",
        )
    suffix = _SHARD_SUFFIX.search(PurePosixPath(files[0]).stem)
    if suffix and int(suffix["count"]) != len(files):
        raise InvalidInput(
            f"{directory} has {len(files)} of the {int(suffix['count'])} shards that {files[0]} belongs to.",
            code="missing_shards",
            hint="Download the other shards, or pass one file to read only that shard.",
        )
    return sorted(files, key=lambda file: [int(digits) for digits in re.findall(r"[0-9]+", file)])


def _get_split(file: str) -> str | None:
    """Return "test", "validation" or "train" if a word of the path `file` is one of its keywords, and else None.

    The file's name takes priority, and then the nearest directory.
    """
    for part in reversed(PurePosixPath(file).parts):
        words = re.findall(r"[a-z]+", part.lower())
        for split, keywords in _SPLIT_KEYWORDS.items():
            if not set(words).isdisjoint(keywords):
                return split
    return None


def _get_series(file: str) -> str:
    """Return what all shards of one dataset have in common: the path without the shard's index."""
    stem = file.rpartition(".")[0]
    suffix = _SHARD_SUFFIX.search(stem)
    return f"{stem[: suffix.start()]}/{suffix['count']}" if suffix else _TRAILING_INDEX.sub("", stem)
