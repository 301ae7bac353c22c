from contextlib import closing

import pytest

from tests.support.deployment import Deployment


@pytest.fixture
def deployment(tmp_path, ledger_url):
    """An empty ledger, without models or a server."""
    with closing(Deployment(tmp_path, ledger_url)) as deployment:
        yield deployment
