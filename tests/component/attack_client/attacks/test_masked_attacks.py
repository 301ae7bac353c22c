"""Every attack within a mask, the closed forms of a linear model, and how masked results are kept apart."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from attack_client import evaluate, evaluate_suite, export_examples
from attack_client.attacks import ATTACKS
from attack_client.engine.mask import Mask
from attack_client.engine.norms import NORMS
from attack_client.engine.threat_model import ThreatModel
from attack_client.engine.verification import compute_allowed_distance
from tests.support import toys
from tests.support.attack_runs import ATTACK_NAMES, LARGE_RADII, run_local_attack
from tests.support.input_errors import raises_error
from tests.support.local_models import LinearModule, make_surrogate_weights
from zoogate.errors import CheckFailed

REGION = np.zeros((8, 8), bool)  # An L shape and a separate pixel.
REGION[1:, :3] = REGION[6:, :7] = REGION[0, 7] = True
IMAGES = toys.make_images(12)
LABELS = toys.compute_logits(IMAGES).argmax(axis=1)
MASKED_CASES = [
    (name, norm) for name in ATTACK_NAMES for norm in ATTACKS[name].norms[: None if name.startswith("auto") else 1]
]


class GuardedModule(LinearModule):
    """Counts the queries that differ from every clean image outside `REGION`, after the backend's probes."""

    def __init__(self, images):
        super().__init__()
        self.fixed_values, self.violation_count = images[:, :, ~REGION], 0
        self.has_started = False

    def forward(self, images):
        is_equal = images.numpy(force=True)[:, None, :, ~REGION] == self.fixed_values
        is_within_region = is_equal.all(axis=(2, 3)).any(axis=1)
        self.has_started |= bool(is_within_region.any())
        self.violation_count += self.has_started * int((~is_within_region).sum())
        return super().forward(images)


def compute_masked_distances(images, norm, region=REGION):
    """Return each image's smallest distance: bisect the length of the best step within `region` and [0,1]."""
    logits, weights = toys.compute_logits(images), toys.make_weights().T.reshape(4, *toys.SHAPE) * region
    gaps = logits.max(axis=1, keepdims=True) - logits
    gradients = (weights - weights[logits.argmax(axis=1)][:, None]).astype(np.float64)
    directions = np.sign(gradients) if norm == "linf" else gradients
    lower, upper = np.zeros_like(gaps), np.full_like(gaps, 1000)
    for _ in range(50):
        middle = (lower + upper) / 2
        steps = (images[:, None] + middle[..., None, None, None] * directions).clip(0, 1) - images[:, None]
        is_adversarial = (steps * gradients).sum(axis=(2, 3, 4)) > gaps
        lower, upper = np.where(is_adversarial, lower, middle), np.where(is_adversarial, middle, upper)
    distances = np.linalg.norm(steps.reshape(*gaps.shape, -1), np.inf if norm == "linf" else 2, axis=2)
    return np.where(upper < 1000, distances, np.inf).min(axis=1)


def assert_within_region(run, images, region=REGION):
    assert np.array_equal(run.examples[:, :, ~region], images[:, :, ~region])


@pytest.mark.parametrize(("name", "norm"), MASKED_CASES)
def test_every_query_and_example_is_within_the_mask(tmp_path, name, norm):
    victim = GuardedModule(IMAGES[:2])
    options = {"norm": norm, "eps": 2 * LARGE_RADII[norm], "mask": REGION, "queries": 3000}
    run = run_local_attack(tmp_path, name, IMAGES[:2], victim=victim, **options)
    assert run.success.all()
    assert_within_region(run, IMAGES[:2])
    assert victim.violation_count == 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("name", "tolerance"), [("auto", 0.01), ("auto-score", 0.1), ("auto-label", 0.1)])
@pytest.mark.default_cases("auto", "auto-label")
def test_the_smallest_distance_is_that_of_the_closed_form(tmp_path, name, norm, tolerance):
    images = IMAGES if name == "auto" else IMAGES[:1]
    run = run_local_attack(tmp_path, name, images, norm=norm, mask=REGION)
    ratios = run.distance / compute_masked_distances(images, norm)
    assert 1 - 1e-4 <= ratios.min() <= ratios.max() <= 1 + tolerance


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_auto_breaks_exactly_the_images_that_the_closed_form_does(tmp_path, norm):
    distances = compute_masked_distances(IMAGES, norm)
    eps = float(np.median(distances))
    run = run_local_attack(tmp_path, "auto", IMAGES, norm=norm, eps=eps, mask=REGION)
    assert run.status.tolist() == np.where(distances <= eps, "broken", "survived").tolist()


def test_the_fewest_pixels_within_a_mask_are_exact(tmp_path):
    images = toys.make_patch_images(6, side=2)
    expected = toys.compute_min_pixel_counts(images, region=REGION).tolist()
    assert expected != toys.compute_min_pixel_counts(images).tolist()
    assert run_local_attack(tmp_path, "auto", images, norm="l0", mask=REGION).distance.tolist() == expected


