"""Gradient attacks with their tensors on a GPU, against a real server."""

import pytest

from tests.support import toys
from tests.support.attack_runs import run_served_attack
from tests.support.device_cases import DEVICE_CASES, assert_same_results, get_case_options
from tests.support.local_models import make_surrogate_weights

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def surrogate(shared_server):
    return shared_server.add_model("gpu-surrogate", toys.build_linear_model(W=make_surrogate_weights()))


@pytest.mark.parametrize(("name", "case"), DEVICE_CASES, ids=str)
def test_an_attack_on_a_gpu_gives_the_results_of_the_cpu_and_reconciles(shared_server, surrogate, tmp_path, name, case):
    options = get_case_options(name, case) | {"fast": False, "use_short_settings": False}
    options["surrogates"] = [surrogate] if "surrogates" in options else []
    expected, actual = (
        run_served_attack(shared_server, tmp_path, name, toys.make_images(3), device=device, **options)
        for device in ("cpu", "cuda")
    )
    assert_same_results(actual.rows, expected.rows)
