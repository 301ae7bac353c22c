"""Charges that share a commit have the outcomes that they would have one at a time."""

from contextlib import closing
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_server.ledger.charge_writer import ChargeWriter
from model_server.ledger.keys import get_key_by_token
from model_server.ledger.verification import verify_ledger
from tests.support.deployment import Deployment
from tests.support.gateway import build_charge
from zoogate.errors import BudgetSpent, RateLimitError, ZoogateError

BUDGET = 12


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("group-commit"))) as deployment:
        yield deployment


def write_concurrently(ledger, charges):
    """Queue all `charges` before the first commit, and return the result or the rejection of each."""
    writer = ChargeWriter(ledger)
    results = writer._batcher.run_items(charges)
    for index, result in enumerate(results):
        if not isinstance(result, ZoogateError):
            with patch.object(writer._batcher, "run_items", return_value=[result]):
                results[index] = writer.write_charge(charges[index])
    return results


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from("abcdefgh"), st.integers(1, 6)), min_size=2, max_size=9))
def test_outcomes_match_sequential_charges_and_receipts_verify(deployment, requests):
    keys = [get_key_by_token(deployment.ledger, deployment.create_key(budget=BUDGET)) for _ in range(2)]
    charges = [build_charge(keys[index], request_id, count) for index, request_id, count in requests]
    results = write_concurrently(deployment.ledger, charges)
    charged_counts = [{}, {}]  # For each key, by request id.
    for (index, request_id, count), result in zip(requests, results, strict=True):
        if request_id in charged_counts[index]:
            assert result.kind == "replay"
        elif sum(charged_counts[index].values()) + count > BUDGET:
            assert isinstance(result, BudgetSpent)
        else:
            charged_counts[index][request_id] = count
            assert (result.kind, result.receipt.key) == ("charge", keys[index].name)
            assert result.receipt.spent == sum(charged_counts[index].values())
    receipts = [result.receipt for result in results if not isinstance(result, BudgetSpent)]
    verification = verify_ledger(deployment.ledger, receipts)
    assert verification.problems == []
    spent_by_name = {head.key: head.spent for head in verification.verified_heads}
    assert [spent_by_name[key.name] for key in keys] == [sum(counts.values()) for counts in charged_counts]


def test_rate_limit_applies_within_a_commit(deployment):
    key = get_key_by_token(deployment.ledger, deployment.create_key(rate=10))
    charges = [build_charge(key, "a", 1), build_charge(key, "b", 1000), build_charge(key, "c", 1)]
    first, second, third = write_concurrently(deployment.ledger, charges)
    assert (first.receipt.spent, second.receipt.spent) == (1, 1001)
    assert isinstance(third, RateLimitError)
