"""The canonical graph's input is float32 N×C×H×W RGB in [0,1] for every source."""

import numpy as np
import onnx
import pytest
import torch

from model_server.runtime.torch_graph import convert_to_torch
from zoogate.errors import InvalidInput

LINEAR_BODY = "SCORE y = Identity(z)"
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


def to_channel_array(values):
    return np.array(values, np.float32).reshape(-1, 1, 1)


def test_the_canonical_graph_has_one_input_and_one_output(linear):
    canonical = linear.import_graph(linear.build_graph(LINEAR_BODY))
    graph = onnx.load_from_string(canonical.graph).graph
    assert [onnx.helper.printable_value_info(value) for value in (*graph.input, *graph.output)] == [
        "%images[FLOAT, Nx3x8x8]",
        "%logits[FLOAT, Nx4]",
    ]
    assert (canonical.card.shape, canonical.card.classes) == ((3, 8, 8), 4)
    assert canonical.assumptions == ("pixels in [0,1]", "no --mean or --std")
    onnx.checker.check_model(canonical.graph, full_check=True)


def test_a_canonical_graph_can_be_imported_again(linear):
    first = linear.import_graph(linear.build_graph(LINEAR_BODY), mean=MEAN)
    linear.assert_logits(
        linear.import_graph(onnx.load_from_string(first.graph)),
        linear.compute_logits(linear.images - to_channel_array(MEAN)),
    )


def test_nodes_may_be_out_of_order(linear):
    linear.assert_logits(
        linear.import_graph(linear.build_graph("y = Softmax(z) z = MatMul(flat, W) flat = Flatten(x)"))
    )


def test_nhwc_is_recognized(linear):
    canonical = linear.import_graph(linear.build_graph(LINEAR_BODY, inputs="float[N,8,8,3] x"))
    linear.assert_logits(canonical, linear.compute_logits(linear.images.transpose(0, 2, 3, 1)))
    assert "NHWC input" in canonical.assumptions


def test_mean_and_std_are_in_rgb_order_even_for_a_bgr_model(linear):
    canonical = linear.import_graph(linear.build_graph(LINEAR_BODY), mean=MEAN, std=STD, bgr=True)
    linear.assert_logits(
        canonical, linear.compute_logits(((linear.images - to_channel_array(MEAN)) / to_channel_array(STD))[:, ::-1])
    )


def test_options_reproduce_caffe_preprocessing(linear):
    canonical = linear.import_graph(
        linear.build_graph(LINEAR_BODY), mean=(123 / 255, 117 / 255, 104 / 255), pixel_max=255, bgr=True
    )
    linear.assert_logits(
        canonical, linear.compute_logits(linear.images[:, ::-1] * 255 - to_channel_array((104, 117, 123)))
    )


@pytest.mark.parametrize(("operator", "operand"), [("Div", 255.0), ("Mul", 1 / 255)])
def test_a_graph_that_scales_down_by_255_is_fed_bytes(linear, operator, operand):
    canonical = linear.import_graph(
        linear.build_graph(f"x = {operator}(raw, k) {LINEAR_BODY}", inputs="float[N,3,8,8] raw", k=operand)
    )
    linear.assert_logits(canonical)
    assert "pixels in [0,255]" in canonical.assumptions


def test_a_uint8_model_keeps_its_gradient(linear):
    body = f"moved = Transpose<perm=[0,3,1,2]>(raw) x = Cast<to=1>(moved) {LINEAR_BODY}"
    canonical = linear.import_graph(linear.build_graph(body, inputs="uint8[N,8,8,3] raw"))
    linear.assert_logits(canonical, linear.compute_logits() * 255)
    images = torch.tensor(linear.images, requires_grad=True)
    convert_to_torch(canonical.graph, "cpu")(images)[0, 1].backward()
    np.testing.assert_allclose(images.grad[0].flatten(), linear.make_weights()[:, 1] * 255, rtol=1e-5)


def test_bytes_that_are_cast_to_integers_are_rounded_whatever_the_order_of_attributes(linear):
    body = f"wide = Cast<saturate=1, to=7>(raw) x = Cast<to=1>(wide) {LINEAR_BODY}"
    graph = linear.build_graph(body, inputs="uint8[N,3,8,8] raw")
    graph.opset_import[0].version = 19  # The first with `saturate`.
    images = np.clip(linear.images - np.float32(0.3 / 255), 0, 1)
    linear.assert_logits(linear.import_graph(graph), linear.compute_logits() * 255, images=images)


