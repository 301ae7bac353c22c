"""Prints ART's CLEVER score of each image, and then the total seconds. Runs in the peers' environment."""

import sys
import time
from pathlib import Path

import numpy as np
from art.estimators.classification import PyTorchClassifier
from art.metrics import clever_t
from torch import nn

from model_server.runtime.torch_graph import convert_to_torch


def main(model_path: Path, input_path: Path) -> None:
    """Print ART's L2 CLEVER score of each image in the .npz file `input_path`, and then the total seconds."""
    np.random.seed(0)
    module = convert_to_torch(model_path, "cpu")
    inputs = np.load(input_path)
    batch_count, sample_count = map(int, inputs["settings"][:2])
    radius = float(inputs["settings"][2])
    shape = inputs["images"].shape[1:]
    classifier = PyTorchClassifier(module, nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1), device_type="cpu")
    start_time = time.perf_counter()
    for image, target in zip(inputs["images"], inputs["targets"], strict=True):
        # ART samples its batches from a pool. This `pool_factor` gives the pool as many points as zoogate draws.
        print(clever_t(classifier, image, int(target), batch_count, sample_count, radius, 2, pool_factor=batch_count))
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
