"""An SVMClassifier is served with its own labels, and with a gradient."""

import numpy as np
import onnx
import pytest
import torch

from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import convert_to_torch

IMAGES = np.random.default_rng(0).random((300, 3, 8, 8), np.float32)
KERNEL_PARAMETERS = {"LINEAR": [0.0, 0, 0], "RBF": [0.02, 0, 0], "POLY": [0.01, 0.5, 3], "SIGMOID": [0.02, -1, 0]}


def build_svm_graph(linear, kernel, class_count, opset=17, **attributes):
    """Each pair's intercept is set so that its boundary divides IMAGES in half, which makes cyclic votes common."""
    rng = np.random.default_rng(1)
    vector_counts = [2 + index % 2 for index in range(class_count)]
    svm_attributes = {
        "kernel_type": kernel,
        "kernel_params": [float(value) for value in KERNEL_PARAMETERS[kernel]],
        "support_vectors": rng.random(sum(vector_counts) * 192).tolist(),
        "vectors_per_class": vector_counts,
        "coefficients": rng.normal(size=(class_count - 1) * sum(vector_counts)).tolist(),
        "classlabels_ints": list(range(class_count)),
    }
    pair_count = class_count * (class_count - 1) // 2
    model = build_graph(linear, opset, svm_attributes | {"rho": [0.0] * pair_count})
    decisions = run_source_graph(model)[1][:, -pair_count:]
    return build_graph(linear, opset, svm_attributes | {"rho": (-decisions.mean(axis=0)).tolist()} | attributes)


def build_graph(linear, opset, attributes):
    model = linear.build_graph("features = Flatten(x)", outputs="int64[N] label, float[N,K] y", opset=opset)
    node = onnx.helper.make_node("SVMClassifier", ["features"], ["label", "y"], domain="ai.onnx.ml", **attributes)
    model.graph.node.append(node)
    return model


def run_source_graph(model):
    return open_session(model.SerializeToString()).run(None, {"x": IMAGES})


@pytest.mark.parametrize(("class_count", "opset"), [(2, 9), (3, 18), (6, 17)])
@pytest.mark.parametrize("kernel", KERNEL_PARAMETERS)
def test_labels_equal_the_operators_and_gradients_match_finite_differences(linear, kernel, class_count, opset):
    model = build_svm_graph(linear, kernel, class_count, opset)
    expected_labels, _ = run_source_graph(model)
    canonical = linear.import_graph(model)
    assert canonical.batchable
    assert len(set(expected_labels)) == class_count
    np.testing.assert_array_equal(linear.run_canonical(canonical, IMAGES).argmax(axis=1), expected_labels)

    images = torch.tensor(IMAGES, requires_grad=True)
    convert_to_torch(canonical.graph, "cpu")(images)[:, 0].sum().backward()
    gradient_norms = images.grad.flatten(1).norm(dim=1).numpy()
    step = 0.01 * images.grad.numpy() / gradient_norms.reshape(-1, 1, 1, 1)
    differences = linear.run_canonical(canonical, IMAGES + step) - linear.run_canonical(canonical, IMAGES - step)
    # The other images are within one step of a change of the nearest pair, or of the vote.
    assert np.isclose(differences[:, 0] / 0.02, gradient_norms, rtol=0.02).mean() > 0.8


def test_the_scores_are_margins_and_a_cyclic_vote_keeps_its_winner(linear):
    model = build_svm_graph(linear, "RBF", 3)
    labels, decisions = run_source_graph(model)
    zero_over_one, zero_over_two, one_over_two = decisions.T
    signed_decisions = [[zero_over_one, zero_over_two], [-zero_over_one, one_over_two], [-zero_over_two, -one_over_two]]
    margins = np.min(signed_decisions, axis=1).T
    is_cyclic = margins.max(axis=1) < 0
    logits = linear.run_canonical(linear.import_graph(model), IMAGES)
    assert is_cyclic.sum() > 20
    np.testing.assert_allclose(logits[~is_cyclic], margins[~is_cyclic], atol=1e-5)
    np.testing.assert_array_equal(logits[is_cyclic].argmax(axis=1), labels[is_cyclic])


def test_calibrated_probabilities_do_not_change_the_labels(linear):
    model = build_svm_graph(linear, "RBF", 3, prob_a=[-2.0] * 3, prob_b=[0.5, -0.3, 0.2])
    labels, probabilities = run_source_graph(model)
    assert (probabilities.argmax(axis=1) != labels).any()
    np.testing.assert_array_equal(linear.run_canonical(linear.import_graph(model), IMAGES).argmax(axis=1), labels)


def test_the_one_vs_rest_form_keeps_its_scores(linear):
    attributes = {"coefficients": linear.make_weights().T.ravel().tolist(), "rho": [0.5], "kernel_params": [0.0] * 3}
    model = build_graph(linear, 17, attributes | {"classlabels_ints": [0, 1, 2, 3]})
    linear.assert_logits(linear.import_graph(model), run_source_graph(model)[1], IMAGES)
