"""The limits on a sample's queries, for one sample and for a batch."""

import numpy as np
import pytest

from attack_client.engine.query_budget import BatchBudget, QueryBudget, compute_max_cost


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 100 + 1 + 8),
        ({"check_rounding": True}, 100 + 1 + 8 + 1),
        ({"is_stochastic": True}, 100 + 20 * (1 + 8)),
        ({"max_surrogate_queries": 50}, 100 + 50 + 1 + 8),
    ],
)
def test_max_cost_covers_the_caps_the_clean_check_and_eight_verifications(create_config, fields, expected):
    assert compute_max_cost(create_config(**fields)) == expected


def test_the_cap_limits_a_fully_reserved_sample_and_excludes_checks(create_config):
    budget = QueryBudget(create_config(), reserved_queries=109)
    budget.counts.check, budget.counts.attack = 3, 95
    assert budget.remaining_queries == 5
    assert budget.get_stop_reason(6) == "query cap"


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, 49), ({"check_rounding": True}, 48), ({"is_stochastic": True}, 30)]
)
def test_a_short_reservation_keeps_enough_for_the_final_checks(create_config, fields, expected):
    budget = QueryBudget(create_config(**fields), reserved_queries=50)
    assert budget.remaining_queries == expected
    budget.counts.attack = expected
    assert (budget.remaining_queries, budget.get_stop_reason(1), budget.can_afford_check) == (0, "budget spent", True)
    budget.counts.check = 50 - expected
    assert not budget.can_afford_check


@pytest.mark.parametrize(("reserved", "expected", "reason"), [(139, 30, "surrogate cap"), (20, 18, "budget spent")])
def test_surrogate_queries_leave_one_victim_query_and_its_verification(create_config, reserved, expected, reason):
    budget = QueryBudget(create_config(max_surrogate_queries=30), reserved)
    assert budget.remaining_surrogate_queries == expected
    assert budget.get_surrogate_stop_reason(expected + 1) == reason


@pytest.mark.parametrize(("attack", "refused", "expected"), [(199, 199, 801), (401, 200, 599), (400, 200, 0)])
def test_an_attack_stops_once_200_queries_and_half_of_all_are_refused(create_config, attack, refused, expected):
    budget = QueryBudget(create_config(max_queries=1000), reserved_queries=1009)
    budget.counts.attack, budget.counts.refused = attack, refused
    assert budget.remaining_queries == expected
    assert (budget.get_stop_reason(1000) == "refused by a detector") == (expected == 0)


def test_a_batch_and_its_samples_share_their_counts(create_config):
    config = create_config(max_surrogate_queries=30)
    budgets = [QueryBudget(config, reserved) for reserved in (139, 40, 139)]
    budgets[1].counts.check = 1
    batch = BatchBudget(config, budgets)
    batch.count_victim_queries(np.array([0, 0, 1]), row_cost=5, are_gradients=True)
    batch.count_victim_queries(np.array([0]), row_cost=1, are_gradients=False)
    batch.count_surrogate_queries(np.array([1]), row_cost=4)
    budgets[2].counts.attack += 7
    assert [(budget.counts.attack, budget.counts.gradient) for budget in budgets] == [(11, 10), (5, 5), (7, 0)]
    assert batch.remaining_queries.tolist() == [budget.remaining_queries for budget in budgets] == [89, 29, 93]
    assert batch.remaining_surrogate_queries.tolist() == [30, 26, 30]
