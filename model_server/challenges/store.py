"""The challenges on disk: a directory for each, with its rules and its images. A challenge never changes."""

import json
import shutil
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from model_server.challenges.distances import NearCopyIndex
from model_server.data_directory import NAME_PATTERN, DataDirectory
from zoogate.arrays import Bools, Ints, Pixels
from zoogate.challenge import ChallengeRules
from zoogate.errors import InvalidInput, NotFound, suggest_choices
from zoogate.files import read_versioned_json, write_atomically

IMAGES_FILE = "images.npz"

_RULES_FILE = "challenge.json"
_FORMAT_VERSION = 1
_RESTORE_HINT = "Restore it from a backup, or copy it from another replica."


@dataclass(frozen=True)
class ChallengeData:
    """The arrays of images.npz, with one row per sample."""

    images: Pixels  # uint8 if that is lossless.
    labels: Ints
    digests: Ints
    scored_mask: Bools
    near_copy_index: NearCopyIndex


class ChallengeStore:
    """The challenges in a server's data directory."""

    def __init__(self, home: DataDirectory) -> None:
        self._home = home
        self._directory = home.challenges_directory

    def list_names(self) -> list[str]:
        """Return the names of the stored challenges, sorted."""
        names = (path.parent.name for path in self._directory.glob(f"*/{_RULES_FILE}"))
        return sorted(name for name in names if NAME_PATTERN.fullmatch(name))

    def get_images_path(self, name: str) -> Path:
        return self._directory / name / IMAGES_FILE

    def read_rules(self, name: str) -> ChallengeRules:
        """Return the rules of the challenge `name`, or raise NotFound."""
        names = self.list_names()
        if name not in names:
            raise NotFound(
                f"there is no challenge {name!r} in {self._home.path}.",
                code="challenge_not_found",
                value=name,
                hint=suggest_choices(name, names),
            )
        with read_versioned_json(self._directory / name / _RULES_FILE, _RESTORE_HINT, version=_FORMAT_VERSION) as file:
            return ChallengeRules(**file["rules"])

    def load_data(self, rules: ChallengeRules) -> ChallengeData:
        """Read the challenge's images into memory. Raise InvalidInput unless they are the ones that `rules` name."""
        path = self.get_images_path(rules.name)
        if not path.exists() or compute_file_digest(path) != rules.data_digest:
            raise InvalidInput(
                f"{path} is missing, or was changed after the challenge was created.",
                code="challenge_data_damaged",
                value=path,
                hint=_RESTORE_HINT,
            )
        with np.load(path) as arrays:
            images = arrays["images"]
            index = NearCopyIndex(images, rules.copy_radius)
            return ChallengeData(images, arrays["labels"], arrays["digests"], arrays["scored"], index)

    def require_unused_name(self, name: str) -> None:
        """Raise InvalidInput if a challenge called `name` exists."""
        if (self._directory / name).exists():
            raise InvalidInput(
                f"the challenge {name!r} already exists.",
                code="challenge_exists",
                parameter="NAME",
                value=name,
                hint="Choose another name: a challenge never changes.",
            )

    def add_challenge(self, rules: ChallengeRules, images_path: Path) -> None:
        """Store `rules` and a copy of `images_path`. One rename publishes both, so a failure adds nothing.

        Raise InvalidInput if the name is in use.
        """
        self._home.create_directory()
        self._directory.mkdir(exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=self._directory) as temporary_directory:
            staged_directory = Path(temporary_directory, rules.name)
            staged_directory.mkdir()
            with write_atomically(staged_directory / IMAGES_FILE) as path:
                shutil.copyfile(images_path, path)
            with write_atomically(staged_directory / _RULES_FILE) as path:
                path.write_text(json.dumps({"format": _FORMAT_VERSION, "rules": rules.to_fields()}, indent=1))
            self.require_unused_name(rules.name)
            staged_directory.rename(self._directory / rules.name)

    def copy_to(self, destination: ChallengeStore) -> None:
        """Copy the challenges whose names `destination` does not have."""
        for name in set(self.list_names()) - set(destination.list_names()):
            destination.add_challenge(self.read_rules(name), self.get_images_path(name))


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
