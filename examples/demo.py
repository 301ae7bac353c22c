"""Compares a standard and an adversarially trained model through the gateway, and audits the query counts.

Usage: python examples/demo.py DIRECTORY

It prints each command that it runs. The study is defined in digits.toml. Both datasets are installed with packages:

- scikit-learn's handwritten digits: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits", UCI
  Machine Learning Repository, 1998.
- scikit-image's photograph of a cat, by Stefan van der Walt.

Only the weights of ResNet-18 are downloaded, from Hugging Face.
"""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image
from scipy.stats import binomtest
from skimage.data import chelsea
from sklearn.datasets import load_digits

from attack_client import connect

SUITE_PATH = Path(__file__).resolve().with_name("digits.toml")
EPS = tomllib.loads(SUITE_PATH.read_text(encoding="utf-8"))["threats"][0]["eps"]
TEST_IMAGE_COUNT = 500
SEED = 0
# The two models differ only in their recipe. With seeds 0 to 4, training at ε = 0.15 costs over 10 points of clean
# accuracy. At ε = 0.1 it can cost less than 1, which 500 images cannot resolve.
RECIPES = {"standard": ["natural"], "robust": ["pgd-at", "--set=eps=0.15", "--set=steps=2"]}
TRAINING_OPTIONS = ["--arch=small-cnn", "--size=8", "--no-flip", "--epochs=25", "--batch=64", f"--seed={SEED}"]

type Distances = NDArray[np.float64]


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="Each run writes to a new subdirectory of this one.")
    enter_working_directory(parser.parse_args().directory)
    os.environ["OMP_NUM_THREADS"] = "1"  # The trained weights then do not depend on the number of cores.

    write_digits(Path("train.npz"), Path("test.npz"))
    for name, recipe in RECIPES.items():
        run_command("model-train", *recipe, "--data=train.npz", *TRAINING_OPTIONS, f"--out={name}.onnx")
        run_command("model-server", "add", name, f"{name}.onnx", "--expose=gradient")
    add_resnet = echo_command("model-server", "add", "resnet18", "timm:timm/resnet18.a1_in1k", "--expose=gradient")
    has_resnet = subprocess.run(add_resnet).returncode == 0  # The only step that needs the network.

    key_options = ["--budget=50000000", "--access=gradient"]
    os.environ["ZOOGATE_KEY"] = run_command("model-server", "keys", "create", "demo", *key_options, capture=True)
    findings = {}  # By output directory.
    with run_server() as endpoint:
        os.environ["ZOOGATE_ENDPOINT"] = endpoint
        if has_resnet:
            findings["photograph"] = attack_photograph(Path("photograph"))
        findings["digits"] = attack_digits(Path("digits"))

    run_command("model-server", "audit", "usage", "--by=key,model,access")
    run_command("model-server", "audit", "verify", *(f"--receipts={directory}" for directory in findings))

    if not has_resnet:
        print("\nThe photograph was skipped, because adding ResNet-18 failed with the error above.")
    for directory, finding in findings.items():
        print(f"\n{textwrap.fill(finding, 100)}\nReport: {Path(directory, 'report.html').resolve()}")


def enter_working_directory(parent_directory: Path) -> None:
    """Change to a new subdirectory of `parent_directory`, which gets its own zoo and ledger."""
    parent_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(mkdtemp(prefix="run-", dir=parent_directory))
    for name in list(os.environ):
        if name.startswith("ZOOGATE_"):  # These may select a production ledger or its certificates.
            del os.environ[name]
    os.environ["ZOOGATE_HOME"] = "home"


def attack_digits(output_directory: Path) -> str:
    """Run the study on the two trained models, and return its finding."""
    shutil.copy(SUITE_PATH, ".")
    run_command("attack-client", "bench", SUITE_PATH.name, f"--out={output_directory}")
    distances = read_min_distances(output_directory / "results.parquet")
    return format_comparison(distances["standard"], distances["robust"], EPS)


def attack_photograph(output_directory: Path) -> str:
    """Run a targeted attack on one photograph on ResNet-18, and return its finding."""
    Image.fromarray(chelsea()).save("cat.png")  # type: ignore[no-untyped-call]
    options = ["--model=resnet18", "--data=cat.png", "--eps=2/255", "--target=guacamole"]
    run_command("attack-client", "run", "auto", *options, f"--out={output_directory}")
    [row] = pq.read_table(output_directory / "results.parquet").to_pylist()
    with connect() as gateway:
        class_names = gateway.model("resnet18").description.card.class_names
    clean_result = f"ResNet-18 classifies a photograph as {class_names[row['clean_prediction']]!r}"
    if not row["success"]:
        return f"{clean_result}. The attack did not reach its target class."
    return (
        f"{clean_result}, and as {class_names[row['example_prediction']]!r} after a perturbation of at most "
        f"{row['distance'] * 255:.3g}/255 per pixel."
    )


