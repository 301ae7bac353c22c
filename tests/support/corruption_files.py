"""Writes corruptions in the published layouts."""

import numpy as np
from PIL import Image

from attack_client.data.corruptions import BENCHMARK_KINDS


def make_corrupted_images(images, kinds=BENCHMARK_KINDS):
    """Return, for each kind, noisy copies of float `images` as uint8 5×N×H×W×C. The noise grows with the severity."""
    rng, deviations = np.random.default_rng(0), 3 * np.arange(1, 6).reshape(5, 1, 1, 1, 1)
    levels = 255 * images.transpose(0, 2, 3, 1)
    return {
        kind: (levels + deviations * rng.normal(size=(5, *levels.shape))).clip(0, 255).astype(np.uint8)
        for kind in kinds
    }


def write_cifar_layout(directory, images_by_kind, labels):
    directory.mkdir()
    np.save(directory / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    for kind, images in images_by_kind.items():
        np.save(directory / f"{kind}.npy", np.concatenate(images))
    return directory


def write_class_directories(directory, images, labels):
    """Write uint8 N×H×W×C `images` as LABEL/val_INDEX.png."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"val_{index}.png")
    return directory


def write_imagenet_layout(directory, images_by_kind, labels):
    for kind, images_by_severity in images_by_kind.items():
        for severity, images in enumerate(images_by_severity, start=1):
            write_class_directories(directory / kind / str(severity), images, labels)
    return directory
