"""The canonical graph returns logits whatever the source returns, or the source is rejected."""

import numpy as np
import onnx
import pytest
from scipy.special import expit, log_softmax, softmax

from zoogate.errors import InvalidInput

QUANTIZATION_CONSTANTS = {"step": 1 / 256, "zero": np.uint8(0)}
DECOMPOSED_SIGMOID = "one = Constant<value_float=1.0>() n = Neg(z) e = Exp(n) s = Add(e, one) y = Reciprocal(s)"


@pytest.mark.parametrize(
    ("tail", "outputs", "phrase"),
    [
        ("y = Softmax(z)", "float[N,4] y", "softmax"),
        ("y = LogSoftmax(z)", "float[N,4] y", "log-softmax"),
        ("p = Softmax(z) y = Log(p)", "float[N,4] y", "log-softmax"),
        ("p = Softmax(z) q = Add(p, tiny) y = Log(q)", "float[N,4] y", "log-softmax"),
        ("p = Softmax(z) q = Reshape(p, maps) y = Identity(q)", "float[N,4,1,1] y", "softmax"),
        ("m = Reshape(z, maps) y = Softmax<axis=1>(m)", "float[N,4,1,1] y", "softmax"),
        ("p = Softmax(z) y = Cast<to=11>(p)", "double[N,4] y", "softmax"),
        ("p = Softmax(z) y = QuantizeLinear(p, step, zero)", "uint8[N,4] y", "softmax"),
        (
            "p = Softmax(z) q = QuantizeLinear(p, step, zero) y = DequantizeLinear(q, step, zero)",
            "float[N,4] y",
            "softmax",
        ),
        ("y = ArgMax<axis=1>(z)", "int64[N,1] y", "argmax"),
    ],
)
def test_logits_are_recovered_from_saturated_outputs(linear, tail, outputs, phrase):
    constants = {"W": linear.make_weights() * 50, "maps": [-1, 4, 1, 1], "tiny": 1e-9, **QUANTIZATION_CONSTANTS}
    canonical = linear.import_graph(linear.build_graph(f"SCORE {tail}", outputs=outputs, **constants))
    linear.assert_logits(canonical, linear.compute_logits() * 50)
    assert f"final {phrase} removed" in canonical.assumptions


@pytest.mark.parametrize(
    "tail",
    [
        "y = Sigmoid(z)",
        "s = Sigmoid(z) y = Mean(s, s)",
        "s = Sigmoid(z) y = Cast<to=1>(s)",
        DECOMPOSED_SIGMOID,
        "half = Constant<value_float=0.5>() h = Mul(z, half) t = Tanh(h) u = Mul(t, half) y = Add(u, half)",
    ],
)
def test_a_multi_label_model_is_rejected_without_argmax(linear, tail):
    model = linear.build_graph(f"SCORE {tail}")
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(model)
    assert raised.value.code == "multi_label_model"
    linear.assert_logits(linear.import_graph(model, argmax=True))


def test_logits_that_lie_between_0_and_1_are_not_multi_label(linear):
    model = linear.build_graph("SCORE y = Add(z, bias)", W=linear.make_weights() / 100, bias=0.5)
    linear.assert_logits(linear.import_graph(model), linear.compute_logits() / 100 + 0.5)


def test_argmax_recovers_the_logits_of_saturated_sigmoids(linear):
    canonical = linear.import_graph(
        linear.build_graph("SCORE y = Sigmoid(z)", W=linear.make_weights() * 50), argmax=True
    )
    linear.assert_logits(canonical, linear.compute_logits() * 50)
    assert "final sigmoid removed" in canonical.assumptions


def test_a_quantized_softmax_is_removed(linear):
    body = """SCORE q = QuantizeLinear(z, coarse, middle)
        p = com.microsoft.QLinearSoftmax<axis=-1, opset=13>(q, coarse, middle, step, zero)
        y = DequantizeLinear(p, step, zero)"""
    canonical = linear.import_graph(
        linear.build_graph(body, coarse=0.1, middle=np.uint8(128), **QUANTIZATION_CONSTANTS)
    )
    linear.assert_logits(canonical, np.rint(linear.compute_logits() / 0.1) * 0.1)


def test_probabilities_that_cannot_be_inverted_give_their_log(linear):
    canonical = linear.import_graph(linear.build_graph("SCORE a = Softmax(z) m = Neg(z) b = Softmax(m) y = Mean(a, b)"))
    linear.assert_logits(
        canonical, np.log((softmax(linear.compute_logits(), 1) + softmax(-linear.compute_logits(), 1)) / 2)
    )
    assert "log taken of the final probabilities" in canonical.assumptions


def test_a_decomposed_softmax_gives_its_log(linear):
    canonical = linear.import_graph(
        linear.build_graph("SCORE e = Exp(z) s = ReduceSum(e, axes) y = Div(e, s)", axes=[1])
    )
    linear.assert_logits(canonical, log_softmax(linear.compute_logits(), 1))


