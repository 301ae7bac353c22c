from functools import partial

import pytest

from tests.support import toys
from tests.support.attack_runs import run_served_attack
from tests.support.local_models import make_surrogate_weights


@pytest.fixture(scope="session")
def surrogate_model(shared_server):
    """The name of a served surrogate of the toy linear model."""
    if "linear-surrogate" not in shared_server.zoo.list_names():
        shared_server.add_model("linear-surrogate", toys.build_linear_model(W=make_surrogate_weights()))
    return "linear-surrogate"


@pytest.fixture
def run_attack(shared_server, tmp_path):
    return partial(run_served_attack, shared_server, tmp_path)