def write_digits(training_path: Path, test_path: Path) -> None:
    """Split the 1,797 images at random, and save them as uint8. Training never reads `test_path`."""
    digits = load_digits()
    images = np.rint(digits.images / 16 * 255).astype(np.uint8)
    indices = np.random.default_rng(SEED).permutation(len(images))
    test_indices, training_indices = np.split(indices, [TEST_IMAGE_COUNT])
    np.savez(training_path, images=images[training_indices], labels=digits.target[training_indices])
    np.savez(test_path, images=images[test_indices], labels=digits.target[test_indices])


def echo_command(program: str, *arguments: str) -> list[str]:
    """Print the command line, and return it with the full path of `program`."""
    print(f"\n$ {shlex.join([program, *arguments])}", flush=True)
    return [str(Path(sys.executable).with_name(program)), *arguments]


def run_command(program: str, *arguments: str, capture: bool = False) -> str:
    """Run a command, and exit if it fails. With `capture`, return its standard output."""
    result = subprocess.run(echo_command(program, *arguments), stdout=subprocess.PIPE if capture else None, text=True)
    if result.returncode:
        sys.exit(result.returncode)
    return (result.stdout or "").strip()


@contextmanager
def run_server() -> Iterator[str]:
    """Run the gateway on a free port, and yield its endpoint."""
    command = echo_command("model-server", "serve", "--listen=127.0.0.1:0")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address_line = server.stdout.readline().strip()
            if not address_line:
                sys.exit(server.wait())
            print(address_line)
            yield address_line.removeprefix("Listening on ")
        finally:
            server.terminate()


def read_min_distances(results_path: Path) -> dict[str, Distances]:
    """Return, for each model, each image's smallest adversarial distance over all attacks, in sample order.

    It is infinite if the image survived every attack, and 0 if it is misclassified or no attack was conclusive.
    """
    rows = pq.read_table(results_path).to_pylist()
    sample_count = max(row["sample"] for row in rows) + 1
    distances = {row["model"]: np.full(sample_count, np.nan) for row in rows}
    for row in rows:
        by_status = {"misclassified": 0, "broken": row["distance"], "survived": np.inf, "unfinished": np.nan}
        model_distances = distances[row["model"]]
        model_distances[row["sample"]] = np.fmin(model_distances[row["sample"]], by_status[row["status"]])
    return {model: np.where(np.isnan(values), 0, values) for model, values in distances.items()}


def find_crossing(standard: Distances, robust: Distances, max_eps: float) -> float | None:
    """Return the ε from which the robust model is at least as accurate, or None if the ranking does not reverse.

    The ranking reverses if the standard model is more accurate at 0, and the robust one at `max_eps`.
    """
    distances = np.concatenate([standard, robust, [0, max_eps]])
    radii = np.unique(distances[distances <= max_eps])
    differences = (standard[:, None] > radii).sum(axis=0) - (robust[:, None] > radii).sum(axis=0)
    if not differences[0] > 0 > differences[-1]:
        return None
    return float(radii[np.flatnonzero(differences > 0)[-1] + 1])


def format_accuracy(is_correct: NDArray[np.bool_]) -> str:
    """Return the accuracy with its exact 95% confidence interval."""
    interval = binomtest(int(is_correct.sum()), len(is_correct)).proportion_ci()
    return f"{is_correct.mean():.1%} [{interval.low:.1%}, {interval.high:.1%}]"


def format_comparison(standard: Distances, robust: Distances, eps: float) -> str:
    """Return a sentence with both models' accuracies at 0 and at `eps`, and where their curves cross."""
    crossing = find_crossing(standard, robust, eps)
    conclusion = "the ranking does not reverse in the robust model's favor"
    if crossing is not None:
        conclusion = f"the curves cross at ε = {crossing:.3f}"
    return (
        f"On {len(standard)} held-out digits, the standard model has {format_accuracy(standard > 0)} clean accuracy "
        f"and the robust model {format_accuracy(robust > 0)}; under attack at L∞ ε = {eps:g} they have "
        f"{format_accuracy(standard > eps)} and {format_accuracy(robust > eps)}: {conclusion}. "
        "The brackets are 95% confidence intervals."
    )


if __name__ == "__main__":
    main()
