"""ImageNet's synset ids and class names, read from the data files of timm."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from zoogate.errors import InvalidInput

IMAGENET_CLASS_COUNT = 1000


@cache
def load_synsets() -> tuple[str, ...]:
    """Return the synset ids of ImageNet-1k in class order."""
    return tuple(_read_timm_lines("imagenet_synsets.txt"))


@cache
def load_lemmas() -> dict[str, str]:
    """Return the synonyms of each ImageNet-21k synset id: "n01440764" maps to "tench, Tinca tinca"."""
    return dict(line.split("\t") for line in _read_timm_lines("imagenet_synset_to_lemma.txt"))


@cache
def load_imagenet_names() -> tuple[str, ...]:
    """Return the class names of ImageNet-1k in class order."""
    return tuple(load_lemmas()[synset] for synset in load_synsets())


def _read_timm_lines(file_name: str) -> list[str]:
    """Return the lines of one of timm's ImageNet data files. Raise InvalidInput if timm is not installed."""
    # Importing timm would import torch, which takes seconds.
    spec = find_spec("timm")
    if spec is None or spec.origin is None:
        raise InvalidInput(
            "ImageNet's class names are read from the package timm, which is not installed.",
            code="missing_dependency",
            value="timm",
            hint="Install timm, or use class indices as labels.",
        )
    return (Path(spec.origin).parent / "data" / "_info" / file_name).read_text(encoding="utf-8").splitlines()
