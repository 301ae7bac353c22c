"""A label output is checked for every class, including those that no probe image makes the top class."""

import numpy as np
import pytest

from zoogate.errors import InvalidInput

ARGMAX = "ArgMax<axis=1, keepdims=0>"
BIAS = np.float32([100, 0, 0, -100])  # Class 0 is the top class of every probe image.


def build_biased_graph(linear, tail, batch_size="N", **constants):
    return linear.build_graph(
        f"SCORE s = Add(z, bias) {tail}",
        inputs=f"float[{batch_size},3,8,8] x",
        outputs=f"int64[{batch_size}] label, float[{batch_size},4] y",
        bias=BIAS,
        **constants,
    )


def assert_label_mismatch(linear, model, **options):
    with pytest.raises(InvalidInput) as raised:
        linear.import_graph(model, **options)
    assert raised.value.code == "label_output_mismatch"


@pytest.mark.parametrize("class_index", range(4))
@pytest.mark.parametrize(("operator", "identity", "value"), [("Add", 0, 1.5), ("Add", 0, -1.5), ("Mul", 1, 1.1)])
def test_a_prior_or_a_scale_on_any_class_is_rejected(linear, class_index, operator, identity, value):
    operand = np.full(4, identity, np.float32)
    operand[class_index] = value
    tail = f"y = Softmax(s) r = {operator}(s, operand) label = {ARGMAX}(r)"
    assert_label_mismatch(linear, build_biased_graph(linear, tail, operand=operand))


@pytest.mark.parametrize(("batch_size", "options"), [("N", {"output": "y"}), (2, {})])
def test_a_prior_is_rejected_with_a_selected_output_or_a_fixed_batch(linear, batch_size, options):
    tail = f"y = Identity(s) r = Add(y, prior) label = {ARGMAX}(r)"
    model = build_biased_graph(linear, tail, batch_size, prior=np.float32([0, 0, 0, 1.5]))
    assert_label_mismatch(linear, model, **options)


def test_a_prior_in_a_separate_classification_layer_is_rejected(linear):
    tail = f"y = Identity(s) r = Gemm(flat, W, prior) label = {ARGMAX}(r)"
    assert_label_mismatch(linear, build_biased_graph(linear, tail, prior=BIAS + np.float32([0, 0, 10, 0])))


def test_a_binary_threshold_that_no_probe_image_reaches_is_rejected(linear):
    model = linear.build_graph(
        "SCORE s = Add(z, bias) y = Sigmoid(s) g = Greater(y, threshold) label = Cast<to=7>(g)",
        outputs="int64[N,1] label, float[N,1] y",
        W=linear.make_weights(class_count=1),
        bias=-20.0,
        threshold=0.7,
    )
    assert_label_mismatch(linear, model)


@pytest.mark.parametrize(
    "tail",
    [
        f"y = Identity(s) label = {ARGMAX}(y)",
        f"y = Softmax(s) label = {ARGMAX}(s)",
        f"y = Identity(s) p = Softmax(s) label = {ARGMAX}(p)",
        f"y = Identity(s) r = Mul(s, temperature) label = {ARGMAX}(r)",
        "y = Neg(s) label = ArgMin<axis=1, keepdims=0>(y)",
        f"shape = Shape(z) y = Reshape(s, shape) label = {ARGMAX}(s)",
        f"y = Softmax(s) r = Gemm(flat, W, bias) label = {ARGMAX}(r)",
        f"y = Neg(s) r = Gemm(flat, W, bias) label = {ARGMAX}(r)",
    ],
)
def test_a_label_that_preserves_the_order_of_the_scores_is_accepted(linear, tail):
    canonical = linear.import_graph(build_biased_graph(linear, tail, temperature=0.5))
    linear.assert_logits(canonical, linear.compute_logits() + BIAS)
