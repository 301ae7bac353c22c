"""`evaluate` on torch modules: its time beside the gateway's and AutoAttack's, and its strength behind masking."""

from functools import partial
from statistics import median

import numpy as np
import torch

from attack_client import evaluate
from attack_client.evaluation.models import Model
from attack_client.remote.gateway import Gateway
from benchmarks.harness import Harness, Rows, count_robust, matches_filter, print_header, print_row
from benchmarks.intervals import compute_ratio_interval
from benchmarks.masking import WRAPPERS
from benchmarks.peers.jobs import PeerJob, get_cifar10_test_path, get_model_path, get_served_graph_path
from benchmarks.timing import measure_rounds, measure_seconds
from model_server.runtime.torch_graph import convert_to_torch
from zoogate.arrays import Floats, Ints

# The model, ε × 255, the image count, and whether AutoAttack runs too.
_WORKLOADS = (
    ("resnet20_pgd_linf8", 8, 40, False),
    ("resnet20_pgd_linf8", 8, 200, False),
    ("cnn_a_pgd_linf2", 2, 16, True),
)
_MASKED_MODEL, _MASKED_EPS, _MASKED_IMAGE_COUNT = "cnn_a_pgd_linf2", 8 / 255, 200  # As in the table `masking`.


def measure_evaluate(harness: Harness, row_filter: str) -> None:
    """Time `evaluate` on a module, a served model and a source. The module is what the server and the peers run."""
    time_columns = "module, s", "running gateway, s", "module's speedup", "new gateway, s", "AutoAttack, s"
    print_header("model", "ε", "images", *time_columns, "robust: module, gateway, AutoAttack", "same images")
    for name, eps_levels, image_count, has_peer in _WORKLOADS:
        if not matches_filter(name, row_filter):
            continue
        eps, served_name = eps_levels / 255, harness.serve_model(name)
        images, labels = _load_test_images(image_count)
        peer_seconds = peer_robust_count = "not run"
        if has_peer:
            peer = harness.run_peer(PeerJob("autoattack", name, "linf", image_count, (eps,), is_timed=True))
            images, labels = peer.images, peer.labels
            peer_seconds, peer_robust_count = f"{peer.seconds:.2f}", str(np.isinf(peer.distances).sum())
        module = convert_to_torch(get_served_graph_path(served_name), "cpu")
        evaluate_model = partial(_evaluate_model, images=images, labels=labels, eps=eps)
        run_in_process = partial(evaluate_model, module)
        run_on_gateway = partial(evaluate_model, served_name, gateway=harness.shared_memory_gateway)
        rows, gateway_rows = run_in_process(), run_on_gateway()  # These are also the warm-up.
        module_seconds, gateway_seconds = measure_rounds(
            partial(measure_seconds, run_in_process), partial(measure_seconds, run_on_gateway), round_count=5
        )
        new_gateway_seconds = measure_seconds(partial(evaluate_model, get_model_path(name)))
        is_same = _list_broken_images(rows) == _list_broken_images(gateway_rows)
        print_row(
            name,
            f"{eps_levels}/255",
            image_count,
            f"{median(module_seconds):.2f}",
            f"{median(gateway_seconds):.2f}",
            compute_ratio_interval(gateway_seconds, module_seconds),
            f"{new_gateway_seconds:.2f}",
            peer_seconds,
            f"{count_robust(rows)}, {count_robust(gateway_rows)}, {peer_robust_count}",
            "yes" if is_same else "no",
        )


def measure_evaluate_masking(harness: Harness, row_filter: str) -> None:
    """Attack one model as a module, without a wrapper and behind each gradient-masking wrapper."""
    print_header("wrapper", "robust after `auto`", "queries an image")
    images, labels = _load_test_images(_MASKED_IMAGE_COUNT)
    for name in ("none", *WRAPPERS):
        if not matches_filter(name, row_filter):
            continue
        model_path = get_model_path(_MASKED_MODEL)
        if name in WRAPPERS:
            model_path = harness.scratch_directory / f"{name}.onnx"
            WRAPPERS[name](get_model_path(_MASKED_MODEL), model_path)
        rows = _evaluate_model(convert_to_torch(model_path, "cpu"), images, labels, _MASKED_EPS)
        print_row(name, count_robust(rows), round(np.mean([row["queries"] for row in rows])))


def _evaluate_model(model: Model, images: Floats, labels: Ints, eps: float, gateway: Gateway | None = None) -> Rows:
    """Return the result rows of `evaluate` on `model` at `eps`, as dictionaries."""
    result = evaluate(model, torch.from_numpy(images), labels, eps=eps, gateway=gateway, verbose=False)
    rows: Rows = result.rows.to_pylist()
    return rows


def _list_broken_images(rows: Rows) -> list[int]:
    """Return the sorted dataset indices of the images in `rows` that were broken."""
    return sorted(row["source_index"] for row in rows if row["status"] == "broken")


def _load_test_images(image_count: int) -> tuple[Floats, Ints]:
    """Return the first `image_count` CIFAR-10 test images, as N×C×H×W float32 in [0,1], and their labels."""
    with np.load(get_cifar10_test_path()) as arrays:
        images, labels = arrays["images"][:image_count], arrays["labels"][:image_count]
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32) / np.float32(255), labels
