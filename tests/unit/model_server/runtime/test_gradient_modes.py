"""The SMOOTHED and UNDEFENDED gradient modes: other backward passes behind the same logits."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from scipy.special import softmax

from model_server.runtime.backends.cuda_graphs import GraphRecorder
from model_server.runtime.cuda_worker import CudaWorker
from model_server.runtime.devices import Device
from model_server.runtime.masking.screening import has_masking_candidates
from model_server.runtime.masking.smoothing import build_surrogate
from model_server.runtime.requests import Cotangents, NamedLoss
from model_server.runtime.torch_graph import convert_to_torch
from tests.support import masking, toys
from tests.support.runtime import compute_gradients, get_seeds
from tests.support.simulated_device import simulate_device
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

IMAGES = np.random.default_rng(0).uniform(0.05, 0.95, (12, *toys.SHAPE)).astype(np.float32)
COTANGENTS = Cotangents(np.random.default_rng(1).normal(size=(12, 1, 4)).astype(np.float32))
LINEAR_GRADIENTS = (COTANGENTS.weights @ toys.make_weights().T).reshape(12, 1, *toys.SHAPE)
# The default gradient of a logit is right for these. They mask a loss, or only the jumps of a selection.
WRAPPERS_WITH_CORRECT_JACOBIAN = {"scaled_logits", "k_winners_take_all"}


def build_network(activation="b = Relu(a)", **constants):
    """Return two convolutions and a linear layer. `activation` computes `b` from `a`."""
    rng = np.random.default_rng(3)
    body = f"""a = Conv<pads=[1,1,1,1]>(x, K1) {activation}
        changed = Conv<pads=[1,1,1,1]>(b, K2) SCORE(changed) y = Identity(z)"""
    filters = {"K1": rng.normal(0, 0.3, (8, 3, 3, 3)), "K2": rng.normal(0, 0.1, (3, 8, 3, 3))}
    return toys.build_model(body, **filters, **constants)


@pytest.fixture
def wrap_network(tmp_path):
    def apply_wrapper(wrapper, model=None):
        onnx.save(model or build_network(), tmp_path / "base.onnx")
        wrapper(tmp_path / "base.onnx", tmp_path / "wrapped.onnx")
        return onnx.load(tmp_path / "wrapped.onnx")

    return apply_wrapper


def compute_mean_cosine(actual, expected):
    rows = (torch.from_numpy(array).flatten(1) for array in (actual, expected))
    return float(torch.cosine_similarity(*rows).mean())


def compare_modes(runner, mode, objective=COTANGENTS, **options):
    """Check that `mode` keeps the logits. Return the default gradients, and those of `mode`."""
    default_logits, default_gradients = compute_gradients(runner, IMAGES, objective, **options)
    logits, gradients = compute_gradients(runner, IMAGES, objective, mode=mode, **options)
    np.testing.assert_array_equal(logits, default_logits)
    return default_gradients, gradients


@pytest.mark.parametrize("name", masking.WRAPPERS)
def test_the_smoothed_gradient_of_a_wrapped_model_is_that_of_the_unwrapped_one(store, wrap_network, name):
    expected = compute_gradients(store.create_runner(build_network()), IMAGES, COTANGENTS)[1]
    runner = store.create_runner(wrap_network(masking.WRAPPERS[name]))
    assert runner.masking_operators == ()
    assert runner.find_masking_operators() == runner.masking_operators != ()
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED)
    assert compute_mean_cosine(smoothed, expected) > 0.93
    assert (compute_mean_cosine(default, expected) > 0.7) == (name in WRAPPERS_WITH_CORRECT_JACOBIAN)


def test_a_saturated_cross_entropy_gets_a_temperature(store):
    """The scale is in the weights, so only the size of the logits shows it."""
    runner = store.create_runner(toys.build_linear_model(W=1e4 * toys.make_weights()))
    logits = toys.compute_logits(IMAGES)
    labels = logits.argmax(axis=1)
    assert "saturate the softmax" in runner.find_masking_operators()[0]
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED, NamedLoss(Loss.CROSS_ENTROPY, labels, None))
    assert not default.any()
    expected = (
        softmax(8 * logits / logits.std(axis=1, keepdims=True), axis=1) - np.eye(4)[labels]
    ) @ toys.make_weights().T
    assert compute_mean_cosine(smoothed, expected) > 0.98


@pytest.mark.parametrize(
    "encoding",
    [
        "m = Greater(u, levels) bits = Cast<to=1>(m)",
        "m = LessOrEqual(u, levels) bits = Where(m, zero, one)",
        "m = Less(u, levels) n = Not(m) r = Transpose<perm=[0,1,2]>(n) bits = Cast<to=1>(r)",
        "d = Sub(u, levels) s = Mul(d, gain) bits = Sigmoid(s)",
        "d = Sub(u, levels) s = Mul(d, gain) bits = Clip(s, zero, one)",
        "d = Sub(u, levels) s = Sign(d) bits = Mul(s, half)",
    ],
)
def test_a_thermometer_code_that_a_layer_reads_is_smoothed(store, encoding):
    """No block returns to the shape of the images, so the thresholds themselves get the derivative."""
    body = f"""f = Flatten(x) axis = Constant<value_ints=[2]>() u = Unsqueeze(f, axis) {encoding}
        code = Flatten(bits) y = MatMul(code, V)"""
    weights = toys.make_weights().repeat(16, axis=0) / 16
    model = toys.build_model(body, levels=(np.arange(16) + 0.5) / 16, V=weights, zero=0, one=1, gain=1e4)
    runner = store.create_runner(model)
    assert runner.find_masking_operators()
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED)
    assert compute_mean_cosine(default, LINEAR_GRADIENTS) < 0.3
    assert compute_mean_cosine(smoothed, LINEAR_GRADIENTS) > 0.95


def test_noise_that_bypasses_the_network_loses_its_derivative(store):
    body = "SCORE(x) phase = MatMul(flat, V) wave = Cos(phase) noise = Mul(wave, amplitude) y = Add(z, noise)"
    runner = store.create_runner(toys.build_model(body, V=3000 * toys.make_weights(seed=5), amplitude=0.002))
    assert runner.find_masking_operators() == ("Cos: high-frequency noise",)
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED)
    assert compute_mean_cosine(default, LINEAR_GRADIENTS) < 0.6
    np.testing.assert_allclose(smoothed, LINEAR_GRADIENTS, atol=1e-5)


def test_a_near_identity_input_block_with_weights_is_smoothed(store):
    """Rounding in a rotated basis, as JPEG does."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]
    body = "u = MatMul(x, forward) r = Round(u) changed = MatMul(r, inverse) SCORE(changed) y = Identity(z)"
    runner = store.create_runner(toys.build_model(body, forward=50 * basis, inverse=basis.T / 50))
    assert runner.find_masking_operators() == ("MatMul, Round: zero derivative",)
    np.testing.assert_allclose(compare_modes(runner, GradientMode.SMOOTHED)[1], LINEAR_GRADIENTS, rtol=0.01, atol=1e-4)


