"""A converted graph has ONNX Runtime's values and derivatives, or the conversion is rejected."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import NoGradientError, convert_to_torch
from model_server.runtime.torch_graph.module import KERNELS, GraphModule

RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": RNG.normal(size=(3, 3, 3, 3)).astype(np.float32),
    "stem": RNG.normal(size=(3, 3, 5, 4)).astype(np.float32),
    "depthwise": RNG.normal(size=(3, 1, 2, 2)).astype(np.float32),
    "bytes": RNG.integers(-100, 100, (3, 3, 3, 3), np.int8),
    "c": np.float32([0.5, 1, 2]),
    "slope": np.float32([0.5, 1, 2]).reshape(3, 1, 1),
    "row": RNG.normal(size=8).astype(np.float32),
    "matrix": RNG.normal(size=(8, 192)).astype(np.float32),
    "shrink": np.float32([1, 1, 0.7, 0.4]),
    "unit": np.float32([1, 1]),
    "extent": np.float32([11, 5]),
    "new_size": [6, 13],
    "double": np.float32([1, 1, 2, 2]),
    "low": np.float32(0.2),
    "high": np.float32(0.7),
    "zero": np.int8(0),
    "last": [-1],
    "far": [-(2**63)],
    "one": [1],
    "two": [2],
    "first": 0,
    "order": [2, 0, -2],
    "spatial": [2, 3],
    "margins": [0, 0, 1, 2, 0, 0, 2, 0],
    "crop": [0, 1, -1, 0, 0, 0, 0, -2],
    "keep": [0, -1, 4],
}
NETWORK = """a = Conv<pads=[1,1,1,1]>(x, w, c) b = Relu(a) d = Conv<pads=[1,1,1,1]>(b, w) e = Add(d, b) f = Relu(e)
    n = Shape<end=1>(f) s = Concat<axis=0>(n, last) g = Reshape(f, s) h = Gemm<transB=1>(g, matrix, row) y = Tanh(h)"""
COMPUTED_SCALES = """a = Conv(x, w) s = Shape<start=2>(a) f = Cast<to=1>(s) r = Div(extent, f)
    scales = Concat<axis=0>(unit, r) b = Resize<mode="linear">(a, , scales) d = Conv(b, w) y = Conv(d, w)"""
INTEGER_LAYER = """q = QuantizeLinear(x, low, zero) d = DequantizeLinear(q, low, zero) a = Conv(d, w)
    r = QuantizeLinear(a, low, zero) y = DequantizeLinear(r, low, zero)"""
BODIES = [
    NETWORK,
    "y = Conv<pads=[0,1,2,0], strides=[2,1]>(x, w, c)",
    'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)',
    'y = Conv<auto_pad="SAME_LOWER", group=3>(x, depthwise)',
    "y = Conv<strides=[2,2], pads=[2,1,2,1]>(x, stem, c)",
    "y = Conv<strides=[3,3], pads=[0,3,1,0]>(x, stem)",
    "y = Conv<strides=[4,4]>(x, stem)",
    "a = Conv(x, w) b = Slice(a, one, last, last, two) y = Slice(b, one, last, one)",
    "a = MatMul(x, x) b = Add(a, row) y = Add(b, slope)",
    "y = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w)",
    "v = DequantizeLinear(bytes, low, zero) y = Conv(x, v)",
    "a = Conv(x, w) b = Relu(a) y = Mul(a, b)",
    "a = Conv(x, w) y = Add(a, a)",
    "y = ConvTranspose<strides=[2,2]>(x, w)",
    "a = Sub(x, high) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(a)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    'y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    'y = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1], count_include_pad=1>(x)",
    "y = AveragePool<kernel_shape=[8,8]>(x)",
    "y = GlobalAveragePool(x)",
    "y = GlobalMaxPool(x)",
    "y = BatchNormalization<epsilon=0.1>(x, c, c, c, c)",
    "y = InstanceNormalization(x, c, c)",
    "y = LayerNormalization(x, row, row)",
    "y = LayerNormalization<axis=2>(x, row)",
    "y = LRN<size=3, alpha=0.5>(x)",
    "y = Clip(x, low, high)",
    "y = Clip(x, , high)",
    "a = Conv(x, w) y = HardSwish(a)",
    "a = Conv(x, w) y = HardSigmoid(a)",
    "a = Conv(x, w) s = Sigmoid(a) y = Mul(a, s)",
    "a = Conv(x, w) s = Sigmoid(a) m = Mul(s, a) y = Add(m, s)",
    'a = Conv(x, w) y = Gelu<approximate="tanh">(a)',
    "a = Conv(x, w) y = PRelu(a, slope)",
    "a = Conv(x, w) y = LeakyRelu<alpha=0.3>(a)",
    "a = Conv(x, w) y = Elu(a)",
    "a = Erf(x) b = Pow(a, high) d = Sqrt(b) y = Sum(a, b, d)",
    "a = Max(x, low) y = Log(a)",
    "m = Greater(x, high) a = Mul(x, x) y = Where(m, x, a)",
    "y = Softmax<axis=1>(x)",
    "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)",
    "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) p = Softmax<axis=2>(s) y = MatMul(p, x)",
    "s = MatMul(x, x) p = Softmax(s) y = MatMul(p, row)",
    "f = Flatten(x) y = Gemm<alpha=0.5, beta=2.0, transB=1>(f, matrix, row)",
    "y = ReduceMean<keepdims=0>(x, spatial)",
    "y = ReduceSum(x, last)",
    "y = ReduceMax(x, one)",
    "y = ReduceL2(x, spatial)",
    "y = Slice(x, last, far, two, last)",
    "y = Slice(x, one, last, last, two)",
    "y = Gather<axis=1>(x, order)",
    "y = Gather<axis=-1>(x, first)",
    "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)",
    "y = Pad(x, margins, low)",
    "y = Pad(x, crop)",
    'y = Pad<mode="reflect">(x, margins)',
    'y = Pad<mode="edge">(x, margins)',
    "a = Reshape(x, keep) b = Unsqueeze(a, spatial) d = Squeeze(b, two) y = Transpose<perm=[0,3,2,1]>(d)",
    "a = ReduceMean(x, one) s = Shape(x) y = Expand(a, s)",
    'y = Resize<mode="linear">(x, , double)',
    'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , double)',
    'y = Resize<mode="linear", antialias=1>(x, , shrink)',
    'y = Resize<mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5, axes=[2,3]>(x, , , new_size)',
    'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , shrink)',
    'y = Resize<nearest_mode="round_prefer_ceil", axes=[2,3]>(x, , , new_size)',
    COMPUTED_SCALES,
    "y, indices = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,0,0,1], strides=[3,3], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3,2], dilations=[2,3], pads=[1,1,1,1], strides=[2,2], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[0,1,2,1], strides=[3,2], ceil_mode=1, count_include_pad=1>(x)",
    "a = Sub(x, high) b = Relu(a) y = LpPool<kernel_shape=[2,2], dilations=[2,1]>(b)",
    "y = LpNormalization<axis=1>(x)",
    "y = MeanVarianceNormalization<axes=[2,3]>(x)",
    "y = SpaceToDepth<blocksize=2>(x)",
    """n = Shape<start=1, end=2>(x) m = Shape<end=1>(x) q = Greater(m, n) y = If(q) <
        then_branch = yes () => (float[N,3,8,8] t) { t = Neg(x) },
        else_branch = no () => (float[N,3,8,8] e) { e = Mul(x, high) }>""",
]
SUMS = [
    "a = Conv<pads=[1,1,1,1]>(x, w, c) b = Add(x, a) y = Relu(b)",
    "a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) y = Add(b, x)",
    "a = Conv(x, w) b = Add(a, slope) y = Relu(b)",
    "a = Conv<strides=[2,2]>(x, w) b = Conv<strides=[2,2]>(x, w, c) d = Add(a, b) y = Relu(d)",
    'a = Conv<auto_pad="SAME_UPPER", group=3>(x, depthwise) b = Add(a, x) y = Relu(b)',
]


def build_graph(body, inputs="float[N,3,8,8] x", opset=20):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[N,K] logits) {{ {body} logits = Flatten(y) }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in CONSTANTS.items()
    )
    return model.SerializeToString()


def create_images(count=3):
    return torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(count)).requires_grad_()


def compute_gradient(module, images):
    return torch.autograd.grad(module(images).sum(), images)[0]


@pytest.mark.parametrize("body", BODIES)
def test_values_and_derivatives_match_onnx_runtime(body):
    session, images, step = open_session(build_graph(body)), create_images(), 2e-4
    logits = convert_to_torch(build_graph(body), "cpu")(images)
    pixels = images.detach().numpy()
    np.testing.assert_allclose(logits.detach(), session.run(None, {"x": pixels})[0], atol=1e-4, rtol=1e-4)

    cotangents = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(logits, images, cotangents)
    upper, lower = (session.run(None, {"x": pixels + sign * step * gradient.sign().numpy()})[0] for sign in (1, -1))
    assert ((upper - lower) * cotangents.numpy()).sum() / (2 * step) == pytest.approx(
        gradient.abs().sum().item(), rel=0.03
    )


@pytest.mark.parametrize("body", [NETWORK.replace("Tanh", "Neg"), COMPUTED_SCALES, *SUMS])
def test_a_reduced_precision_module_has_nearly_the_float32_gradient(body):
    float32_module = convert_to_torch(build_graph(body), "cpu")
    for fused in (False, True):
        reduced = float32_module.convert_for_tensor_cores(torch.float16, fused)
        assert reduced(create_images()).dtype == torch.float32
        assert (
            torch.cosine_similarity(
                *(compute_gradient(module, create_images()).flatten() for module in (float32_module, reduced)), 0
            )
            > 0.99
        )


def test_the_normalisation_and_the_last_layer_stay_in_float32():
    module = convert_to_torch(
        build_graph("a = Div(x, slope) b = Conv<pads=[1,1,1,1]>(a, w) d = Flatten(b) y = Gemm<transB=1>(d, matrix)"),
        "cpu",
    )
    dtypes = {weight.ndim: weight.dtype for weight in module.convert_for_tensor_cores(torch.float16).weights}
    assert dtypes == {3: torch.float32, 4: torch.float16, 2: torch.float32}


def test_an_old_opset_keeps_its_semantics():
    old_graph, images = build_graph("y = Softmax<axis=1>(x)", opset=11), create_images()
    torch.testing.assert_close(convert_to_torch(old_graph, "cpu")(images), images.flatten(1).softmax(1))


def test_the_module_is_frozen_and_does_not_modify_its_input():
    module, images = convert_to_torch(build_graph("a = Add(x, low) y = Relu(a)"), "cpu"), create_images()
    module(images)
    assert not module.training
    assert [parameter.requires_grad for parameter in module.parameters()] == [False]
    assert torch.equal(images, create_images())


def test_noise_is_passed_as_additional_inputs():
    module = convert_to_torch(
        build_graph("a = Add(x, noise) y = Conv(a, w)", "float[N,3,8,8] x, float[N,3,8,8] noise"), "cpu"
    )
    images, noise = create_images(), torch.randn(3, 3, 8, 8)
    expected = torch.conv2d(images + noise, torch.from_numpy(CONSTANTS["w"])).flatten(1)
    torch.testing.assert_close(module(images, noise), expected, atol=1e-4, rtol=1e-4)


def test_a_fixed_batch_is_checked_at_that_size():
    images = create_images(1)
    torch.testing.assert_close(
        convert_to_torch(build_graph("y = Neg(x)", "float[1,3,8,8] x"), "cpu")(images), -images.flatten(1)
    )


def test_threads_with_different_batches_share_one_module():
    module, batches = (
        convert_to_torch(build_graph(NETWORK), "cpu"),
        [create_images(count % 7 + 1) for count in range(64)],
    )
    with ThreadPoolExecutor(8) as pool:
        concurrent_gradients = list(pool.map(lambda images: compute_gradient(module, images), batches))
    torch.testing.assert_close(concurrent_gradients, [compute_gradient(module, images) for images in batches])


def test_bf16_autocast_gives_float32_logits_and_nearly_the_same_gradient():
    module, images = convert_to_torch(build_graph(NETWORK.replace("Tanh", "Neg")), "cpu"), create_images()
    with torch.autocast("cpu", torch.bfloat16):
        assert module(images).dtype == torch.float32
        bfloat16_gradient = compute_gradient(module, images)
    assert (
        0.98 < torch.cosine_similarity(bfloat16_gradient.flatten(), compute_gradient(module, images).flatten(), 0) < 1
    )


def test_a_module_built_in_inference_mode_has_gradients():
    with torch.inference_mode():
        module = convert_to_torch(build_graph("y = Mul(x, slope)"), "cpu")
    assert compute_gradient(module, create_images())[0, :, 0, 0].tolist() == [0.5, 1, 2]


def test_size_arithmetic_in_a_fallback_operator_stays_on_the_host():
    model = onnx.load_from_string(build_graph("size = Shape(x) same = Abs(size) y = Expand(x, same)"))
    assert GraphModule(model.graph, 20, torch.device("meta"))(create_images().to("meta")).shape == (3, 192)


def test_computed_resize_scales_stay_on_the_host():
    module = GraphModule(onnx.load_from_string(build_graph(COMPUTED_SCALES)).graph, 20, torch.device("meta"))
    assert module.convert_for_tensor_cores(torch.float16)(create_images().to("meta")).shape == (3, 3 * 7 * 1)
    assert [weight.ndim for weight in module.weights] == [4]


def test_sizes_stay_on_the_host_when_the_weights_are_on_a_device():
    """A tensor on the meta device cannot be read, or mixed with one on the host."""
    model = onnx.load_from_string(build_graph(NETWORK))
    assert GraphModule(model.graph, 20, torch.device("meta"))(create_images().to("meta")).shape == (3, 8)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (INTEGER_LAYER, "integer_layers"),
        ("y = com.microsoft.Inverse(x)", "unsupported_operator"),
        ("m = Equal(x, low) y = Cast<to=1>(m)", "not_differentiable"),
    ],
)
def test_a_graph_without_a_gradient_is_rejected_with_its_cause(body, code):
    with pytest.raises(NoGradientError) as raised:
        convert_to_torch(build_graph(body), "cpu")
    assert raised.value.code == code


def test_an_operator_that_would_be_guessed_is_rejected():
    node = onnx.helper.make_node("Lgamma", ["x"], ["y"])  # torch has a function of this name.
    model = onnx.helper.make_graph([node], "g", [onnx.ValueInfoProto(name="x")], [onnx.ValueInfoProto(name="y")])
    with pytest.raises(NoGradientError) as raised:
        GraphModule(model, 20, torch.device("cpu"))
    assert (raised.value.code, raised.value.value) == ("unsupported_operator", "Lgamma")


def test_an_incorrect_conversion_is_detected(monkeypatch):
    monkeypatch.setitem(KERNELS, "Sigmoid", torch.tanh)
    with pytest.raises(NoGradientError) as raised:
        convert_to_torch(build_graph("y = Sigmoid(x)"), "cpu")
    assert raised.value.code == "logits_mismatch"
