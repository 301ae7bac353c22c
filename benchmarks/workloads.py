"""Served random-weight models, and datasets on which a tiny perturbation changes no prediction."""

import subprocess
import sys
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import networks
from benchmarks.harness import Harness
from benchmarks.peers.jobs import ROOT, get_cache_directory


@dataclass(frozen=True)
class Dataset:
    images: NDArray[np.uint8]  # NHWC.
    labels: NDArray[np.int64]

    def write_images(self, harness: Harness, image_count: int) -> Path:
        """Write `image_count` images, repeating the dataset as often as needed, and return the file's path."""
        indices = np.arange(image_count) % len(self.labels)
        return harness.save_dataset(self.images[indices], self.labels[indices])


def add_untrained_model(harness: Harness, name: str) -> str:
    """Serve the network `name`, and return its served name. Its ONNX file is cached between runs.

    Exit if the export fails.
    """
    digest = sha256(Path(networks.__file__).read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = get_cache_directory() / f"{name}-{digest}.onnx"
    if not path.exists():
        command = [sys.executable, "-m", networks.__name__, name, str(path)]
        export = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if export.returncode:
            raise SystemExit(f"Exporting {name} failed:\n{export.stderr}")
    return harness.add_model(f"random-{name}", path)


def select_dataset(harness: Harness, served_name: str, size: int, image_count: int) -> Dataset:
    """Return the half of 2 × `image_count` random images with the largest logit margins, labelled by the model."""
    images = networks.generate_images(2 * image_count, size, seed=1)
    logits = harness.shared_memory_gateway.model(served_name).scores(images)
    runner_up, top = np.sort(logits, axis=1)[:, -2:].T
    indices = np.argsort(top - runner_up)[image_count:]
    return Dataset(images.permute(0, 2, 3, 1).numpy()[indices], logits.argmax(axis=1)[indices])