@pytest.mark.parametrize("name", ["patch", "patch-score"])
def test_the_smallest_patch_within_a_mask_is_exact(tmp_path, name):
    images = toys.make_patch_images(100, side=2)
    sides, indices = np.unique(toys.compute_min_patch_sides(images, region=REGION), return_index=True)
    options = {"queries_per_try": 400} if name == "patch-score" else {}
    run = run_local_attack(tmp_path, name, images[indices[:2]], mask=REGION, **options)
    assert run.distance.tolist() == sides[:2].tolist() == [2, 3]


@pytest.mark.parametrize("pixels", ["float", "uint8"])
@pytest.mark.parametrize("name", ["auto", "auto-score", "auto-label"])
def test_a_targeted_attack_starts_and_ends_within_the_mask(tmp_path, name, pixels):
    options = {"norm": "l2", "eps": 3, "target": "random", "limit": 3, "pixels": pixels}
    run = run_local_attack(tmp_path, name, IMAGES, mask=REGION, **options)
    assert toys.compute_logits(run.examples).argmax(axis=1).tolist() == run.target.tolist()
    assert_within_region(run, IMAGES[run.source_index])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["auto", "auto-score", "auto-label"])
def test_a_mask_of_one_pixel_breaks_exactly_the_images_that_it_can(tmp_path, name, norm):
    region = np.arange(64).reshape(8, 8) == 27
    is_breakable = np.isfinite(compute_masked_distances(IMAGES, norm, region))
    images = IMAGES[[is_breakable.argmax(), is_breakable.argmin()]]
    run = run_local_attack(tmp_path, name, images, norm=norm, eps=1, mask=region, queries=400)
    is_inconclusive = name == "auto-label" or (name, norm) == ("auto-score", "linf")  # No start, or only 8 corners.
    assert run.status.tolist() == ["broken", "unfinished" if is_inconclusive else "survived"]


def test_a_smoothed_transfer_gradient_changes_only_the_mask(tmp_path):
    surrogate = LinearModule(make_surrogate_weights())
    run = run_local_attack(tmp_path, "ti", IMAGES[:3], surrogate=surrogate, eps=0.4, mask=REGION)
    assert run.success.all()
    assert_within_region(run, IMAGES[:3])


@pytest.mark.parametrize("is_uint8", [False, True])
@pytest.mark.parametrize("norm", sorted({norm for _, norm in MASKED_CASES}))
def test_the_verification_rejects_one_pixel_outside_the_mask(norm, is_uint8):
    image, threat = IMAGES[0], ThreatModel(NORMS[norm], None, is_uint8=is_uint8, mask=Mask(REGION))
    example = np.where(REGION, np.float32(1), image)
    assert compute_allowed_distance(example, image, threat)
    example[2, 0, 6] = image[2, 0, 6] + 1 / 255 if is_uint8 else np.nextafter(image[2, 0, 6], 1)
    assert compute_allowed_distance(example, image, threat) is None


def test_packing_keeps_each_pixel_of_the_region_once_and_only_crops_a_rectangle():
    rng, image = np.random.default_rng(0), IMAGES[0]
    for density in np.linspace(0.1, 1, 30):
        region = rng.random((8, 8)) < density
        layout = Mask(region).packed_layout
        assert layout.indices.size <= max(1.3 * region.sum(), 12)
        (point,) = layout.insert_pixels(layout.extract_pixels(1 - image, 0)[None], image)
        assert np.array_equal(point, np.where(region, 1 - image, image))
    rectangle = Mask(np.pad(np.ones((3, 6), bool), ((2, 3), (1, 1))))
    assert np.array_equal(rectangle.packed_layout.extract_pixels(image, 0), image[:, 2:5, 1:7])


def test_a_run_resumes_with_the_same_region_and_with_no_other(tmp_path):
    def run_evaluation(mask):
        return evaluate(LinearModule(), IMAGES, LABELS, eps=0.03, mask=mask, out=tmp_path / "run", verbose=False)

    expected = run_evaluation(REGION).rows
    Image.fromarray(REGION).convert("RGB").save(tmp_path / "mask.png")
    assert run_evaluation(tmp_path / "mask.png").rows.equals(expected)
    for mask in (None, REGION[::-1]):
        with raises_error("run_settings_mismatch", match="mask was"):
            run_evaluation(mask)


def test_a_baseline_without_the_mask_is_not_compared(tmp_path):
    evaluate(LinearModule(), IMAGES, LABELS, eps=0.03, out=tmp_path / "run", verbose=False)
    with raises_error("baseline_threat_model_missing"):
        evaluate(LinearModule(), IMAGES, LABELS, eps=0.03, mask=REGION, baseline=tmp_path / "run", verbose=False)


