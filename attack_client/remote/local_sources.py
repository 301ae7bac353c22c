"""sources.jsonl in a local server's data directory: how each model was added, so that it can be served again."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from zoogate.errors import InvalidInput
from zoogate.model_options import ModelOptions

_FILE_NAME = "sources.jsonl"
_PATH_OPTIONS = ("--weights", "--class-names")
_DATA_ONLY_PREFIXES = ("timm:", "torchvision:", "hf:", "robustbench:", "zoo:")


@dataclass(frozen=True)
class LocalSource:
    """The arguments of one `model-server add`. Field names are stored keys."""

    name: str
    source: str
    options: list[str]

    @property
    def base_names(self) -> list[str]:
        """The names A and B in a source `zoo:A,B`, which builds on models already added; empty for other sources."""
        return self.source.removeprefix("zoo:").split(",") if self.source.startswith("zoo:") else []

    @property
    def is_data_only(self) -> bool:
        """Whether it is safe to add from an untrusted record, because it runs no code of the record's choice.

        The source must be an absolute .onnx path or have one of `_DATA_ONLY_PREFIXES`, and the options must be those of
        `ModelOptions`, or --expose.
        """
        valid_names = {"expose", *(field.name.replace("_", "-") for field in fields(ModelOptions))}
        names = {option.partition("=")[0].removeprefix("--").removeprefix("no-") for option in self.options}
        is_onnx_file = Path(self.source).is_absolute() and self.source.lower().endswith(".onnx")
        return names <= valid_names and (is_onnx_file or self.source.startswith(_DATA_ONLY_PREFIXES))


def record_local_source(home: Path, name: str, source: str, options: Sequence[str]) -> None:
    """Append a model's arguments to sources.jsonl in `home`, with their paths made absolute. Thread-safe."""

    def make_option_absolute(option: str) -> str:
        """Return `--name=value`, with an absolute value if the option takes a path."""
        option_name, _, value = option.partition("=")
        return f"{option_name}={Path(value).absolute()}" if option_name in _PATH_OPTIONS else option

    absolute_source = str(Path(source).absolute()) if Path(source).exists() else source
    record = LocalSource(name, absolute_source, [make_option_absolute(option) for option in options])
    with (home / _FILE_NAME).open("ab", buffering=0) as file:
        file.write(json.dumps(asdict(record)).encode() + b"\n")


def read_local_sources(home: Path) -> dict[str, LocalSource]:
    """Return the latest record of each model in the data directory `home`, by name; none if it has no file.

    Raise InvalidInput if the file is damaged.
    """
    path = home / _FILE_NAME
    if not path.exists():
        return {}
    try:
        values = map(json.loads, path.read_bytes().splitlines())
        records = [
            LocalSource(str(value["name"]), str(value["source"]), list(map(str, value["options"]))) for value in values
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(
            f"{path} is damaged ({type(error).__name__}: {error}).",
            code="file_damaged",
            value=path,
            hint="Pass --local --model SOURCE, with the model's options.",
        ) from None
    return {record.name: record for record in records}
