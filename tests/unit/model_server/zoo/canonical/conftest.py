from pathlib import Path

import numpy as np
import onnx
import pytest

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model


class LinearClassifier:
    """Builds ONNX graphs around a linear classifier of 8×8 images, whose logits NumPy computes independently."""

    def __init__(self, directory: Path):
        self.path = directory / "model.onnx"
        self.images = (np.random.default_rng(1).integers(0, 256, (5, 3, 8, 8)) / 255).astype(np.float32)

    @staticmethod
    def make_weights(feature_count=192, class_count=4):
        return np.random.default_rng(2).normal(0, 0.2, (feature_count, class_count)).astype(np.float32)

    def compute_logits(self, pixels=None, class_count=4):
        features = (self.images if pixels is None else pixels).reshape(len(self.images), -1)
        return features @ self.make_weights(features.shape[1], class_count)

    def build_graph(self, body, inputs="float[N,3,8,8] x", outputs="float[N,4] y", opset=17, **constants):
        """`body` is in ONNX's text form. `W` is the classifier's matrix, and `SCORE` applies it to `x`, giving `z`."""
        body = body.replace("SCORE", "flat = Flatten(x)\n z = MatMul(flat, W)\n")
        header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 2]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
        for name, value in ({"W": self.make_weights()} | constants).items():
            value = np.float32(value) if type(value) is float else value
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return model

    def import_graph(self, model, **options):
        onnx.save(model, self.path)
        return import_model(str(self.path), ImportOptions(**options))

    def run_canonical(self, canonical, images=None):
        images = self.images if images is None else images
        session = open_session(canonical.graph)
        batches = [images] if canonical.batchable else images[:, None]
        return np.concatenate([session.run(["logits"], {"images": batch})[0] for batch in batches])

    def assert_logits(self, canonical, expected=None, images=None, tolerance=1e-4):
        expected = self.compute_logits() if expected is None else expected
        actual = self.run_canonical(canonical, images)
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture
def linear(tmp_path):
    return LinearClassifier(tmp_path)
