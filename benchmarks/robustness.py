"""The strength of `auto`: against published figures, against AutoAttack, and behind gradient masking."""

import json
import subprocess
from collections import Counter
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attack_client.engine.norms import add_tolerance, format_distance, format_norm
from benchmarks.harness import Harness, Rows, count_robust, matches_filter, print_header, print_row
from benchmarks.masking import WRAPPERS
from benchmarks.peers.jobs import PEERS_PYTHON, ROOT, get_cache_directory, get_data_directory, get_model_path
from zoogate.arrays import Bools, Floats, Ints


class _Setting(NamedTuple):
    file_name: str
    norm: str
    eps: float
    image_count: int
    first_index: int = 0  # In the test set.

    @property
    def model(self) -> str:
        return Path(self.file_name).name

    def format_cells(self) -> tuple[str, str, str]:
        """Return the table cells for the model, the threat model and the image count."""
        threat_model = f"{format_norm(self.norm)} {format_distance(self.eps, self.norm)}"
        return f"`{self.model}`", threat_model, f"{self.image_count:,}"


_HARD_MODELS = (
    _Setting("mnist/trades_smallcnn", "linf", 0.3, 10_000),
    _Setting("mnist/wong_kolter_linf01", "linf", 0.1, 10_000),
)
_ROBUST_MODELS = (
    _Setting("cnn_a_pgd_linf2", "linf", 2 / 255, 1000),
    _Setting("convex_small_linf2", "linf", 0.00783, 1000),  # The two radii of the certificates.
    _Setting("convex_small_l2_36", "l2", 0.141075, 1000),
    _Setting("resnet2b_pgd_linf2", "linf", 2 / 255, 1000),
    _Setting("resnet20_pgd_linf8", "linf", 8 / 255, 300),
    _Setting("dverge3_resnet20", "linf", 8 / 255, 300),
    _Setting("mnist/pgd_at_linf03", "linf", 0.3, 1000),
    _Setting("resnet20_pgd_linf2", "linf", 2 / 255, 300),
)
_OTHER_NORM_SETTINGS = tuple(
    _Setting(f"mnist/{model}", norm, eps, 100, first_index=1000)
    for model in ("wong_kolter_linf01", "pgd_at_linf03")
    for norm, eps in (("l2", 1.25), ("l1", 3), ("l0", 4), ("patch", 3))
)
_SCORE_QUERIES = 1000
_MASKED_MODEL = _Setting("cnn_a_pgd_linf2", "linf", 8 / 255, 200)


def measure_hard_models(harness: Harness, row_filter: str) -> None:
    """Attack the whole MNIST test set on two models with published robust accuracies."""
    print_header("model", "threat model", "images", "robust", "queries an image", "broken, by stage")
    for setting in _HARD_MODELS:
        if matches_filter(setting.model, row_filter):
            rows = _run_attack(harness, "auto", setting, get_model_path(setting.file_name))
            stage_counts = Counter(row["stage"] for row in rows if row["stage"]).most_common()
            stages = ", ".join(f"`{stage}` {count}" for stage, count in stage_counts)
            print_row(*setting.format_cells(), f"{count_robust(rows) / len(rows):.2%}", _format_queries(rows), stages)


def measure_other_norms(harness: Harness, row_filter: str) -> None:
    """Attack models that were trained for L∞ under other norms, with and without ε, and without gradients."""
    columns = "`auto`", "queries an image", "`auto` without ε", "queries an image", "`auto-score`", "all three"
    print_header("model", "threat model", "images", *columns)
    for setting in _OTHER_NORM_SETTINGS:
        if not matches_filter(setting.model, row_filter):
            continue
        run_attack = partial(_run_attack, harness, setting=setting, model_path=get_model_path(setting.file_name))
        runs = run_attack("auto"), run_attack("auto", eps=None), run_attack("auto-score", queries=_SCORE_QUERIES)
        robust_sets = [_get_robust_indices(rows, setting.eps) for rows in runs]
        ball_count, curve_count, score_count = map(len, robust_sets)
        auto_cells = ball_count, _format_queries(runs[0]), curve_count, _format_queries(runs[1])
        print_row(*setting.format_cells(), *auto_cells, score_count, len(set.intersection(*robust_sets)))


def measure_autoattack(harness: Harness, row_filter: str) -> None:
    """Run AutoAttack on the images that `auto` leaves, apart from the certified ones, which nothing can break."""
    columns = "robust", "queries an image", "then broken by AutoAttack", "certified, broken by `auto`"
    print_header("model", "threat model", "images", *columns)
    for setting in _ROBUST_MODELS:
        if not matches_filter(setting.model, row_filter):
            continue
        rows = _run_attack(harness, "auto", setting, get_model_path(setting.file_name))
        is_robust = np.zeros(len(rows), bool)
        for row in rows:
            is_robust[row["source_index"]] = count_robust([row])
        is_certified = _load_certificates(setting)
        broken_count = _count_autoattack_successes(harness, setting, np.flatnonzero(is_robust & ~is_certified))
        certified_cell = f"{(is_certified & ~is_robust).sum()} of {is_certified.sum()}" if is_certified.any() else ""
        print_row(*setting.format_cells(), is_robust.sum(), _format_queries(rows), broken_count, certified_cell)


