"""A fixed batch size becomes dynamic where that is equivalent. A graph that couples images gets one at a time."""

import numpy as np
import pytest

CLASSIFIER_NODE = "y = MatMul(flat, W)"


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "shape"),
    [
        ("1,3,8,8", f"flat = Flatten(x) {CLASSIFIER_NODE}", "1,4", [0]),
        ("1,3,8,8", f"flat = Reshape(x, shape) {CLASSIFIER_NODE}", "1,4", [1, -1]),
        ("N,3,8,8", f"flat = Reshape(x, shape) {CLASSIFIER_NODE}", "1,4", [1, 192]),
        ("6,3,8,8", f"flat = Reshape(x, shape) {CLASSIFIER_NODE}", "6,4", [6, -1]),
        ("1,3,8,8", f"flat = Flatten<axis=0>(x) {CLASSIFIER_NODE}", "1,4", [0]),
        ("1,3,8,8", f"flat = Reshape(x, shape) {CLASSIFIER_NODE}", "4", [-1]),
        ("1,3,8,8", "flat = Flatten(x) z = MatMul(flat, W) s = Squeeze(z) y = Softmax<axis=0>(s)", "4", [0]),
        ("3,8,8", f"b = Unsqueeze(x, shape) flat = Flatten(b) {CLASSIFIER_NODE}", "1,4", [0]),
        ("3,8,8", f"flat = Reshape(x, shape) {CLASSIFIER_NODE}", "4", [192]),
    ],
)
def test_a_fixed_or_missing_batch_becomes_dynamic(linear, inputs, body, outputs, shape):
    canonical = linear.import_graph(
        linear.build_graph(body, inputs=f"float[{inputs}] x", outputs=f"float[{outputs}] y", shape=shape)
    )
    assert canonical.batchable
    linear.assert_logits(canonical)


def test_a_single_hwc_image_gains_a_batch_axis(linear):
    body = f"t = Transpose<perm=[2,0,1]>(x) b = Unsqueeze(t, axes) flat = Flatten(b) {CLASSIFIER_NODE}"
    canonical = linear.import_graph(linear.build_graph(body, inputs="float[8,8,3] x", outputs="float[1,4] y", axes=[0]))
    assert canonical.batchable
    linear.assert_logits(canonical)


def test_a_class_token_is_repeated_for_each_image(linear):
    body = f"rows = Reshape(x, shape) all = Concat<axis=1>(token, rows) flat = Flatten(all) {CLASSIFIER_NODE}"
    token = np.ones((1, 1, 8), np.float32)
    model = linear.build_graph(
        body, "float[1,3,8,8] x", "float[1,4] y", shape=[1, 24, 8], token=token, W=linear.make_weights(200)
    )
    canonical = linear.import_graph(model)
    assert canonical.batchable
    linear.assert_logits(canonical, linear.compute_logits(np.hstack([np.ones((5, 8)), linear.images.reshape(5, -1)])))


def test_a_resize_to_constant_sizes_becomes_dynamic(linear):
    body = f'big = Resize<mode="nearest">(x, , , sizes) flat = Flatten(big) {CLASSIFIER_NODE}'
    model = linear.build_graph(
        body, "float[1,3,8,8] x", "float[1,4] y", sizes=[1, 3, 16, 16], W=linear.make_weights(768)
    )
    canonical = linear.import_graph(model)
    assert canonical.batchable
    linear.assert_logits(canonical, linear.compute_logits(linear.images.repeat(2, 2).repeat(2, 3)))


@pytest.mark.parametrize("batch", ["N", "1", "6"])
def test_statistics_over_the_batch_force_one_image_at_a_time(linear, batch):
    body = "m = ReduceMean(raw) x = Sub(raw, m) SCORE y = Identity(z)"
    canonical = linear.import_graph(
        linear.build_graph(body, inputs=f"float[{batch},3,8,8] raw", outputs=f"float[{batch},4] y")
    )
    assert not canonical.batchable
    linear.assert_logits(
        canonical, linear.compute_logits(linear.images - linear.images.mean(axis=(1, 2, 3), keepdims=True))
    )


def test_dynamic_quantization_forces_one_image_at_a_time(linear):
    body = "q, step, zero = DynamicQuantizeLinear(raw) x = DequantizeLinear(q, step, zero) SCORE y = Identity(z)"
    canonical = linear.import_graph(linear.build_graph(body, inputs="float[N,3,8,8] raw"))
    assert not canonical.batchable
    linear.assert_logits(canonical, tolerance=1e-2)


def test_a_dependency_that_only_nan_reveals_is_detected(linear):
    body = "SCORE total = ReduceSum(z) nothing = Mul(total, zero) y = Add(z, nothing)"
    assert not linear.import_graph(linear.build_graph(body, zero=0.0)).batchable


def test_the_batch_is_tracked_when_it_leaves_the_first_axis(linear):
    body = f"""rows = Reshape(x, tokens) first = Transpose<perm=[1,0,2]>(rows) merged = Reshape(first, matrix)
        mixed = Gemm(merged, M) parted = Reshape(mixed, heads) back = Transpose<perm=[1,0,2]>(parted)
        masked = Add(back, mask) flat = Reshape(masked, row) {CLASSIFIER_NODE}"""
    shapes = {"tokens": [1, 24, 8], "matrix": [24, 8], "heads": [24, 2, 4], "row": [1, 192]}
    mixing, mask = linear.make_weights(8, 8), np.float32([1, -1]).reshape(2, 1, 1)
    canonical = linear.import_graph(
        linear.build_graph(body, "float[1,3,8,8] x", "float[1,4] y", M=mixing, mask=mask, **shapes)
    )
    assert canonical.batchable
    heads = (linear.images.reshape(5, 24, 8) @ mixing).reshape(5, 24, 2, 4).transpose(0, 2, 1, 3)
    linear.assert_logits(canonical, linear.compute_logits(heads + mask))
