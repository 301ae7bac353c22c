import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from zoogate.losses import Loss

CASES = st.tuples(st.integers(0, 2**32), st.integers(2, 12), st.sampled_from([0.1, 1, 30]))


def generate_inputs(seed, classes, scale):
    """Return logits, labels and targets."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=5)
    return rng.normal(0, scale, (5, classes)), labels, (labels + rng.integers(1, classes, size=5)) % classes


@given(CASES)
def test_cross_entropy_matches_torch(case):
    logits, labels, targets = generate_inputs(*case)
    for loss_targets, sign, classes in ((None, 1, labels), (targets, -1, targets)):
        expected = sign * functional.cross_entropy(torch.tensor(logits), torch.tensor(classes), reduction="none")
        np.testing.assert_allclose(Loss.CROSS_ENTROPY(logits, labels, loss_targets), expected, atol=1e-9)


@given(CASES, st.sampled_from(Loss), st.booleans())
def test_numpy_and_torch_agree(case, loss, targeted):
    arguments = generate_inputs(*case)[: 3 if targeted else 2]
    np.testing.assert_allclose(loss(*arguments), loss(*map(torch.tensor, arguments)), atol=1e-9)


@given(CASES)
def test_margin_is_positive_exactly_for_adversarial_logits(case):
    logits, labels, targets = generate_inputs(*case)
    assert ((Loss.MARGIN(logits, labels) > 0) == (logits.argmax(axis=1) != labels)).all()
    assert ((Loss.MARGIN(logits, labels, targets) > 0) == (logits.argmax(axis=1) == targets)).all()


def test_dlr_matches_its_definition():
    logits = np.array([[7.0, 4.0, 2.0, 1.0, 0.0]])
    assert Loss.DLR(logits, np.array([0])) == pytest.approx((4 - 7) / (7 - 2))
    assert Loss.DLR(logits, np.array([0]), np.array([4])) == pytest.approx((0 - 7) / (7 - 1.5))


def test_log_odds_keep_a_gradient_where_cross_entropy_underflows():
    def compute_gradient(loss):
        logits = torch.tensor([[300.0, 0.0, -1.0]], requires_grad=True)
        return torch.autograd.grad(loss(logits, torch.tensor([0])).sum(), logits)[0][0]

    assert not compute_gradient(Loss.CROSS_ENTROPY).any()
    assert compute_gradient(Loss.LOG_ODDS).tolist() == pytest.approx([-1, 1 / (1 + np.exp(-1)), 1 / (1 + np.e)])
