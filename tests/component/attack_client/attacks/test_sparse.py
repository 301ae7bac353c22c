"""L0 and L1: the attacks against SciPy's exact solutions, masked gradients, and the rules of the L0 threat model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, brentq, linprog, milp

from attack_client import evaluate, export_examples
from attack_client.attacks.sparse.l1_projection import project_onto_l1_box
from attack_client.engine.norms import L0_NORM, project_to_feasible_set
from attack_client.engine.quantization import quantize_within_ball
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from tests.support import toys
from tests.support.attack_runs import run_local_attack
from tests.support.local_models import LinearModule, RoundingModule
from zoogate.errors import InvalidInput

IMAGES = toys.make_confident_images(6)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
PIXEL_COUNT = 64
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def solve_exactly(image, norm, target, other_classes, classes=4):
    """Return the smallest size at which `target`'s logit reaches those of `other_classes`, by SciPy's solvers."""
    weights, logits = toys.make_weights(classes).T.astype(float), toys.compute_logits(image[None], classes)[0]
    differences, gaps = weights[target] - weights[other_classes], logits[other_classes] - logits[target]
    values = image.ravel().astype(float)
    if norm == "l1":  # The variables are the increases and the decreases.
        bounds = [(0, limit) for limit in (*(1 - values), *values)]
        return linprog(np.ones(2 * toys.SIZE), np.hstack([-differences, differences]), -gaps, bounds=bounds).fun
    # The variables are the changes of the values, and an indicator for each pixel.
    identity, indicators = np.eye(toys.SIZE), np.tile(np.eye(PIXEL_COUNT), (3, 1))
    constraints = [
        LinearConstraint(np.hstack([differences, np.zeros((len(gaps), PIXEL_COUNT))]), lb=gaps),
        LinearConstraint(np.hstack([identity, -(1 - values)[:, None] * indicators]), ub=0),
        LinearConstraint(np.hstack([identity, values[:, None] * indicators]), lb=0),
    ]
    is_indicator = np.repeat([0, 1], [toys.SIZE, PIXEL_COUNT])
    return round(
        milp(is_indicator, integrality=is_indicator, bounds=Bounds(is_indicator - 1, 1), constraints=constraints).fun
    )


def solve_untargeted(images, norm):
    labels = toys.compute_logits(images).argmax(axis=1)
    return np.array(
        [
            min(solve_exactly(image, norm, target, [label]) for target in range(4) if target != label)
            for image, label in zip(images, labels, strict=True)
        ]
    )


@pytest.fixture(scope="module")
def exact_sizes():
    return {norm: solve_untargeted(IMAGES, norm) for norm in ("l0", "l1")}


def test_auto_finds_the_exact_l0_size_of_a_linear_model(tmp_path, exact_sizes):
    assert len(set(exact_sizes["l0"])) >= 3
    assert run_local_attack(tmp_path, "auto", IMAGES, norm="l0").distance.tolist() == exact_sizes["l0"].tolist()


def test_auto_finds_the_l1_distance_of_a_linear_model_within_one_percent(tmp_path, exact_sizes):
    assert (exact_sizes["l1"] > 1.05 * toys.compute_min_distances(IMAGES, "l1")).all()  # The bounds [0,1] matter.
    ratios = run_local_attack(tmp_path, "auto", IMAGES, norm="l1").distance / exact_sizes["l1"]
    assert ((ratios >= 1 - 1e-5) & (ratios <= 1.01)).all()


@pytest.mark.parametrize(("norm", "tolerance"), [("l0", 0), ("l1", 0.01)])
@pytest.mark.default_cases("l1")
def test_targeted_auto_finds_the_size_at_which_the_target_beats_every_class(tmp_path, norm, tolerance):
    run = run_local_attack(tmp_path, "auto", IMAGES, norm=norm, target="least-likely")
    expected = [
        solve_exactly(image, norm, target, [other for other in range(4) if other != target])
        for image, target in zip(IMAGES, run.target, strict=True)
    ]
    np.testing.assert_allclose(run.distance, expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "norm", "factor"),
    [
        ("auto", "l0", 1),
        ("sigma-zero", "l0", 1.34),
        ("auto-score", "l0", 1.34),
        ("sparse-rs", "l0", 1.34),
        ("auto-label", "l0", 1.34),
        ("auto", "l1", 1.01),
        ("apgd", "l1", 1.1),
        ("auto-score", "l1", 1.25),
        ("square", "l1", 1.6),
        ("auto-label", "l1", 2),
    ],
)
@pytest.mark.default_cases("l0")
def test_an_attack_succeeds_near_the_exact_size(tmp_path, exact_sizes, name, norm, factor):
    eps = factor * exact_sizes[norm][-1]
    options = {"eps": int(eps) if norm == "l0" else eps, "queries": 3000, "use_short_settings": False}
    settings = {"loss": "targeted-dlr"} if name == "apgd" else {}
    assert run_local_attack(tmp_path, name, IMAGES[-1:], norm=norm, settings=settings, **options).success.all()


@pytest.mark.parametrize("name", ["auto-score", "sparse-rs"])
@pytest.mark.default_cases("auto-score")
def test_a_search_over_integer_radii_ends_near_the_exact_size(tmp_path, exact_sizes, name):
    run = run_local_attack(tmp_path, name, IMAGES[2:4], norm="l0", queries=3000)
    assert set(run.distance - exact_sizes["l0"][2:4]) <= ({0, 1} if name == "auto-score" else {0, 1, 2})


class DecoyModule(LinearModule):
    """The linear model's outputs, with the gradients of an unrelated one."""

    def forward(self, images):
        decoy = images.flatten(1) @ torch.from_numpy(toys.make_weights(seed=9))
        return super().forward(images.detach()) + (decoy - decoy.detach())


