"""Both drivers when the server rejects a query for its cost, as it does if another client spends the same key."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attack_client import BudgetSpent
from attack_client.attacks import ATTACKS
from attack_client.data import Dataset
from attack_client.engine.caches import StudyCaches
from attack_client.engine.drivers.black_box import run_black_box_attack
from attack_client.engine.drivers.gradient import run_gradient_attack
from attack_client.engine.endpoints import create_endpoints
from attack_client.engine.sample_queue import SampleQueue
from attack_client.remote.backends.pytorch import TorchBackend
from tests.support import toys
from tests.support.local_models import LinearModule


class LimitedBackend(TorchBackend):
    def __init__(self, budget):
        super().__init__("victim", LinearModule(), toys.SHAPE)
        self.budget = budget

    def start_batch(self, batch, blocking):
        if self.query_count + len(batch.sample_indices) > self.budget:
            raise BudgetSpent("the budget is spent.")
        return super().start_batch(batch, blocking)


def attack_one_image(config, backend):
    results = []
    listener = SimpleNamespace(record_clean_check=lambda *_: None, record_result=lambda row, *_: results.append(row))
    queue = SampleQueue(
        config, Dataset(1, toys.make_images(1).__getitem__), [0], lambda: 10**6, listener, StudyCaches()
    )
    endpoints = create_endpoints(config, [backend])
    if config.attack.access == "gradient":
        run_gradient_attack(endpoints, queue, torch.device("cpu"), None)
    else:
        run_black_box_attack(endpoints, queue)
    (result,) = results
    assert result.queries + result.check_queries == backend.query_count
    return result


@pytest.mark.parametrize("name", ["bim", "square"])
def test_a_rejection_of_any_query_leaves_the_sample_unfinished_with_exact_counts(create_config, name):
    """The budget ends at the clean check, at each query of the attack, and at the verification."""
    config = replace(create_config(max_queries_per_radius=100), attack=ATTACKS[name])
    complete = attack_one_image(config, LimitedBackend(10**6))
    assert complete.status == "broken"
    for budget in range(complete.queries + complete.check_queries):
        result = attack_one_image(config, LimitedBackend(budget))
        assert (result.status, result.stop) == ("unfinished", "budget spent")
        assert result.queries + result.check_queries == budget