@pytest.mark.parametrize(
    "tail", ["y = Identity(z)", "y = Sigmoid(z)", "s = Sigmoid(z) y = Mean(s, s)", DECOMPOSED_SIGMOID]
)
def test_one_output_becomes_two_classes(linear, tail):
    canonical = linear.import_graph(
        linear.build_graph(f"SCORE {tail}", outputs="float[N,1] y", W=linear.make_weights(class_count=1))
    )
    assert canonical.card.classes == 2
    np.testing.assert_allclose(
        softmax(linear.run_canonical(canonical), 1)[:, 1:], expit(linear.compute_logits(class_count=1)), atol=1e-5
    )


def test_class_0_of_1001_is_background_unless_disabled(linear):
    model = linear.build_graph(
        "SCORE y = Softmax(z)", outputs="float[N,1001] y", W=linear.make_weights(class_count=1001)
    )
    canonical = linear.import_graph(model)
    linear.assert_logits(canonical, linear.compute_logits(class_count=1001)[:, 1:])
    assert "background" in canonical.assumptions[-1]
    assert linear.import_graph(model, background=False).card.classes == 1001


@pytest.mark.parametrize("lines", ["none\nant\nbee\ncat\n", "ant\r\nbee\r\ncat"])
def test_names_may_include_the_background_class(linear, tmp_path, lines):
    (tmp_path / "names.txt").write_text(lines)
    canonical = linear.import_graph(
        linear.build_graph("SCORE y = Softmax(z)"), background=True, class_names=tmp_path / "names.txt"
    )
    linear.assert_logits(canonical, linear.compute_logits()[:, 1:])
    assert canonical.card.class_names == ("ant", "bee", "cat")


def test_too_few_names_are_rejected(linear, tmp_path):
    (tmp_path / "names.txt").write_text("ant\nbee\n")
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(linear.build_graph("SCORE y = Identity(z)"), class_names=tmp_path / "names.txt")
    assert (raised.value.code, raised.value.value) == ("class_count_mismatch", 2)


@pytest.mark.parametrize("text", ["{1: 'b', 0: 'a', 2: 'c', 3: 'd'}", '["a", "b", "c", "d"]', "a, b, c, d"])
def test_names_come_from_metadata(linear, text):
    model = linear.build_graph("SCORE y = Identity(z)")
    onnx.helper.set_model_props(model, {"names": text})
    assert linear.import_graph(model).card.class_names == ("a", "b", "c", "d")


def test_a_map_of_names_to_probabilities_is_unwrapped(linear):
    body = 'SCORE p = Softmax(z) y = ai.onnx.ml.ZipMap<classlabels_strings=["a","b","c","d"]>(p)'
    canonical = linear.import_graph(linear.build_graph(body, outputs="seq(map(string, float[])) y"))
    linear.assert_logits(canonical)
    assert canonical.card.class_names == ("a", "b", "c", "d")


def test_labels_and_auxiliary_logits_are_ignored(linear):
    outputs = "int64[N,1] label, float[N,4] aux_logits, float[N,4] y"
    model = linear.build_graph("SCORE label = ArgMax<axis=1>(z) aux_logits = Neg(z) y = Identity(z)", outputs=outputs)
    canonical = linear.import_graph(model)
    linear.assert_logits(canonical)
    assert "output 'y'" in canonical.assumptions
    linear.assert_logits(linear.import_graph(model, output="aux_logits"), -linear.compute_logits())
    with pytest.raises(InvalidInput, match="Did you mean 'aux_logits'"):
        linear.import_graph(model, output="aux_logit")


@pytest.mark.parametrize(
    ("body", "outputs", "code", "detail"),
    [
        ("y = Relu(x)", "float[N,3,8,8] y", "not_a_classifier", "a map"),
        (
            "SCORE y = Identity(z) b = Reshape(x, corners)",
            "float[N,4] y, float[N,48,4] b",
            "not_a_classifier",
            "boxes",
        ),
        (
            "m = Reshape(x, maps) y = GlobalAveragePool(m)",
            "float[N,64,1,1] y",
            "not_a_classifier",
            "64 pooled",
        ),
        (
            "f = Flatten(x) n = LayerNormalization(f, half) y = Neg(n)",
            "float[N,192] y",
            "not_a_classifier",
            "192 pooled",
        ),
        ("SCORE embedding = Identity(z)", "float[N,4] embedding", "not_a_classifier", "--output embedding"),
        ("SCORE y = Identity(z)", "float[N,4] y, float[N,192] flat", "ambiguous_output", "y, flat"),
        (
            "SCORE r = RandomNormalLike<seed=1.0>(z) y = Add(z, r)",
            "float[N,4] y",
            "stochastic_model",
            "--defense",
        ),
        ("SCORE y = Dropout(z, half, training)", "float[N,4] y", "stochastic_model", "--defense"),
        ("SCORE y = Sqrt(z)", "float[N,4] y", "non_finite_scores", "NaN"),
        ("SCORE y = com.microsoft.Unheard(z)", "float[N,4] y", "unsupported_graph", "Unheard"),
    ],
)
def test_what_is_not_a_deterministic_classifier_is_rejected_in_one_line(linear, body, outputs, code, detail):
    model = linear.build_graph(body, outputs=outputs, corners=[-1, 48, 4], maps=[-1, 64, 3, 1], half=0.5, training=True)
    with pytest.raises(InvalidInput, match=detail) as raised:
        linear.import_graph(model)
    assert raised.value.code == code
    assert not any(text in str(raised.value) for text in ("\n", "ONNXRuntimeError", ".cc"))