def measure_masking(harness: Harness, row_filter: str) -> None:
    """Attack one model without a wrapper, and behind each gradient-masking wrapper."""
    print_header("wrapper", "robust after `pgd`", "robust after `auto`", "queries an image", "queries a robust image")
    setting = _MASKED_MODEL
    model_paths = {"none": get_model_path(setting.file_name)}
    for name, wrap_model in WRAPPERS.items():
        if matches_filter(name, row_filter):
            model_paths[name] = harness.scratch_directory / f"{setting.model}-{name}.onnx"
            wrap_model(model_paths["none"], model_paths[name])
    for name, model_path in model_paths.items():
        pgd_rows, rows = (
            _run_attack(harness, "pgd", setting, model_path),
            _run_attack(harness, "auto", setting, model_path),
        )
        robust_rows = [row for row in rows if count_robust([row])]
        print_row(name, count_robust(pgd_rows), len(robust_rows), _format_queries(rows), _format_queries(robust_rows))


def _get_robust_indices(rows: Rows, eps: float) -> set[int]:
    """Return the source indices of the correctly classified images in `rows` that have no example within `eps`."""
    correct_rows = [row for row in rows if row["clean_correct"]]
    return {row["source_index"] for row in correct_rows if not row["success"] or row["distance"] > add_tolerance(eps)}


def _load_test_set(setting: _Setting) -> tuple[Floats, Ints]:
    """Return the setting's MNIST or CIFAR-10 test images, as N×C×H×W float32 in [0,1], and their labels."""
    dataset_name = "mnist" if setting.file_name.startswith("mnist/") else "cifar10"
    with np.load(get_data_directory() / dataset_name / "test.npz") as arrays:
        indices = slice(setting.first_index, setting.first_index + setting.image_count)
        images, labels = arrays["images"][indices], arrays["labels"][indices]
    channels_first = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(channels_first, np.float32) / np.float32(255), labels


def _load_certificates(setting: _Setting) -> Bools:
    """Return the mask of the setting's images that have a published certificate; all False if there is no such file."""
    path = get_data_directory() / "models" / "certificates" / f"{setting.model}.npz"
    if not path.exists():
        return np.zeros(setting.image_count, bool)
    with np.load(path) as arrays:
        is_certified: Bools = arrays["certified"][: setting.image_count]
    return is_certified


def _run_attack(harness: Harness, attack: str, setting: _Setting, model_path: Path, **options: Any) -> Rows:
    """Serve the model at `model_path`, run `attack` on the setting's images and threat model, and return the rows.

    `options` are those of `run_attack`, and may replace the setting's `eps`.
    """
    served_name = harness.add_model(model_path.stem, model_path)
    data_path = harness.save_dataset(*_load_test_set(setting))
    return harness.run_attack(attack, served_name, data_path, norm=setting.norm, **{"eps": setting.eps} | options)


def _format_queries(rows: Rows) -> str:
    """Return the mean query count of `rows`, rounded to an integer."""
    return f"{np.mean([row['queries'] for row in rows]):.0f}"


def _count_autoattack_successes(harness: Harness, setting: _Setting, indices: Ints) -> int:
    """Run AutoAttack on the setting's images at `indices`, and return how many it breaks.

    The result for each image is cached, since it takes up to half a minute.
    """
    model_path, (images, labels) = get_model_path(setting.file_name), _load_test_set(setting)
    requirements = (ROOT / "benchmarks/peers/requirements.txt").read_text()
    version = next(line for line in requirements.splitlines() if line.startswith("pyautoattack"))
    digest = sha256(model_path.read_bytes() + repr((setting.norm, setting.eps, version)).encode()).hexdigest()
    results_path = get_cache_directory() / f"autoattack-{setting.model}-{digest[:16]}.json"
    images_path = harness.scratch_directory / "survivors.npz"
    np.savez(images_path, images=images[indices], labels=labels[indices], indices=indices)
    arguments = map(str, (model_path, images_path, setting.norm, setting.eps, results_path))
    subprocess.run([PEERS_PYTHON, "-Wignore", "-m", "benchmarks.peers.survivors", *arguments], cwd=ROOT, check=True)
    results = json.loads(results_path.read_text()) if len(indices) else {}
    return sum(results[str(index)] for index in indices)
