"""`auto` with the backward passes that only a gateway offers."""

import pytest

from tests.support import toys
from tests.support.attack_runs import run_served_attack

IMAGES = toys.make_images(4)
EPS = 1.5 * toys.compute_min_distances(IMAGES, "linf").max()


def test_automatic_bpda_breaks_a_rounding_model_in_a_few_queries(shared_server, tmp_path):
    run = run_served_attack(shared_server, tmp_path, "auto", IMAGES, model="rounding", eps=EPS)
    assert run.success.all()
    assert "pgd-bpda" in run.stage
    assert run.queries.max() < 20


@pytest.mark.parametrize(("backward", "expected_stage"), [("exact", "pgd-bpda"), ("identity", "pgd")])
def test_a_defense_without_a_derivative_needs_no_black_box_attack(shared_server, tmp_path, backward, expected_stage):
    defense = "bit-depth:bits=8,backward=exact" if backward == "exact" else "bit-depth:bits=8"
    model = shared_server.add_model(f"auto-bit-depth-{backward}", "zoo:linear", defense)
    run = run_served_attack(shared_server, tmp_path, "auto", IMAGES, model=model, eps=EPS)
    assert run.success.all()
    assert expected_stage in run.stage
    assert run.queries.max() < 20
