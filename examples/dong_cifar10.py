"""Trains the CIFAR-10 models of Dong et al. (2020), and runs the suite `dong-cifar10` on them. It is resumable.

Seven models are trained; the eighth, JPEG, is a defense around the first.
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from model_training.config import TrainingConfig
from model_training.training import train_and_export
from zoogate.cli import create_app, run_app

# The recipe and the architecture of each model, by its name in the suite.
MODELS = {
    "res56": ("natural", "resnet56"),
    "pgd-at": ("pgd-at", "wrn-34-10"),
    "deep-defense": ("deep-defense", "small-cnn"),
    "trades": ("trades", "wrn-34-10"),
    "convex": ("convex", "small-cnn"),
    "rse": ("rse", "timm:vgg16_bn"),
    "adp": ("adp", "resnet110"),
}

app = create_app("")


@app.command()
def main(
    train: Annotated[list[Path], Option(help="The training images. Repeatable.")],
    test: Annotated[Path, Option(help="The test images.")],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")],
    tiny: Annotated[bool, Option("--tiny", help="A smoke test with small networks, one epoch and one attack.")] = False,
) -> None:
    for name, (recipe, architecture) in MODELS.items():
        output_path = out / "weights" / f"{name}.onnx"
        if tiny:
            config = TrainingConfig(recipe, train, "small-cnn", output_path, epochs=1, limit=40, size=8)
        else:
            config = TrainingConfig(recipe, train, architecture, output_path, size=32)
        print(train_and_export(config), flush=True)
    options = ["--local", f"--weights={out / 'weights'}", f"--data={test}", f"--out={out / 'study'}"]
    options += ["--limit=2", "--attack=deepfool", "--allow-chance"] if tiny else ["--workers=4"]
    sys.exit(subprocess.run([sys.executable, "-m", "attack_client", "bench", "dong-cifar10", *options]).returncode)


if __name__ == "__main__":
    run_app(app, "dong_cifar10.py")
