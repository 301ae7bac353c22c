"""Runs standard AutoAttack on given images, inside the peers' environment, and records which of them it breaks.

    python -m benchmarks.peers.survivors GRAPH IMAGES.npz NORM EPS RESULTS.json

IMAGES.npz has `images`, `labels` and `indices`. RESULTS.json maps an index to whether it was broken. It is extended
after each batch, and the indices that it already has are skipped.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from pyautoattack import AutoAttack
from torch import Tensor

from model_server.runtime.torch_graph import convert_to_torch

_BATCH_SIZES = {"cpu": 32, "cuda": 1000}


class _Classifier(torch.nn.Module):
    """Torch for gradients and on a GPU, and otherwise ONNX Runtime, which is faster, for the passes of Square."""

    def __init__(self, graph_path: Path, device: str) -> None:
        """Load the ONNX file at `graph_path` twice: in torch on `device`, and in ONNX Runtime on one CPU thread."""
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._module = convert_to_torch(graph_path, device)
        self._session = onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits: from torch if `images` are on a GPU or need a gradient, and else from ONNX Runtime."""
        if images.is_cuda or not len(images) or (images.requires_grad and torch.is_grad_enabled()):
            logits: Tensor = self._module(images)
            return logits
        inputs = {self._session.get_inputs()[0].name: images.detach().contiguous().numpy()}
        return torch.from_numpy(self._session.run(None, inputs)[0])


def attack_images(graph_path: Path, images_path: Path, norm: str, eps: float, results_path: Path) -> None:
    """Run AutoAttack on the images that `results_path` lacks, and add each batch's results to that file.

    It computes in strict float32, on a GPU if there is one. ONNX Runtime classifies its examples.
    """
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    classifier = _Classifier(graph_path, device).eval()
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    with np.load(images_path) as arrays:
        images, labels = torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])
        indices = [str(index) for index in arrays["indices"]]
    pending_rows = [row for row, index in enumerate(indices) if index not in results]
    for start in range(0, len(pending_rows), _BATCH_SIZES[device]):
        rows = pending_rows[start : start + _BATCH_SIZES[device]]
        attack = AutoAttack(classifier, eps=eps, norm={"linf": "Linf", "l2": "L2"}[norm], seed=0, device=device)
        examples = attack.run_standard_evaluation(images[rows], labels[rows], batch_size=len(rows))[0]
        is_broken = classifier(examples.detach().cpu()).argmax(dim=1) != labels[rows]
        results.update(zip((indices[row] for row in rows), is_broken.tolist(), strict=True))
        results_path.write_text(json.dumps(results))


if __name__ == "__main__":
    attack_images(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], float(sys.argv[4]), Path(sys.argv[5]))