def test_a_chain_of_mild_blocks_is_smoothed_as_one(store, wrap_network):
    def add_mild_sines(block, x):
        for _ in range(6):
            x = masking.add_sine(block, x, frequency=400, amplitude=-0.45 / 400)
        return x

    runner = store.create_runner(wrap_network(partial(masking.wrap_input, add_mild_sines), toys.build_linear_model()))
    assert len(runner.find_masking_operators()) == 1
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED)
    assert compute_mean_cosine(default, LINEAR_GRADIENTS) < 0.6
    np.testing.assert_allclose(smoothed, LINEAR_GRADIENTS, rtol=0.01, atol=1e-4)


def test_a_chaotic_graph_returns_the_logits_of_a_score_query(store):
    """The hash amplifies the last bit of the sine, in which torch and ONNX Runtime differ."""
    body = """p = Mul(x, frequency) s = Sin(p) t = Mul(s, gain) w = Floor(t) f = Sub(t, w) n = Mul(f, amplitude)
        changed = Add(x, n) SCORE(changed) y = Identity(z)"""
    runner = store.create_runner(toys.build_model(body, frequency=12.9898, gain=4e6, amplitude=0.02))
    logits, smoothed = compute_gradients(runner, IMAGES, COTANGENTS, mode=GradientMode.SMOOTHED)
    np.testing.assert_allclose(logits, runner.compute_logits(IMAGES, get_seeds), atol=1e-5)
    assert compute_mean_cosine(smoothed, LINEAR_GRADIENTS) > 0.99