class OneHotModule(LinearModule):
    def forward(self, images):
        logits = super().forward(images)
        return 5.0 * (logits == logits.amax(dim=1, keepdim=True)) + 0 * logits


@pytest.mark.parametrize("norm", ["l0", "l1"])
@pytest.mark.parametrize(
    ("module", "has_eps"), [(RoundingModule, True), (DecoyModule, True), (OneHotModule, True), (DecoyModule, False)]
)
@pytest.mark.default_cases("l0")
def test_auto_falls_back_to_black_box_search_behind_masked_gradients(tmp_path, exact_sizes, module, norm, has_eps):
    max_size = int(np.ceil((2.5 if module is OneHotModule else 1.6) * exact_sizes[norm][3]))
    options = {"eps": max_size if has_eps else None, "settings": {"effort": "quick"}}
    run = run_local_attack(tmp_path, "auto", IMAGES[3:4], victim=module(), norm=norm, **options)
    assert run.success.all()
    assert run.distance[0] <= max_size
    assert run.stage[0].startswith(("auto-score", "auto-label"))


@pytest.mark.parametrize("is_uint8", [False, True])
def test_the_verification_rejects_one_pixel_too_many(is_uint8):
    image, threat = IMAGES[0], ThreatModel(L0_NORM, 3, is_uint8=is_uint8)
    example = image.copy()
    example[:, 0, :3] = (example[:, 0, :3] < 0.5).astype(np.float32)  # Nine values of three pixels.
    assert compute_allowed_distance(example, image, threat) == 3
    value = image[1, 5, 5]
    example[1, 5, 5] = abs(value - np.float32(1 / 255)) if is_uint8 else np.nextafter(value, np.float32(0.5))
    assert compute_allowed_distance(example, image, threat) is None


@given(rngs, st.integers(1, 70))
def test_the_l0_projection_keeps_the_largest_pixels_also_after_rounding(rng, radius):
    image = IMAGES[0] * np.float32(255) * np.float32(1 / 255)  # Some values differ from their level in the last bit.
    point = rng.random(toys.SHAPE, np.float32)
    projected = project_to_feasible_set(L0_NORM, point, image, float(radius))
    energies, is_changed = np.square(point - image).sum(axis=0), (projected != image).any(axis=0)
    assert is_changed.sum() == min(radius, PIXEL_COUNT)
    assert energies[is_changed].min() >= energies[~is_changed].max(initial=0)
    tensor = project_to_feasible_set(L0_NORM, torch.tensor(point), torch.tensor(image), float(radius))
    np.testing.assert_array_equal(tensor, projected)
    quantized = quantize_within_ball(projected[None], image, L0_NORM, float(radius))
    assert L0_NORM.compute_norm(quantized - image).item() <= radius


@settings(max_examples=30)
@given(rngs, st.floats(0.01, 30))
def test_the_l1_box_projection_is_the_capped_soft_threshold_that_meets_the_radius(rng, radius):
    image, perturbation = IMAGES[0].astype(float), rng.normal(size=toys.SHAPE)

    def apply_threshold(threshold):
        return (image + np.sign(perturbation) * (abs(perturbation) - threshold).clip(0)).clip(0, 1) - image

    expected = apply_threshold(brentq(lambda threshold: abs(apply_threshold(threshold)).sum() - radius, 0, 10))
    actual = project_onto_l1_box(perturbation, image, radius)
    assert abs(actual).sum() == pytest.approx(radius)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("eps", [2.5, "8/255"])
def test_an_l0_eps_must_be_an_integer(eps):
    with pytest.raises(InvalidInput) as error:
        evaluate(LinearModule(), IMAGES, LABELS, norm="l0", eps=eps, verbose=False)
    assert error.value.code == "eps_not_an_integer"


def test_evaluate_reports_and_exports_l0_examples(tmp_path, exact_sizes):
    eps = int(np.median(exact_sizes["l0"]))
    result = evaluate(LinearModule(), IMAGES, LABELS, norm="l0", eps=eps, verbose=False)
    assert result.robust_accuracy == pytest.approx((exact_sizes["l0"] > eps).mean())
    assert f"L0 ≤ {eps}" in str(result)
    assert export_examples(result, tmp_path, model=LinearModule()).example_count == (exact_sizes["l0"] <= eps).sum()
