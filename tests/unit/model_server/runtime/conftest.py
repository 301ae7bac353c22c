import pytest

from tests.support.runtime import GraphStore


@pytest.fixture
def store(tmp_path):
    return GraphStore(tmp_path)