def test_a_quantised_relu_keeps_its_kink(store):
    """The clip and the rounding are one block, whose fit is not a line."""
    activation = "q = QuantizeLinear(a, step) b = DequantizeLinear(q, step)"
    expected = compute_gradients(store.create_runner(build_network()), IMAGES, COTANGENTS)[1]
    smoothed = compare_modes(store.create_runner(build_network(activation, step=0.02)), GradientMode.SMOOTHED)[1]
    assert compute_mean_cosine(smoothed, expected) > 0.95


@pytest.mark.parametrize(
    "activation",
    [
        "b = Relu(a)",
        "b = Tanh(a)",
        "b = Sigmoid(a)",
        "s = Mul(a, six) b = Clip(s, zero, six)",
        "s = Mul(a, twenty) e = Erf(s) g = Add(e, one) b = Mul(a, g)",
        "s = Mul(a, twenty) t = Add(s, three) g = Clip(t, zero, six) b = Mul(a, g)",
        "m = Greater(a, zero) n = Mul(a, half) b = Where(m, a, n)",
        "p = Softplus(a) t = Tanh(p) b = Mul(a, t)",
        "p = GlobalAveragePool(a) s = Mul(p, twenty) g = Sigmoid(s) b = Mul(a, g)",
        "m = ReduceMean<axes=[1]>(a) d = Sub(a, m) n = ReduceL2<axes=[1]>(d) u = Div(d, n) b = Tanh(u)",
    ],
)
def test_an_ordinary_activation_is_not_masking(store, activation):
    model = build_network(activation, zero=0, one=1, three=3, six=6, twenty=20)
    assert store.create_runner(model).find_masking_operators() == ()


@pytest.mark.parametrize(
    "preprocessing",
    [
        "changed = Clip(x, zero, one)",
        "s = Mul(x, gain) changed = Div(s, gain)",
        "p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) m = Max(p, x) changed = Clip(m, zero, one)",
        "p = Pow(x, half) changed = Clip(p, zero, one)",
    ],
)
def test_ordinary_preprocessing_is_not_masking(store, preprocessing):
    model = toys.build_model(f"{preprocessing} SCORE(changed) y = Identity(z)", zero=0, one=1, gain=255)
    assert store.create_runner(model).find_masking_operators() == ()


def test_exported_attention_is_screened_out_without_analysis(tmp_path):
    body = """q = MatMul(x, V) k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) p = Softmax(s) m = IsNaN(p)
        safe = Where(m, zero, p) a = MatMul(safe, q) changed = HardSwish(a) SCORE(changed) y = Identity(z)"""
    onnx.save(toys.build_model(body, zero=0, V=np.eye(8)), tmp_path / "attention.onnx")
    assert not has_masking_candidates(tmp_path / "attention.onnx")


def test_published_models_are_not_masking(store, test_data):
    paths = [*test_data.glob("models/*.onnx"), *test_data.glob("models/mnist/*.onnx")]
    descriptions = {path.stem: store.create_runner(onnx.load(path)).find_masking_operators() for path in paths}
    assert descriptions and not any(descriptions.values()), descriptions
    assert not has_masking_candidates(test_data / "models" / "resnet20_natural.onnx")


def test_ensembles_and_defended_models_inherit_the_smoothed_mode(store, wrap_network):
    wrapped = wrap_network(masking.WRAPPERS["sine"])
    for defenses in ("noise:sigma=0.01", "rse:passes=2"):
        reference = store.create_runner([build_network(), toys.build_convolutional_model()], defenses)
        runner = store.create_runner([wrapped, toys.build_convolutional_model()], defenses)
        assert runner.find_masking_operators() == ("Mul, Sin, Add: oscillating derivative",)
        smoothed = compare_modes(runner, GradientMode.SMOOTHED, draws=2)[1]
        assert compute_mean_cosine(smoothed, compute_gradients(reference, IMAGES, COTANGENTS, draws=2)[1]) > 0.99


