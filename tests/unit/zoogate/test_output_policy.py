"""The mathematics of output policies, against SciPy's softmax and Python's own sorting and rounding."""

import numpy as np
import pytest
from scipy.special import softmax

from zoogate.errors import InvalidInput
from zoogate.output_policy import NO_POLICY, OutputPolicy
from zoogate.tensors import NO_LABEL, compute_labels

POLICIES = [OutputPolicy(k, d) for k in (None, 1, 2, 5, 99) for d in (None, 0, 1, 2, 6) if (k, d) != (None, None)]


def create_logits(class_count=20):
    """Return rows from almost uniform to saturated, some of them with exact ties."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(240, class_count)) * np.geomspace(1e-7, 100, 240)[:, None]
    logits[::7] = logits[::7].round()
    return logits.astype(np.float32)


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_scores_are_the_rounded_top_probabilities_and_keep_the_label(policy):
    logits = create_logits()
    scores = policy.apply_to_logits(logits)
    assert scores.dtype == np.float32
    for row, actual, probabilities in zip(logits, scores, softmax(logits.astype(np.float64), axis=1), strict=True):
        ranking = sorted(range(len(row)), key=lambda index, row=row: -row[index])
        expected = np.zeros(len(row))
        for index in ranking[: policy.top_k]:
            value = probabilities[index]
            expected[index] = value if policy.decimals is None else round(value, policy.decimals)
        label = ranking[0]
        assert (actual >= actual[label]).sum() == 1
        if expected[label] == 0:
            expected[label] = 10.0**-policy.decimals / 4
        np.testing.assert_allclose(np.exp(actual.astype(np.float64)), expected, rtol=1e-5, atol=1e-44)


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_bounds_contain_every_probability(policy):
    logits = create_logits()
    lower, upper = policy.compute_probability_bounds(policy.apply_to_logits(logits))
    probabilities = softmax(logits.astype(np.float64), axis=1)
    assert (lower <= probabilities * (1 + 1e-5) + 1e-44).all()
    assert (probabilities <= upper * (1 + 1e-5) + 1e-44).all()


def test_bounds_of_a_missing_class_come_from_the_last_listed_one_or_the_remaining_mass():
    policy = OutputPolicy(2, 2)
    logits = np.log(np.array([[0.4, 0.2, 0.19, 0.11, 0.1], [0.6, 0.3, 0.05, 0.03, 0.02]], np.float32))
    lower, upper = policy.compute_probability_bounds(policy.apply_to_logits(logits))
    np.testing.assert_allclose(lower[:, :3], [[0.395, 0.195, 0], [0.595, 0.295, 0]], atol=1e-6)
    np.testing.assert_allclose(upper[:, :3], [[0.405, 0.205, 0.205], [0.605, 0.305, 0.11]], atol=1e-6)


def test_models_that_differ_only_in_what_is_hidden_give_identical_bytes():
    logits = np.log([[0.05, 0.501, 0.15, 0.299], [0.15, 0.499, 0.047, 0.304]]) + np.array([[7], [-3]])
    first, second = OutputPolicy(2, 2).apply_to_logits(logits.astype(np.float32))
    assert first.tobytes() == second.tobytes()


def test_a_saturated_score_does_not_reveal_the_margin():
    first, second = OutputPolicy(top_k=1).apply_to_logits(np.array([[0, 20], [0, 30]], np.float32))
    assert first.tolist() == second.tolist() == [-np.inf, 0]


def test_a_row_does_not_depend_on_its_batch():
    logits = create_logits(class_count=3000)
    expected = np.concatenate([OutputPolicy(5).apply_to_logits(row[None]) for row in logits])
    np.testing.assert_array_equal(OutputPolicy(5).apply_to_logits(logits), expected)


def test_a_row_without_a_label_stays_without_one():
    logits = np.array([[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf], [-np.inf, 1]], np.float32)
    scores = OutputPolicy(1, 2).apply_to_logits(logits)
    assert np.isnan(scores[:3]).all()
    assert compute_labels(scores).tolist() == [NO_LABEL] * 3 + [1]


def test_the_stricter_limit_holds():
    assert OutputPolicy(5, 0).combine_with(OutputPolicy(3, 2)) == OutputPolicy(3, 0)
    assert OutputPolicy(top_k=5).combine_with(OutputPolicy(decimals=0)) == OutputPolicy(5, 0)
    assert NO_POLICY.combine_with(OutputPolicy(5)) == OutputPolicy(5).combine_with(NO_POLICY) == OutputPolicy(5)


@pytest.mark.parametrize(
    ("top_k", "decimals", "parameter"),
    [(0, None, "--top-k"), (2**40, 1, "--top-k"), (True, 1, "--top-k"), (1, -1, "--decimals"), (1, 7, "--decimals")],
)
def test_invalid_limits_are_rejected(top_k, decimals, parameter):
    with pytest.raises(InvalidInput) as raised:
        OutputPolicy.from_options(top_k, decimals)
    assert (raised.value.code, raised.value.parameter) == ("invalid_output_policy", parameter)
