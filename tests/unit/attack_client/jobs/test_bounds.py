"""CLEVER and certification, against distances and distributions that are known exactly."""

import numpy as np
import pytest
from scipy import stats

from attack_client.api.runs import execute_run, open_models
from attack_client.data import open_dataset
from attack_client.jobs.certification import compute_certified_radius
from attack_client.jobs.clever import estimate_upper_endpoint
from attack_client.jobs.options import RunOptions
from attack_client.jobs.registry import get_job_type
from attack_client.storage.directories import RunDirectory
from tests.support import toys
from tests.support.local_models import LinearModule, open_modules


@pytest.mark.parametrize(("norm", "target"), [("l2", None), ("linf", None), ("l1", "least-likely")])
def test_clever_equals_the_minimum_distance_of_a_linear_model(write_toy_data, tmp_path, norm, target):
    images = toys.make_images(5)
    options = RunOptions(
        "clever", write_toy_data(images), norm=norm, target=target, settings={"batches": 5, "samples": 4}
    )
    models = open_models(open_modules(linear=LinearModule()), ["linear"])
    data = open_dataset(options.data, models[0].metadata.card)
    rows = execute_run(get_job_type("clever"), options, models, data, RunDirectory(tmp_path / "out")).read_records()
    targets = toys.compute_logits(images).argmin(axis=1) if target else None
    expected = toys.compute_min_distances(images, norm, targets=targets)
    assert [row["clever"] for row in rows] == pytest.approx([expected[row["source_index"]] for row in rows], rel=1e-3)
    assert {(row["queries"], row["check_queries"]) for row in rows} == {(20 if target else 60, 1)}


def test_fit_finds_the_endpoint_of_a_reverse_weibull_distribution():
    maxima = stats.weibull_max(3, loc=10, scale=2).rvs(500, random_state=0)
    endpoint, p_value = estimate_upper_endpoint(maxima)
    assert maxima.max() < endpoint == pytest.approx(10, abs=0.15)
    assert p_value > 0.05


@pytest.mark.parametrize("seed", range(4))
def test_unbounded_maxima_give_a_finite_endpoint(seed):
    maxima = stats.gumbel_r(loc=10).rvs(50, random_state=seed)
    assert maxima.max() <= estimate_upper_endpoint(maxima)[0] <= maxima.max() + 1.001 * np.ptp(maxima)


def test_unanimous_vote_certifies_the_closed_form_radius_and_a_close_vote_none():
    expected = 0.5 * stats.norm.ppf(0.001 ** (1 / 1000))
    assert compute_certified_radius(1000, 1000, 0.5, 0.001) == pytest.approx(expected)
    assert compute_certified_radius(520, 1000, 0.5, 0.001) is None
