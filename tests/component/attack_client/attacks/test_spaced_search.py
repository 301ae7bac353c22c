"""The adaptive attacks against the server's detector, and against one that rejects by L2 distance to a past query."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

from attack_client.attacks.spaced.spacing import SpacingEstimator
from attack_client.remote.arrays import concatenate_on_host
from attack_client.remote.backends.pytorch import TorchBackend
from model_server.detection.near_duplicates import NearDuplicateDetector
from tests.support import toys
from tests.support.local_models import LinearModule, attack_images, make_surrogate_weights, open_modules
from zoogate.access import Access
from zoogate.arrays import to_unit_range
from zoogate.tensors import REJECTED_LABEL

IMAGES = toys.make_images(4)


def create_fingerprint_backend(secret):
    """Return a backend that rejects the label and score queries that the server's detector would, under `secret`."""
    detector = NearDuplicateDetector(secret)

    class FingerprintBackend(TorchBackend):
        def start_batch(self, batch, blocking):
            output = super().start_batch(batch, blocking)()
            if batch.spec.access != Access.GRADIENT:
                rows = detector.find_duplicate_rows("key", concatenate_on_host(batch.image_parts))
                output.predictions[rows] = REJECTED_LABEL if output.predictions.ndim == 1 else -np.inf
            return lambda: output

    return FingerprintBackend


def create_detector_backend(min_distance, accepts_repeats):
    """Return a backend whose "victim" rejects label and score queries within `min_distance` of an earlier one."""

    class DetectorBackend(TorchBackend):
        def __init__(self, name, module, shape):
            super().__init__(name, module, shape)
            self.history, self.accepted_images, self.rejected_count = {}, set(), 0

        def start_batch(self, batch, blocking):
            output = super().start_batch(batch, blocking)()
            if self.metadata.name != "victim" or batch.spec.access == Access.GRADIENT:
                return lambda: output
            images, predictions = to_unit_range(concatenate_on_host(batch.image_parts)), output.predictions.copy()
            for row, (image, sample_index) in enumerate(zip(images, batch.sample_indices, strict=True)):
                if self.record_image(image.ravel().copy(), sample_index):
                    predictions[row] = REJECTED_LABEL if predictions.ndim == 1 else -np.inf
                    self.rejected_count += 1
            return lambda: output._replace(predictions=predictions)

        def record_image(self, image, sample_index):
            """Return whether `image` is rejected."""
            if accepts_repeats and image.tobytes() in self.accepted_images:
                return False
            history = self.history.get(sample_index, np.empty((0, image.size), np.float32))
            self.history[sample_index] = np.vstack([history, image])
            if (np.linalg.norm(history - image, axis=1) < min_distance).any():
                return True
            self.accepted_images.add(image.tobytes())
            return False

    return DetectorBackend


@pytest.fixture
def attack_with_detector(tmp_path):
    def run_attack(name, min_distance, accepts_repeats=True, images=IMAGES, **options):
        """Return the rows, after checking their counts against the backend's and their examples against the model."""
        backend_class = create_detector_backend(min_distance, accepts_repeats)
        gateway = open_modules(backend_class, victim=LinearModule(), surrogate=LinearModule(make_surrogate_weights()))
        rows, examples = attack_images(gateway, name, images, Path(mkdtemp(dir=tmp_path), "run"), **options)
        backend = gateway.model("victim").backend
        assert sum(row["refused_queries"] for row in rows) == backend.rejected_count > 0
        assert sum(row["queries"] + row["check_queries"] for row in rows) == backend.query_count
        for row, example in zip(rows, examples, strict=True):
            if row["success"]:
                prediction = toys.compute_logits(example[None]).argmax()
                assert prediction != row["label"] if row["target"] is None else prediction == row["target"]
                assert example.tobytes() in backend.accepted_images
        return rows

    return run_attack


def get_statuses(rows):
    return {(row["status"], row["stop"]) for row in rows}


@pytest.mark.parametrize("threshold", [0.001, 0.02, 0.2])
def test_the_spacing_converges_to_a_detectors_threshold(threshold):
    estimator = SpacingEstimator()
    for _ in range(20):
        estimator.record_rejection_rate(float(estimator.spacing < threshold))
    assert estimator.spacing == pytest.approx(threshold, rel=0.1)


