"""Runs ART's SpatialTransformation inside the peers' environment, on one image at a time.

    python -m benchmarks.peers.spatial GRAPH IMAGES.npz RESULTS.json

ART keeps one transform for a whole batch, so it is strongest on single images. IMAGES.npz has uint8 N×H×W×C `images`,
and `labels`. RESULTS.json gets each image's status and its queries up to the first success. It is extended after each
image, and the images that it already has are skipped.
"""

import json
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
from art.attacks.evasion import SpatialTransformation
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from scipy import ndimage

from zoogate.arrays import Floats

# The threat model and the grid of `spatial` at its defaults. ART's translation is a percentage, which rounds to 3.
_SETTINGS = {"max_translation": 10, "num_translations": 7, "max_rotation": 30, "num_rotations": 31}


class _ExampleFoundError(Exception):
    """Ends the search, which ART would continue to the end of the grid."""


def attack_image(session: onnxruntime.InferenceSession, image: Floats, label: int) -> tuple[str, int]:
    """Return the status of `image`, and the queries after the clean one."""
    query_count = -1

    def predict(images: Floats) -> Floats:
        """Count a query of one N×H×W×C image, and return its logits.

        Raise `_ExampleFoundError` if it is misclassified.
        """
        nonlocal query_count
        query_count += 1
        inputs = {session.get_inputs()[0].name: np.ascontiguousarray(images.transpose(0, 3, 1, 2))}
        logits: Floats = session.run(None, inputs)[0]
        if logits.argmax() != label:
            raise _ExampleFoundError
        return logits

    classifier = BlackBoxClassifierNeuralNetwork(predict, image.shape, 10, channels_first=False, clip_values=(0, 1))
    # ART repeats each translation for every rotation, which takes most of its time. The cache changes no result.
    shift_image = cache(lambda offsets: ndimage.shift(image[None], offsets))
    with patch("art.attacks.evasion.spatial_transformation.shift", lambda _, offsets: shift_image(tuple(offsets))):
        try:
            SpatialTransformation(classifier, verbose=False, **_SETTINGS).generate(image[None])
        except _ExampleFoundError:
            return "broken" if query_count else "misclassified", query_count
    return "survived", query_count


def attack_images(graph_path: Path, images_path: Path, results_path: Path) -> None:
    """Attack the images that `results_path` lacks, and add each one's status and query count to that file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])
    results = json.loads(results_path.read_text()) if results_path.exists() else []
    with np.load(images_path) as arrays:
        images, labels = arrays["images"] / np.float32(255), arrays["labels"].tolist()
    for index in range(len(results), len(images)):
        results.append(attack_image(session, images[index], labels[index]))
        results_path.write_text(json.dumps(results))


if __name__ == "__main__":
    attack_images(*map(Path, sys.argv[1:]))