@pytest.mark.parametrize("defense", ["jpeg", "bit-depth", "aaa"])
def test_a_defense_with_an_exact_backward_pass_offers_its_approximation(store, defense):
    assert store.create_runner(toys.build_linear_model(), defense).find_masking_operators() == ()
    runner = store.create_runner(toys.build_linear_model(), f"{defense}:backward=exact")
    assert runner.find_masking_operators() == (f"{defense}: backward=exact",)
    default, smoothed = compare_modes(runner, GradientMode.SMOOTHED)
    assert not np.allclose(default, LINEAR_GRADIENTS, atol=1e-2)
    np.testing.assert_allclose(smoothed, LINEAR_GRADIENTS, atol=1e-5)


@pytest.mark.parametrize("defenses", ["bit-depth:bits=1 aaa", "rse:passes=2 resize-pad"])
def test_the_undefended_gradient_is_that_of_the_base_at_the_same_point(store, defenses):
    objective = NamedLoss(Loss.LOG_ODDS, np.arange(12) % 4, None)
    expected = compute_gradients(store.create_runner(build_network()), IMAGES, objective)[1]
    runner = store.create_runner(store.build_pipeline(build_network(), "noise"), defenses)
    default, undefended = compare_modes(runner, GradientMode.UNDEFENDED, objective, draws=2)
    np.testing.assert_allclose(undefended, expected, atol=1e-5)
    assert not np.allclose(default, expected, atol=1e-2)


def test_the_undefended_base_is_the_same_ensemble_or_each_of_its_graphs(store):
    first, second = (store.build_pipeline(model) for model in (build_network(), toys.build_linear_model()))
    defended = store.build_pipeline(first, "jpeg")
    assert defended.has_undefended_base([second, first])
    assert defended.has_undefended_base([store.build_pipeline(first)])
    assert not defended.has_undefended_base([second, defended, store.build_pipeline([first, second])])
    assert not first.has_undefended_base([first])
    ensemble = store.build_pipeline([defended, second])
    assert ensemble.has_undefended_base([store.build_pipeline([first, second])])
    assert ensemble.has_undefended_base([first, second])
    assert not ensemble.has_undefended_base([first])


def test_concurrent_requests_keep_their_modes(store):
    runner = store.create_runner(toys.build_rounding_model())
    modes = [GradientMode.DEFAULT, GradientMode.SMOOTHED] * 20
    with ThreadPoolExecutor(16) as executor:
        results = executor.map(lambda mode: compute_gradients(runner, IMAGES[:1], COTANGENTS[:1], mode=mode), modes)
    assert [bool(gradients.any()) for _, gradients in results] == [False, True] * 20


@pytest.mark.parametrize("mode", [GradientMode.SMOOTHED, GradientMode.UNDEFENDED])
@pytest.mark.parametrize("fast", [False, True])
def test_the_gpu_worker_answers_each_mode_as_the_cpu_worker_does(store, wrap_network, monkeypatch, mode, fast):
    def capture_graph(recorder, compute):
        output = compute().clone()
        return lambda: output.copy_(compute()), output

    monkeypatch.setattr(GraphRecorder, "capture_graph", capture_graph)
    model = wrap_network(masking.WRAPPERS["sine"], toys.build_convolutional_model())
    workers = [CudaWorker(Device(), store.get_path)]
    runner = store.create_runner(model, "rse:passes=2", workers=workers, gradient_batch_size=16)
    reference = store.create_runner(model, "rse:passes=2")
    assert runner.find_masking_operators() == reference.find_masking_operators()
    gradients = compare_modes(runner, mode, fast=fast)[1]
    assert compute_mean_cosine(gradients, compare_modes(reference, mode)[1]) > 0.999


@pytest.mark.parametrize("name", ["thermometer_code", "quantization_pair", "k_winners_take_all", "saturated_softmax"])
def test_the_analysis_and_the_surrogate_run_on_a_device(wrap_network, name):
    graph = wrap_network(masking.WRAPPERS[name]).SerializeToString()

    def compute_smoothed_gradient(device):
        surrogate = build_surrogate(convert_to_torch(graph, device), [toys.SHAPE], batchable=True)
        images = torch.from_numpy(IMAGES).to(device).requires_grad_()
        return torch.autograd.grad(surrogate.module(images)[:, 0].sum(), images)[0].cpu()

    with simulate_device() as simulation:
        actual = compute_smoothed_gradient(simulation.device)
    assert actual.any()
    torch.testing.assert_close(actual, compute_smoothed_gradient("cpu"), atol=1e-3, rtol=1e-3)
