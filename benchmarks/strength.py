"""The success rate of the attacks against defenses, at 224×224, and in the settings of published results."""

from pathlib import Path

import numpy as np

from attack_client.attacks import ATTACKS
from attack_client.data import open_dataset
from attack_client.engine.contract import Surrogates
from attack_client.engine.norms import format_distance
from benchmarks.harness import Harness, Rows, count_broken, count_robust, matches_filter, print_header, print_row
from benchmarks.peers.jobs import get_cifar10_test_path, get_data_directory

# The attacks, the norm, ε, and the image count, which is lower for attacks that need thousands of queries.
_IMAGENET_RUNS = (
    ("auto fgsm bim pgd mim apgd fmn", "linf", "2/255", 20),
    ("deepfool cw", "l2", "0.5", 20),
    ("ead", "l1", "100", 20),
    ("dim ti bsr", "linf", "16/255", 20),
    ("auto-score square guided rays", "linf", "0.05", 20),
    ("nes spsa nattack", "linf", "0.05", 10),
    ("auto-label cgba", "l2", "15", 20),
    ("zoo evolutionary", "l2", "15", 10),
    ("boundary", "l2", "50", 10),
)
# The attack, the norm, a query count for which Debedenetti et al. (2023) report a distance, and the image count.
_PUBLISHED_IMAGENET_RUNS = (("rays", "linf", 280, 20), ("cgba", "l2", 430, 10), ("evolutionary", "l2", 430, 10))


def measure_defenses(harness: Harness, row_filter: str) -> None:
    """Attack defended models on 100 images at L∞ 8/255."""
    print_header("model", "attack", "clean correct", "not broken")
    runs: list[tuple[str, str, str, dict[str, int]]] = []
    for defense in ("jpeg", "jpeg:backward=exact", "bit-depth", "bit-depth:backward=exact"):
        runs.append(("resnet56_natural", defense, "pgd", {}))
    runs += [("resnet56_natural", "resize-pad", "pgd", {"draws": draw_count}) for draw_count in (20, 1)]
    for defense in ("noise", "aaa", "aaa:curve=linear"):
        runs += [("resnet20_natural", defense, attack, {"queries": 500}) for attack in ("square", "auto-score")]
    for model, defense, attack, options in runs:
        if row_filter not in defense:
            continue
        served_name = harness.serve_model(model, defense)
        rows = harness.run_attack(attack, served_name, get_cifar10_test_path(), limit=100, eps=8 / 255, **options)
        arguments = " ".join([attack, *(f"--{name} {value}" for name, value in options.items())])
        print_row(f"`{model}` with `{defense}`", f"`{arguments}`", _count_clean_correct(rows), count_robust(rows))


def measure_published_cifar10(harness: Harness, row_filter: str) -> None:
    """Print how many of 50 images survive NES, SPSA and NATTACK.

    Dong et al. (2020), Table 3, report 0.0% accuracy for these attacks on ResNet-56 at L∞ 8/255.
    """
    print_header("attack", "clean correct, of 50", "not broken")
    model = harness.serve_model("resnet56_natural")
    for attack in ("nes", "spsa", "nattack"):
        if matches_filter(attack, row_filter):
            rows = harness.run_attack(attack, model, get_cifar10_test_path(), limit=50, eps=8 / 255)
            print_row(f"`{attack}`", _count_clean_correct(rows), count_robust(rows))


def measure_published_imagenet(harness: Harness, row_filter: str) -> None:
    """Print the median distance of each label attack on ResNet-50, at a published query count."""
    print_header("attack", "queries", "images", "median distance")
    data = _save_correct_imagenet_images(harness, "resnet50-v1")
    for attack, norm, max_queries, image_count in _PUBLISHED_IMAGENET_RUNS:
        if matches_filter(attack, row_filter):
            rows = harness.run_attack(attack, "resnet50-v1", data, norm=norm, queries=max_queries, limit=image_count)
            median_distance = float(np.median([row["distance"] or np.inf for row in rows]))
            print_row(f"`{attack}`", max_queries, image_count, format_distance(median_distance, norm))


def measure_imagenet(harness: Harness, row_filter: str) -> None:
    """Run the attacks with their default settings on ResNet-18."""
    print_header("attack", "ε", "images", "broken", "median queries")
    data = _save_correct_imagenet_images(harness, "resnet18")
    for attacks, norm, eps, image_count in _IMAGENET_RUNS:
        for attack in attacks.split():
            if not matches_filter(attack, row_filter):
                continue
            surrogates = [harness.serve_model("resnet50")] if ATTACKS[attack].surrogates == Surrogates.REQUIRED else []
            options = {"norm": norm, "eps": eps, "limit": image_count, "queries": 2000, "surrogates": surrogates}
            rows = harness.run_attack(attack, "resnet18", data, **options)
            title = f"`{attack}` from ResNet-50" if surrogates else f"`{attack}`"
            median_queries = np.median([row["queries"] for row in rows])
            print_row(title, f"{norm} {eps}", image_count, count_broken(rows), f"{median_queries:g}")


def _count_clean_correct(rows: Rows) -> int:
    return sum(row["clean_correct"] for row in rows)


def _save_correct_imagenet_images(harness: Harness, model_name: str) -> Path:
    """Save the first 20 ImageNet images that the model classifies correctly, and return the file's path."""
    model = harness.grpc_gateway.model(harness.serve_model(model_name))
    dataset = open_dataset(get_data_directory() / "imagenet", model.description.card)
    assert dataset.labels is not None
    images = np.stack([dataset.read_image(index) for index in range(30)])
    labels = dataset.labels[:30]
    correct_indices = np.flatnonzero(model.labels(images) == labels)[:20]
    return harness.save_dataset(images[correct_indices], labels[correct_indices])
