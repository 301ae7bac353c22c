"""The zoo on disk: one JSON file for each entry, and each canonical graph stored once under its SHA-256 digest."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from blake3 import blake3
from filelock import FileLock

from model_server.data_directory import NAME_PATTERN, DataDirectory
from model_server.detection.mode import DetectorMode
from model_server.runtime.pipeline import Pipeline
from model_server.runtime.precision import Precision
from model_server.zoo.entry import FORMAT_VERSION, Entry, decode_entry, encode_entry, encode_pipeline
from zoogate.errors import InvalidInput, NotFound, suggest_choices
from zoogate.files import read_versioned_json, write_atomically
from zoogate.receipts import encode_canonical_json

__all__ = ["Entry", "Zoo"]


class Zoo:
    """The stored models of one data directory. Entries are not cached, and updates hold a file lock."""

    def __init__(self, home: DataDirectory, private: bool = False) -> None:
        """Refer to the zoo in `home`, without reading it.

        Only its owner queries a `private` zoo, so its fingerprints need no secret, and equal models share one.
        """
        self._home = home
        self._is_private = private
        self._entries_directory = home.zoo_directory / "entries"
        self._graphs_directory = home.zoo_directory / "graphs"

    def list_names(self) -> list[str]:
        """Return the names of the stored models, sorted."""
        stems = (path.stem for path in self._entries_directory.glob("*.json"))
        return sorted(stem for stem in stems if NAME_PATTERN.fullmatch(stem))

    def list_entries(self) -> list[Entry]:
        """Return every stored entry, sorted by name. Raise InvalidInput if one cannot be read."""
        return [self.get_entry(name) for name in self.list_names()]

    def get_entry_path(self, name: str) -> Path:
        return self._entries_directory / f"{name}.json"

    def get_graph_path(self, digest: str) -> Path:
        return self._graphs_directory / f"{digest}.onnx"

    def get_graph_files(self, pipeline: Pipeline) -> dict[str, Path]:
        """Return the file of each graph of `pipeline`, by digest."""
        return {graph.digest: self.get_graph_path(graph.digest) for _, graph in pipeline.iterate_graphs()}

    def get_entry(self, name: str) -> Entry:
        """Read the entry of the model `name`.

        Raise NotFound if there is none, and InvalidInput if it cannot be read.
        """
        self._require_entry(name)
        hint = "Remove the model, and add it again."
        with read_versioned_json(self.get_entry_path(name), hint, version=FORMAT_VERSION) as encoded:
            return decode_entry(name, encoded)

    def compute_fingerprint(self, entry: Entry) -> str:
        """Return a hash, in 32 hex digits, of the pipeline, precision, output policy and whether the detector refuses.

        Unless the zoo is private, it is keyed by a secret, so that a client cannot use it to confirm a guess at the
        weights or at a defense's settings.
        """
        content = encode_canonical_json(encode_pipeline(entry.pipeline))
        if entry.detector_mode == DetectorMode.REFUSE:  # Flagging alone does not change any response.
            content += b"refuses"
        if entry.precision != Precision.FLOAT32:
            content += f"precision={entry.precision}".encode()
        if not entry.output_policy.is_default:
            content += encode_canonical_json(entry.output_policy.to_fields())
        key = bytes(32) if self._is_private else self._home.derive_secret("fingerprints")
        return blake3(content, key=key).hexdigest(16)

    def require_unused_name(self, name: str) -> None:
        """Raise InvalidInput if the zoo already has a model called `name`."""
        if self.get_entry_path(name).exists():
            raise InvalidInput(
                f"The zoo already has a model named {name!r}.",
                code="model_exists",
                parameter="NAME",
                value=name,
                hint="Remove it first, or choose another name.",
            )

    def add_entry(self, entry: Entry, graph_files: Iterable[Path]) -> None:
        """Store `entry` and its `graph_files`, each named DIGEST.onnx. Raise InvalidInput if its name is in use.

        The entry is written last and atomically, so a failure adds nothing.
        """
        with self._lock_for_update():
            self.require_unused_name(entry.name)
            for graph_file in graph_files:
                stored_path = self._graphs_directory / graph_file.name
                if not stored_path.exists():
                    with write_atomically(stored_path) as temporary_path:
                        graph_file.copy(temporary_path)
            self._write_entry(entry)

    def set_detector_mode(self, name: str, mode: DetectorMode) -> None:
        """Store `mode` in the entry of the model `name`. Raise NotFound if there is none."""
        self._require_entry(name)
        with self._lock_for_update():
            self._write_entry(replace(self.get_entry(name), detector_mode=mode))

    def copy_to(self, destination: Zoo) -> None:
        """Copy the entries whose names `destination` does not have, with their graphs."""
        for entry in self.list_entries():
            if not destination.get_entry_path(entry.name).exists():
                destination.add_entry(entry, self.get_graph_files(entry.pipeline).values())

    def remove_entry(self, name: str) -> None:
        """Delete the entry of the model `name`, and the graphs that no other entry uses.

        Raise NotFound if there is none.
        """
        self._require_entry(name)
        with self._lock_for_update():
            self.get_entry_path(name).unlink(missing_ok=True)

    def _write_entry(self, entry: Entry) -> None:
        """Write the file of `entry` atomically. The caller holds the update lock."""
        with write_atomically(self.get_entry_path(entry.name)) as temporary_path:
            temporary_path.write_text(json.dumps(encode_entry(entry), indent=1))

    def _require_entry(self, name: str) -> None:
        """Raise NotFound unless the zoo has a model called `name`."""
        if not (NAME_PATTERN.fullmatch(name) and self.get_entry_path(name).exists()):
            raise NotFound(
                f"The zoo in {self._home.path} has no model {name!r}.",
                code="model_not_found",
                parameter="NAME",
                value=name,
                hint=suggest_choices(name, self.list_names()),
            )

    @contextmanager
    def _lock_for_update(self) -> Iterator[None]:
        """Exclude other writers, and delete the unreferenced graphs on exit."""
        self._home.create_directory()
        for directory in (self._entries_directory, self._graphs_directory):
            directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home.zoo_directory / "lock"):
            try:
                yield
            finally:
                self._delete_unreferenced_graphs()

    def _delete_unreferenced_graphs(self) -> None:
        """Delete the graph files that no entry uses; none if any entry cannot be read."""
        try:
            entries = self.list_entries()
        except InvalidInput:
            return  # An unreadable entry may refer to any graph.
        referenced_paths = {path for entry in entries for path in self.get_graph_files(entry.pipeline).values()}
        for path in set(self._graphs_directory.iterdir()) - referenced_paths:
            path.unlink()
