"""ONNX Runtime with the settings that are fastest in zoogate's server for a small model."""

from collections.abc import Callable
from typing import Any

import onnxruntime as ort


def load_model(graph_path: str) -> Callable[[Any], Any]:
    """Return the function from images to logits of the graph at `graph_path`, on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]
