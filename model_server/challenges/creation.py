"""Creates a challenge. The client's readers load the data, in a subprocess, so that both sides get the same pixels."""

import json
import subprocess
import sys
from dataclasses import asdict
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from model_server.challenges.distances import compute_copy_radius
from model_server.challenges.predictions import find_correct_rows, predict_draws
from model_server.challenges.store import IMAGES_FILE, ChallengeStore, compute_file_digest
from model_server.data_directory import DataDirectory, validate_name
from model_server.runtime.devices import find_devices
from model_server.runtime.model_config import ModelConfig
from model_server.runtime.model_runner import ModelRunner
from model_server.runtime.worker_pool import create_worker_pool
from model_server.zoo.store import Entry, Zoo
from zoogate.arrays import Ints, Pixels
from zoogate.challenge import ChallengeRules
from zoogate.errors import JSON_ERRORS_VARIABLE, InvalidInput, ZoogateError, split_json_error
from zoogate.model_card import ModelCard


class ChallengeOptions(NamedTuple):
    """The options of `challenge create`."""

    model: str
    norm: str
    eps: float | None
    queries_per_sample: int
    submissions_per_sample: int


def read_samples(data_path: Path, card: ModelCard, limit: int | None) -> tuple[dict[str, Pixels], list[str]]:
    """Return the arrays "images", "digests" and any "labels" of `data_path`, and the reader's notes.

    The client reads at most `limit` images in a subprocess, for the model of `card`. Its errors are raised here.
    """
    with TemporaryDirectory(prefix="zoogate-") as temporary_directory:
        samples_path = Path(temporary_directory, IMAGES_FILE)
        command = [sys.executable, "-P", "-m", "attack_client", "write-samples"]
        command += [f"--data={data_path}", f"--out={samples_path}", *([f"--limit={limit}"] if limit else [])]
        environment = environ | {JSON_ERRORS_VARIABLE: "1"}
        client = subprocess.run(
            command, input=json.dumps(asdict(card)), env=environment, capture_output=True, text=True
        )
        if client.returncode:
            stderr, error = split_json_error(client.stderr)
            raise error or ZoogateError(f"cannot read --data {data_path}: {stderr.strip()}", code="data_unreadable")
        with np.load(samples_path) as arrays:
            return dict(arrays), json.loads(client.stdout)


def create_challenge(
    home: DataDirectory, name: str, options: ChallengeOptions, samples: dict[str, Pixels]
) -> ChallengeRules:
    """Store the challenge `name` on the arrays `samples` from `read_samples`, and return its rules.

    It runs the model, and only the images that it classifies correctly are scored. Without "labels", its predictions
    are the labels. Raise InvalidInput if the name is taken, or if the model misclassifies every image.
    """
    zoo, store = Zoo(home), ChallengeStore(home)
    store.require_unused_name(validate_name(name, "challenge"))
    entry = zoo.get_entry(options.model)
    images = samples["images"]
    predictions = _predict_clean_images(zoo, entry, images)
    labels = samples["labels"] if "labels" in samples else _find_majority_labels(predictions)
    scored_mask = find_correct_rows(predictions, labels)
    if not scored_mask.any():
        raise InvalidInput(
            f"{options.model!r} misclassifies every image of --data, so none could be scored.",
            code="no_scored_images",
            parameter="--data",
            hint="Check the labels, and the model's --mean and --std.",
        )
    with TemporaryDirectory(prefix="zoogate-") as temporary_directory:
        images_path = Path(temporary_directory, IMAGES_FILE)
        np.savez(images_path, images=images, labels=labels, digests=samples["digests"], scored=scored_mask)
        rules = ChallengeRules(
            name=name,
            fingerprint=zoo.compute_fingerprint(entry),
            sample_count=len(images),
            scored_count=int(scored_mask.sum()),
            copy_radius=compute_copy_radius(images, options.norm, options.eps),
            data_digest=compute_file_digest(images_path),
            **options._asdict(),
        )
        store.add_challenge(rules, images_path)
    return rules


def _predict_clean_images(zoo: Zoo, entry: Entry, images: Pixels) -> Ints:
    """Load the model `entry` in this process, and return its labels for `images`, draws × N, with fixed seeds."""
    pool = create_worker_pool(find_devices("auto")[:1], zoo.get_graph_path, memory_limit=None)
    runner = ModelRunner(ModelConfig(entry.pipeline, entry.card, entry.precision), pool)
    return predict_draws(runner, images, lambda draw, rows: [draw << 64 | row for row in rows])


def _find_majority_labels(predictions: Ints) -> Ints:
    """Return the most frequent class in each column of `predictions`, or 0 if no draw has a class."""
    return np.array([np.bincount(column[column >= 0], minlength=1).argmax() for column in predictions.T])
