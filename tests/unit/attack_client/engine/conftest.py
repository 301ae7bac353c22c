import pytest

from attack_client.attacks import ATTACKS
from attack_client.engine.config import AttackConfig
from attack_client.engine.norms import LINF_NORM
from attack_client.engine.threat_model import ThreatModel
from attack_client.remote.model_metadata import ModelMetadata
from tests.support import toys
from zoogate.access import Access
from zoogate.model_card import ModelCard


@pytest.fixture(scope="session")
def create_config():
    """A function that returns the config of a score attack with a cap of 100 queries, unless `fields` differ."""

    def build_config(is_stochastic=False, **fields):
        model = ModelMetadata("victim", "", Access.SCORES, ModelCard(toys.SHAPE, 4), random=is_stochastic)
        threat = ThreatModel(LINF_NORM, 0.1)
        return AttackConfig("square", ATTACKS["square"], {}, model, threat, None, **{"max_queries": 100} | fields)

    return build_config
