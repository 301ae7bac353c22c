"""The served model follows the file's label output, class ids, input metadata and legacy operators."""

import numpy as np
import onnx
import pytest
from scipy.special import expit, softmax

from model_server.runtime.backends.onnxruntime import open_session
from zoogate.errors import InvalidInput

LABEL_AND_SCORES = "int64[N] label, float[N,4] y"
ARGMAX = "ArgMax<axis=1, keepdims=0>"


def run_source_graph(model, pixels):
    return open_session(model.SerializeToString()).run(None, {"x": pixels})


@pytest.mark.parametrize(
    "tail",
    [
        f"label = {ARGMAX}(z) y = Softmax(z)",
        f"label = {ARGMAX}(z) y = Neg(z)",
        f"index = {ARGMAX}(z) label = Gather(ids, index) y = Identity(z)",
    ],
)
def test_served_labels_equal_the_label_output(linear, tail):
    model = linear.build_graph(f"SCORE {tail}", outputs=LABEL_AND_SCORES, ids=[2, 3, 1, 0])
    np.testing.assert_array_equal(
        linear.run_canonical(linear.import_graph(model)).argmax(1), run_source_graph(model, linear.images)[0]
    )


@pytest.mark.parametrize(
    ("tail", "outputs", "code"),
    [
        (f"b = Add(z, prior) label = {ARGMAX}(b) y = Identity(z)", LABEL_AND_SCORES, "label_output_mismatch"),
        ("y, indices = TopK(z, k)", "float[N,3] y, int64[N,3] indices", "label_output_mismatch"),
        (f"index = {ARGMAX}(z) label = Gather(ids, index) y = Identity(z)", LABEL_AND_SCORES, "class_names_required"),
    ],
)
def test_labels_that_the_scores_cannot_give_are_rejected(linear, tail, outputs, code):
    model = linear.build_graph(
        f"SCORE {tail}", outputs=outputs, prior=np.float32([0, 0.02, 0.04, 0.06]), k=[3], ids=[1, 2, 3, 4]
    )
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(model)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("metadata", "options", "preprocess"),
    [
        (
            {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"},
            {},
            lambda x: x[:, ::-1] * 255,
        ),
        ({"image.bitmappixelformat": "RGB8", "Image.NominalPixelRange": "Normalized_1_1"}, {}, lambda x: 2 * x - 1),
        ({"Image.BitmapPixelFormat": "Bgr8"}, {"bgr": False, "pixel_max": 1}, lambda x: x),
        ({"mean": "[127.5, 127.5, 127.5]", "std": "63.75"}, {}, lambda x: (x - 0.5) / 0.25),
    ],
)
def test_declared_pixels_are_fed(linear, metadata, options, preprocess):
    model = linear.build_graph("SCORE y = Identity(z)")
    onnx.helper.set_model_props(model, metadata)
    linear.assert_logits(linear.import_graph(model, **options), linear.compute_logits(preprocess(linear.images)))


def test_class_names_come_from_a_label_encoder(linear):
    encoder = 'ai.onnx.ml.LabelEncoder<keys_int64s=[1, 0, 2, 3], values_strings=["b", "a", "c", "d"]>'
    body = f"SCORE index = {ARGMAX}(z) label = {encoder}(index) y = Identity(z)"
    assert linear.import_graph(
        linear.build_graph(body, outputs="string[N] label, float[N,4] y")
    ).card.class_names == tuple("abcd")


def test_a_declared_size_fills_dynamic_axes(linear):
    model = linear.build_graph("SCORE y = Identity(z)", inputs="float[N,3,H,W] x")
    onnx.helper.set_model_props(model, {"imgsz": "[4, 16]"})
    assert linear.import_graph(model).card.shape == (3, 4, 16)


def test_an_unsupported_declaration_is_rejected(linear):
    model = linear.build_graph("SCORE y = Identity(z)")
    onnx.helper.set_model_props(model, {"Image.NominalPixelRange": "NominalRange_16_235"})
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(model)
    assert raised.value.code == "unsupported_metadata"
    assert raised.value.parameter == "Image.NominalPixelRange"


def get_operators(canonical):
    return {node.op_type for node in onnx.load_from_string(canonical.graph).graph.node}


@pytest.mark.parametrize(("scale", "bias", "pixel_max"), [(1 / 255, 0.0, 255), (1.0, -120.0, 255), (2.0, -1.0, 1)])
@pytest.mark.parametrize("opset", [6, 8])
def test_an_image_scaler_is_rewritten_and_implies_the_pixel_range(linear, opset, scale, bias, pixel_max):
    scaler = f"ImageScaler<scale={scale}, bias=[{bias}, {bias}, {bias}]>"
    canonical = linear.import_graph(linear.build_graph(f"s = {scaler}(x) f = Flatten(s) y = MatMul(f, W)", opset=opset))
    linear.assert_logits(canonical, linear.compute_logits(linear.images * pixel_max * scale + bias))
    assert "ImageScaler" not in get_operators(canonical)


@pytest.mark.parametrize(
    ("transform", "normalize", "activation"),
    [
        ("NONE", False, lambda logits: logits),
        ("SOFTMAX", True, lambda logits: softmax(logits, 1)),
        ("LOGISTIC", True, np.exp),
    ],
)
def test_a_scikit_learn_pipeline_is_rewritten(linear, transform, normalize, activation):
    body = f"""f = Flatten(x) s = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(f)
        label, p = ai.onnx.ml.LinearClassifier<
            coefficients={linear.make_weights().T.ravel().tolist()}, intercepts=[0.1, 0.2, 0.3, 0.4],
            classlabels_strings=["a", "b", "c", "d"], post_transform="{transform}">(s)
        y = {'ai.onnx.ml.Normalizer<norm="L1">' if normalize else "Identity"}(p)"""
    model = linear.build_graph(body, outputs="string[N] label, float[N,4] y")
    labels, scores = run_source_graph(model, linear.images)
    canonical = linear.import_graph(model)
    logits = linear.run_canonical(canonical)
    np.testing.assert_allclose(activation(logits), scores, atol=1e-4)
    assert [canonical.card.class_names[index] for index in logits.argmax(1)] == list(labels)
    assert get_operators(canonical).isdisjoint({"Scaler", "LinearClassifier", "Normalizer"})


def test_a_binary_linear_classifier_keeps_its_threshold(linear):
    body = f"""f = Flatten(x) label, y = ai.onnx.ml.LinearClassifier<
        coefficients={linear.make_weights(class_count=1).ravel().tolist()}, intercepts=[0.3],
        classlabels_ints=[0, 1], post_transform="LOGISTIC">(f)"""
    model = linear.build_graph(body, outputs="int64[N] label, float[N,2] y")
    logits = linear.run_canonical(linear.import_graph(model))
    np.testing.assert_array_equal(logits.argmax(1), run_source_graph(model, linear.images)[0])
    np.testing.assert_allclose(expit(logits[:, 1:]), expit(linear.compute_logits(class_count=1) + 0.3), atol=1e-5)
