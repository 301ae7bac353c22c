"""A Python function as a model: what the probes infer about its output, and what is rejected."""

import numpy as np
import pytest
from scipy.special import softmax

from attack_client import InvalidInput, wrap
from tests.support import toys

IMAGES = toys.make_images(20)
LOGITS = toys.compute_logits(IMAGES, 10)


def predict_probabilities(images, classes=10):
    return softmax(toys.compute_logits(images, classes), axis=1)


def predict_top_3_probabilities(images):
    probabilities = predict_probabilities(images)
    return np.where(probabilities >= np.sort(probabilities, axis=1)[:, [-3]], probabilities, 0)


def predict_top_5(images, offset=0):
    logits = toys.compute_logits(images, 10) + offset
    indices = np.argsort(-logits, axis=1)[:, :5]
    return {"indices": indices, "scores": np.take_along_axis(logits, indices, axis=1)}


def predict_wrong_label(images):
    logits = toys.compute_logits(images, 10)
    return {"y": logits, "label": logits.argmin(axis=1)}


@pytest.mark.parametrize(
    ("predict", "scale", "note"),
    [
        (predict_top_3_probabilities, 1, "partial or rounded probabilities"),
        (lambda images: predict_probabilities(images, 2).round(2), 1, "rounded to 2 decimals"),
        (lambda images: softmax(toys.compute_logits(images, 150) / 50, axis=1).round(2), 1, "rounded to 2 decimals"),
        (lambda images: 100 * predict_probabilities(images), 100, "multiplied by 100"),
        (lambda images: (100 * predict_probabilities(images)).round().astype(int), 100, "rounded to 0 decimals"),
        (lambda images: 100 * predict_top_3_probabilities(images), 100, "multiplied by 100"),
        (lambda images: (255 * predict_probabilities(images)).round().astype(np.uint8), 255, "multiplied by 255"),
    ],
)
def test_partial_rounded_or_scaled_probabilities_are_converted_with_a_note(caplog, predict, scale, note):
    scores = wrap(predict, size=8).model("m").scores(IMAGES)
    np.testing.assert_allclose(np.exp(scores), predict(IMAGES) / scale, atol=1e-5)
    assert note in caplog.text


@pytest.mark.parametrize(
    "transform", [lambda logits: logits, lambda logits: logits.clip(min=0), np.abs, lambda logits: logits.round(2)]
)
def test_logits_are_passed_through_without_a_note(caplog, transform):
    scores = wrap(lambda images: transform(toys.compute_logits(images, 10)), size=8).model("m").scores(IMAGES)
    np.testing.assert_allclose(scores, transform(LOGITS), atol=1e-5)
    assert not caplog.text


@pytest.mark.parametrize("offset", [0, 8])
def test_top_k_logits_go_to_their_classes(offset):
    scores = wrap(lambda images: predict_top_5(images, offset), size=8, classes=10).model("m").scores(IMAGES)
    is_listed = np.sort(LOGITS, axis=1)[:, [-5]] <= LOGITS
    np.testing.assert_allclose(scores[is_listed], LOGITS[is_listed] + offset, atol=1e-5)
    assert ((scores >= np.sort(scores, axis=1)[:, [-5]]) == is_listed).all()


def test_the_label_output_resolves_a_tie():
    def predict(images):
        logits = toys.compute_logits(images, 10)
        return {"y": softmax(logits / 50, axis=1).round(1), "label": logits.argmax(axis=1)}

    assert (wrap(predict, size=8, classes=10).model("m").labels(IMAGES) == LOGITS.argmax(axis=1)).all()


@pytest.mark.parametrize(("options", "first_class"), [({}, 1), ({"background": False}, 0)])
def test_the_background_class_of_1001_is_dropped_by_default(options, first_class):
    model = wrap(lambda images: toys.compute_logits(images, 1001), size=8, **options).model("m")
    np.testing.assert_allclose(model.scores(IMAGES), toys.compute_logits(IMAGES, 1001)[:, first_class:], atol=1e-5)


@pytest.mark.parametrize("sigma", [0, 0.01])
@pytest.mark.parametrize("access", ["label", "scores"])
def test_repeated_probes_show_whether_a_model_is_stochastic(sigma, access):
    rng = np.random.default_rng(0)

    def predict(images):
        scores = toys.compute_logits(images + sigma * rng.normal(size=images.shape))
        return scores.argmax(axis=1) if access == "label" else scores

    metadata = wrap(predict, size=8, classes=4).model("m").description
    assert (metadata.random, metadata.access) == (bool(sigma), access)


@pytest.mark.parametrize(
    ("predict", "options", "code"),
    [
        (toys.compute_logits, {}, "input_size_required"),
        (toys.compute_logits, {"size": 9}, "function_failed"),
        (toys.compute_logits, {"size": 8, "std": (1, 2)}, "invalid_channel_values"),
        (toys.compute_logits, {"size": 8, "std": 0}, "non_positive_std"),
        (lambda images: toys.compute_logits(images).argmax(axis=1), {"size": 8}, "class_count_required"),
        (lambda images: toys.compute_logits(images)[:, 0], {"size": 8}, "invalid_output_shape"),
        (predict_top_5, {"size": 8}, "class_count_required"),
        (lambda images: predict_top_5(images)["scores"], {"size": 8}, "top_k_without_indices"),
        (predict_wrong_label, {"size": 8}, "label_disagrees_with_scores"),
    ],
)
def test_a_wrong_setting_or_an_ambiguous_output_is_rejected(predict, options, code):
    with pytest.raises(InvalidInput) as error:
        wrap(predict, **options).model("m")
    assert error.value.code == code


def test_a_misspelled_setting_gets_a_suggestion():
    with pytest.raises(InvalidInput, match="Did you mean 'mean'"):
        wrap(toys.compute_logits, size=8, maen=1)
