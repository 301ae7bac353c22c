"""The untargeted L∞ search of `auto-label`, on a linear model with smooth weights."""

from scipy.ndimage import gaussian_filter

from tests.support import toys
from tests.support.attack_runs import run_local_attack
from tests.support.local_models import LinearModule


def test_uint8_queries_come_nearer_than_rays_does_with_twice_as_many(tmp_path):
    """One flip of a small block gains less than a level, so `rays` stalls."""
    weights = gaussian_filter(toys.make_weights().reshape(*toys.SHAPE, -1), (0, 0.7, 0.7, 0)).reshape(toys.SIZE, -1)
    images = toys.make_images(6)
    labels = ((images.reshape(len(images), -1) - 0.5) @ weights).argmax(axis=1)
    options = {"victim": LinearModule(weights), "norm": "linf", "pixels": "uint8"}
    run = run_local_attack(tmp_path, "auto-label", images, labels, queries=400, **options)
    baseline = run_local_attack(tmp_path, "rays", images, labels, queries=800, **options)
    assert run.success.all()
    assert run.distance.sum() < baseline.distance.sum()