def test_a_suite_reports_and_gates_masked_results_on_their_own(tmp_path):
    Image.fromarray(REGION).save(tmp_path / "mask.png")
    robust_accuracies = {
        False: (toys.compute_min_distances(IMAGES, "linf") > 0.02).mean(),
        True: (compute_masked_distances(IMAGES, "linf") > 0.02).mean(),
    }
    assert robust_accuracies[False] < robust_accuracies[True] < 1

    def run_suite(fail_under):
        threat = '[[threats]]\nnorm = "linf"\neps = 0.02\n'
        text = f'{threat}{threat}mask = "mask.png"\nfail_under = {fail_under}\n'
        text += '[[threats]]\nnorm = "patch"\neps = 1\n[[attacks]]\nname = "auto"\n'
        (tmp_path / "suite.toml").write_text(text)
        evaluate_suite(tmp_path / "suite.toml", LinearModule(), IMAGES, LABELS, out=tmp_path / "study", verbose=False)

    run_suite(robust_accuracies[True] - 0.01)
    summary = json.loads((tmp_path / "study" / "summary.json").read_text())
    results = [result for result in summary["results"] if result["threat_model"]["norm"] == "linf"]
    assert [threat["mask"] for threat in summary["unions"][0]["threat_models"]] == ["", ""]
    actual = {bool(result["threat_model"]["mask"]): result["robust_accuracy"] for result in results}
    assert actual == pytest.approx(robust_accuracies)
    assert "(30 of 64 pixels)" in (tmp_path / "study" / "report.html").read_text()
    with pytest.raises(CheckFailed, match="within mask"):
        run_suite(robust_accuracies[True] + 0.01)


@pytest.mark.parametrize("norm", ["l2", "patch"])
def test_exported_files_stay_within_the_mask(tmp_path, norm):
    module = LinearModule()
    result = evaluate(module, IMAGES[:3], LABELS[:3], norm=norm, mask=REGION, verbose=False)
    export_examples(result, tmp_path / "export", model=module)
    paths = sorted((tmp_path / "export").glob("*.png"))
    examples = np.stack([np.asarray(Image.open(path)).transpose(2, 0, 1) for path in paths]) / np.float32(255)
    assert np.array_equal(examples[:, :, ~REGION], IMAGES[:3, :, ~REGION])
    assert (toys.compute_logits(examples).argmax(axis=1) != LABELS[:3]).all()


def test_a_transform_of_the_whole_image_takes_no_mask():
    with raises_error("unsupported_combination", match="takes no `mask`"):
        evaluate(LinearModule(), IMAGES, LABELS, attack="spatial", mask=REGION, verbose=False)


ONE_PIXEL = np.pad([[True]], ((3, 4), (3, 4)))


@pytest.mark.parametrize("norm", ["l0", "l1"])
@pytest.mark.parametrize("name", ["auto", "auto-score", "auto-label"])
def test_a_search_of_one_pixel_ends_soon_and_does_not_blame_the_scores(tmp_path, name, norm):
    """No color of that pixel changes the image's label."""
    images = IMAGES[toys.compute_min_pixel_counts(IMAGES, region=ONE_PIXEL) > 1][:1]
    (row,) = run_local_attack(tmp_path, name, images, norm=norm, mask=ONE_PIXEL).rows
    assert row["status"] == ("survived" if name == "auto" else "unfinished")
    assert set(row["diagnostics"]) <= {"stalled"}
    assert row["queries"] < (1000 if name == "auto" else 100)


def test_a_label_search_outside_the_ball_is_no_sign_of_masked_gradients(tmp_path):
    images = IMAGES[toys.compute_min_pixel_counts(IMAGES, region=ONE_PIXEL) == 1][:1]
    (row,) = run_local_attack(tmp_path, "auto", images, norm="l1", mask=ONE_PIXEL).rows
    assert row["status"] == "broken"
    assert "black box stronger" not in row["diagnostics"]


def test_scores_that_are_coarse_are_diagnosed_within_a_mask_too(tmp_path):
    class RoundedLogitsModule(LinearModule):
        def forward(self, images):
            return (super().forward(images) / 8).round() * 8 + 0.01 * torch.arange(4) ** 0.5

    victim, options = RoundedLogitsModule(), {"norm": "l0", "eps": 1, "mask": REGION, "queries": 60}
    images = toys.make_confident_images(2)[1:]
    (row,) = run_local_attack(tmp_path, "auto-score", images, victim=victim, **options).rows
    assert "coarse scores" in row["diagnostics"]


@pytest.mark.parametrize("name", ["sparse-rs", "patch-score"])
def test_a_size_may_exceed_the_region(tmp_path, name):
    assert run_local_attack(tmp_path, name, IMAGES[:1], eps=20, mask=ONE_PIXEL).distance.tolist() == [1]


def test_a_radius_search_that_finds_no_example_in_the_region_is_no_sign_of_masked_gradients():
    images = toys.make_confident_images(12)[4:]
    labels = toys.compute_logits(images).argmax(axis=1)
    result = evaluate(LinearModule(), images, labels, attack="bim", mask=ONE_PIXEL, verbose=False)
    assert set(result.rows["status"].to_pylist()) == {"survived"}
    (summary,) = json.loads((result.directory / "summary.json").read_text())["results"]
    assert summary["diagnostics"] == []


def test_the_headline_names_the_mask():
    result = evaluate(LinearModule(), IMAGES, LABELS, attack="pgd", eps=0.01, mask=REGION, verbose=False)
    assert "(within a mask)" in result._repr_html_()
