from contextlib import closing

import pytest

from tests.support import toys
from tests.support.gateway import InProcessGateway


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    """A gateway for the tests that damage neither its ledger nor its zoo."""
    with closing(InProcessGateway(tmp_path_factory.mktemp("gateway"))) as gateway:
        gateway.add_model("linear", toys.build_linear_model())
        gateway.add_model("noisy", "zoo:linear", "noise:sigma=0.02")
        yield gateway


@pytest.fixture
def isolated_gateway(tmp_path):
    with closing(InProcessGateway(tmp_path)) as gateway:
        gateway.add_model("linear", toys.build_linear_model())
        yield gateway
