"""The output policy of an external model: inferred from the probes, or declared."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from attack_client import AccessDenied, InvalidInput, wrap
from attack_client.remote.backends.score_conversion import PolicyEncodingBackend
from tests.support import toys
from tests.support.local_models import attack_images
from zoogate.output_policy import OutputPolicy

IMAGES = toys.make_images(40)
LOGITS = toys.compute_logits(IMAGES, 10).astype(np.float32)


def predict_probabilities(images, temperature=1):
    return softmax(toys.compute_logits(images, 10) / temperature, axis=1)


def predict_rounded_top_3(images, temperature=1):
    probabilities = predict_probabilities(images, temperature)
    indices = np.argsort(-probabilities, axis=1)[:, :3]
    return {"indices": indices, "scores": np.take_along_axis(probabilities, indices, axis=1).round(2)}


def predict_dense_top_2(images):
    probabilities = predict_probabilities(images)
    return np.where(probabilities >= np.sort(probabilities, axis=1)[:, [-2]], probabilities, 0)


@pytest.mark.parametrize(
    ("predict", "top_k", "decimals"),
    [
        (predict_probabilities, None, None),
        (lambda images: toys.compute_logits(images, 10).round(2), None, None),
        (lambda images: predict_probabilities(images).round(2), None, 2),
        (lambda images: predict_probabilities(images).round(5), None, 5),
        (lambda images: (100 * predict_probabilities(images)).round(1), None, 3),
        (lambda images: (255 * predict_probabilities(images)).round().astype(np.uint8), None, 2),
        (predict_rounded_top_3, 3, 2),
        (lambda images: predict_rounded_top_3(images, temperature=50), 3, 2),  # The top scores are tied.
        (predict_dense_top_2, 2, None),
    ],
)
def test_the_probes_recognize_top_k_and_decimals(predict, top_k, decimals):
    metadata = wrap(predict, size=8, classes=10).model("m").description
    assert (metadata.top_k, metadata.decimals) == (top_k, decimals)


@pytest.mark.parametrize("temperature", [1, 50])
def test_a_declared_policy_gives_the_scores_of_a_gateway_with_that_policy(temperature):
    gateway = wrap(lambda images: predict_rounded_top_3(images, temperature), size=8, classes=10, top_k=3, decimals=2)
    expected = OutputPolicy(3, 2).apply_to_logits(LOGITS / temperature)
    actual = gateway.model("m").scores(IMAGES)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert (actual.argmax(axis=1) == LOGITS.argmax(axis=1)).all()


def test_an_inferred_policy_keeps_scores_finite_except_for_attacks_that_support_it():
    model = wrap(predict_rounded_top_3, size=8, classes=10).model("m")
    assert np.isfinite(model.scores(IMAGES)).all()
    encoded_scores = replace(model, backend=PolicyEncodingBackend(model.backend)).scores(IMAGES)
    np.testing.assert_allclose(encoded_scores, OutputPolicy(3, 2).apply_to_logits(LOGITS), atol=1e-4)


def test_only_a_declared_policy_rejects_an_attack_that_needs_every_logit(tmp_path):
    def predict(images):
        return softmax(toys.compute_logits(images), axis=1).round(2)

    rows, _ = attack_images(wrap(predict, size=8), "square", IMAGES[:1], tmp_path / "inferred", eps=0.2)
    assert rows[0]["success"]
    with pytest.raises(AccessDenied) as raised:
        attack_images(wrap(predict, size=8, decimals=2), "square", IMAGES[:1], tmp_path / "declared", eps=0.2)
    assert raised.value.code == "attack_needs_all_logits"


def test_decimals_cannot_be_declared_for_logits():
    with pytest.raises(InvalidInput) as raised:
        wrap(toys.compute_logits, size=8, decimals=2).model("m")
    assert raised.value.code == "decimals_require_probabilities"