@pytest.mark.parametrize(("type_name", "zero"), [("uint8", np.uint8(0)), ("int8", np.int8(-128))])
def test_bytes_for_a_quantized_model_are_rounded_not_truncated(linear, type_name, zero):
    body = f"x = DequantizeLinear(raw, step, zero) {LINEAR_BODY}"
    canonical = linear.import_graph(
        linear.build_graph(body, inputs=f"{type_name}[N,3,8,8] raw", step=1 / 255, zero=zero)
    )
    linear.assert_logits(canonical, images=np.clip(linear.images - np.float32(0.3 / 255), 0, 1))


@pytest.mark.parametrize(("type_name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats_become_float32(linear, type_name, dtype):
    weights = linear.make_weights().astype(dtype)
    canonical = linear.import_graph(
        linear.build_graph(LINEAR_BODY, inputs=f"{type_name}[N,3,8,8] x", outputs=f"{type_name}[N,4] y", W=weights)
    )
    linear.assert_logits(canonical, linear.images.reshape(5, -1) @ weights.astype(np.float32), tolerance=1e-5)


@pytest.mark.parametrize("axes", ["N,1,8,8", "N,8,8,1", "N,8,8", "1,8,8", "N,64"])
def test_a_single_channel_input_is_served_in_any_layout(linear, axes):
    canonical = linear.import_graph(
        linear.build_graph(LINEAR_BODY, inputs=f"float[{axes}] x", W=linear.make_weights(64))
    )
    gray_images = linear.images[:, :1]
    assert canonical.card.shape == (1, 8, 8)
    assert canonical.batchable
    linear.assert_logits(canonical, linear.compute_logits(gray_images), images=gray_images)


def test_a_dynamic_size_is_an_option_with_a_reported_default(linear):
    model = linear.build_graph(
        "x = GlobalAveragePool(raw) SCORE y = Identity(z)", inputs="float[N,3,H,W] raw", W=linear.make_weights(3)
    )
    assert "224×224 images" in linear.import_graph(model).assumptions
    canonical = linear.import_graph(model, size=(8, 8))
    linear.assert_logits(canonical, linear.compute_logits(linear.images.mean(axis=(2, 3))))


def test_a_default_size_that_does_not_fit_names_the_option(linear):
    with pytest.raises(InvalidInput, match=r"1×3×224×224.*--size") as raised:
        linear.import_graph(linear.build_graph(LINEAR_BODY, inputs="float[N,3,H,W] x"))
    assert raised.value.code == "inference_failed"


@pytest.mark.parametrize("opset", [6, 7, 9, 11])
def test_old_opsets_may_list_weights_as_inputs(linear, opset):
    model = linear.build_graph(
        "SCORE y = Softmax(z)", inputs="float[1,3,8,8] x, float[192,4] W", outputs="float[1,4] y", opset=opset
    )
    model.ir_version = 3
    canonical = linear.import_graph(model)
    linear.assert_logits(canonical)
    assert canonical.batchable


@pytest.mark.parametrize(
    ("inputs", "options", "code"),
    [
        ("float[N,3,8,8] x", {"size": (9, 9)}, "input_shape_mismatch"),
        ("float[N,3,8,8] x", {"layout": "nhwc"}, "input_shape_mismatch"),
        ("float[N,3,8,8] x", {"channels": 1}, "input_shape_mismatch"),
        ("float[N,1,8,8] x", {"mean": MEAN}, "option_not_applicable"),
        ("uint8[N,3,8,8] x", {"mean": MEAN}, "option_not_applicable"),
        ("int64[N,128] x", {}, "not_a_classifier"),
        ("float[N,3,8,8] x, float[N,8] mask", {}, "not_a_classifier"),
        ("float[N,13] x", {}, "not_a_classifier"),
        ("float[N,3,16,8,8] x", {}, "not_a_classifier"),
    ],
)
def test_inputs_that_cannot_be_served_are_rejected(linear, inputs, options, code):
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(linear.build_graph(LINEAR_BODY, inputs=inputs), **options)
    assert raised.value.code == code