@pytest.mark.parametrize("is_targeted", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["auto-score", "auto-label"])
@pytest.mark.default_cases("linf")
def test_images_are_broken_although_the_plain_attacks_steps_are_rejected(attack_with_detector, name, norm, is_targeted):
    images = toys.make_images(12)
    targets = np.argsort(toys.compute_logits(images), axis=1)[:, -2] if is_targeted else None
    min_distances = toys.compute_min_distances(images, norm, targets=targets)
    eps = float(1.7 * min_distances.max())
    eps_length = eps * (np.sqrt(images[0].size) if norm == "linf" else 1)
    options = {"target": "file", "targets": targets} if is_targeted else {}
    min_distance = (0.5 if (name, norm) == ("auto-score", "linf") else 0.3) * eps_length  # Its steps are longer.
    rows = attack_with_detector(name, min_distance, images=images, norm=norm, eps=eps, queries=1500, **options)
    assert get_statuses(rows) == {("broken", "example found")}
    assert any(row["stage"].startswith("spaced") and "rejected queries" in row["diagnostics"] for row in rows)


@pytest.mark.parametrize("name", ["auto-score", "auto-label"])
def test_the_minimum_norm_is_approached(attack_with_detector, name):
    min_distances = toys.compute_min_distances(IMAGES[:2], "l2")
    rows = attack_with_detector(name, 0.25 * min_distances.min(), images=IMAGES[:2], norm="l2", queries=1200)
    assert {row["status"] for row in rows} == {"broken"}
    ratios = [row["distance"] for row in rows] / min_distances
    assert 1 <= ratios.min() <= ratios.max() < 1.6


@pytest.mark.parametrize("name", ["auto-score", "auto-label", "guided", "auto"])
def test_a_robust_image_survives_if_its_candidates_are_answered(attack_with_detector, name):
    eps = 0.8 * toys.compute_min_distances(IMAGES, "l2").min()
    options = {"surrogates": ["surrogate"]} if name == "guided" else {}
    rows = attack_with_detector(name, 0.3 * eps, norm="l2", eps=eps, queries=400, **options)
    assert {row["status"] for row in rows} == {"survived"}
    assert sum(row["refused_queries"] for row in rows) < 0.3 * sum(row["queries"] for row in rows)


@pytest.mark.parametrize("name", ["auto-score", "auto-label", "auto"])
def test_an_image_is_unfinished_if_every_point_of_the_ball_is_rejected(attack_with_detector, name):
    eps = 1.5 * toys.compute_min_distances(IMAGES, "l2").max()
    rows = attack_with_detector(name, 1.01 * eps, norm="l2", eps=eps, queries=300)
    assert get_statuses(rows) == {("unfinished", "refused by a detector")}


@pytest.mark.parametrize("eps", [0.2, None])
@pytest.mark.parametrize("name", ["auto-score", "auto-label"])
def test_a_rejected_verification_is_neither_a_success_nor_a_survival(attack_with_detector, name, eps):
    rows = attack_with_detector(name, 1e-6, accepts_repeats=False, norm="linf", eps=eps, queries=200)
    assert get_statuses(rows) == {("unfinished", "refused by a detector")}
    assert eps is None or not any(row["success"] for row in rows)


def test_the_attack_stops_early_if_no_spacing_is_enough(attack_with_detector):
    rows = attack_with_detector("auto-score", np.inf, eps=0.1, queries=5000)
    assert get_statuses(rows) == {("unfinished", "refused by a detector")}
    assert all(row["queries"] < 250 for row in rows)


def test_a_rejected_rounding_check_is_unknown(attack_with_detector):
    rows = attack_with_detector("auto-score", 0.1, eps=0.2, check_rounding=True)
    assert {(row["status"], row["survives_rounding"]) for row in rows} == {("broken", None)}


@pytest.mark.parametrize("name", ["auto-score", "auto-label"])
def test_the_spaced_search_takes_over_within_a_mask(attack_with_detector, name):
    rows = attack_with_detector(name, 1.0, eps=0.15, queries=600, mask=np.tri(8))
    assert {row["status"] for row in rows} == {"broken"}
    assert any(row["refused_queries"] for row in rows)


@pytest.mark.parametrize("secret_seed", [3, 11])
def test_auto_is_exact_although_a_verification_or_a_short_trial_is_rejected(tmp_path, secret_seed):
    """Under both secrets the detector rejects the gradients' example of an image. Under the first, also a trial."""
    images = toys.make_images(12)
    min_distances = toys.compute_min_distances(images, "linf")
    eps = float(np.median(min_distances))
    backend_class = create_fingerprint_backend(np.random.default_rng(secret_seed).bytes(32))
    gateway = open_modules(backend_class, victim=LinearModule())
    rows, _ = attack_images(gateway, "auto", images, tmp_path / "run", eps=eps, queries=600)
    assert [row["status"] for row in rows] == np.where(min_distances < eps, "broken", "survived").tolist()
    assert any(row["check_queries"] > 2 for row in rows)
