"""Published ONNX files, external data, and files that are not models."""

import numpy as np
import onnx
import pytest
import torch

from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import NoGradientError, convert_to_torch
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model
from zoogate.errors import InvalidInput

CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
OPTIONS_BY_MODEL = {
    "keras_cnn_nhwc_softmax": ImportOptions(),
    "resnet_2b_batch1": ImportOptions(mean=CIFAR_MEAN, std=(0.2471, 0.2435, 0.2616)),
    "mobilenetv2_int8": ImportOptions(mean=CIFAR_MEAN, std=(0.2023, 0.1994, 0.2010)),
}


@pytest.fixture
def model():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float[N,3,8,8] x) => (float[N,4] y) { flat = Flatten(x) y = MatMul(flat, W) }"""
    )
    weights = np.random.default_rng(0).normal(size=(192, 4)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "W"))
    return model


def import_published_model(test_data, name):
    return import_model(str(test_data / "models" / "foreign" / f"{name}.onnx"), OPTIONS_BY_MODEL[name])


@pytest.mark.parametrize("name", ["keras_cnn_nhwc_softmax", "resnet_2b_batch1"])
def test_published_models_gradients_match_finite_differences(test_data, name):
    graph = import_published_model(test_data, name).graph
    pixels = np.load(test_data / "cifar10/test.npz")["images"][:16].transpose(0, 3, 1, 2).astype(np.float32) / 255
    images = torch.tensor(pixels, requires_grad=True)
    convert_to_torch(graph, "cpu")(images)[:, 3].sum().backward()
    gradient_norms = images.grad.flatten(1).norm(dim=1)
    step_size = 2e-3
    step = (step_size * images.grad / gradient_norms.reshape(-1, 1, 1, 1)).numpy()
    forward, backward = (open_session(graph).run(None, {"images": pixels + sign * step})[0] for sign in (1, -1))
    np.testing.assert_allclose((forward - backward)[:, 3] / (2 * step_size), gradient_norms, rtol=0.03)


def test_the_int8_file_has_no_gradient(test_data):
    with pytest.raises(NoGradientError, match=r"quanti[sz]ed"):
        convert_to_torch(import_published_model(test_data, "mobilenetv2_int8").graph, "cpu")


def test_external_weights_and_metadata_do_not_change_the_graph(model, tmp_path):
    onnx.save(model, tmp_path / "whole.onnx")
    model.doc_string = model.graph.node[0].doc_string = 'File "train.py", line 3'
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="weights.bin")
    whole, split = (import_model(str(tmp_path / name), ImportOptions()) for name in ("whole.onnx", "split.onnx"))
    assert (tmp_path / "weights.bin").stat().st_size == 192 * 4 * 4
    assert split.graph == whole.graph


@pytest.mark.parametrize(
    ("location", "code"),
    [
        ("../weights.bin", "external_data_outside_directory"),
        ("link.bin", "external_data_outside_directory"),
        ("weights.bin", "external_data_not_found"),
    ],
)
def test_external_weights_must_be_in_the_models_directory(model, tmp_path, location, code):
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    directory = tmp_path / "inner"
    directory.mkdir()
    (directory / "link.bin").symlink_to(tmp_path / "weights.bin")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidInput) as raised:
        import_model(str(directory / "model.onnx"), ImportOptions())
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\xff" * 64, "not a valid ONNX file"),
        (b"\x08\x07", "no ONNX graph"),
    ],
)
def test_files_that_are_not_models_are_rejected(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidInput, match=message) as raised:
        import_model(str(tmp_path / "model.onnx"), ImportOptions())
    assert raised.value.code == "invalid_model_file"


def test_a_file_over_2_gb_is_rejected_unread(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InvalidInput) as raised:
        import_model(str(tmp_path / "model.onnx"), ImportOptions())
    assert raised.value.code == "model_too_large"
