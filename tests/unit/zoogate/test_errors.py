import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import run_command
from zoogate.errors import BudgetSpent, InvalidInput, RateLimitError, ZoogateError, split_json_error

ERRORS = [
    InvalidInput("--eps is 8.", code="eps_out_of_range", parameter="--eps", value=8, hint="Write 8/255."),
    BudgetSpent("the budget is spent."),
    RateLimitError("too many requests.", 0.25, code="rate_exceeded"),
    ZoogateError("the server failed."),
]


def test_str_is_the_message_followed_by_the_hint():
    assert [str(error) for error in ERRORS[:2]] == ["--eps is 8. Write 8/255.", "the budget is spent."]


def test_code_defaults_to_the_reason_in_lower_case():
    assert [error.code for error in ERRORS] == ["eps_out_of_range", "budget_spent", "rate_exceeded", "fault"]


@pytest.mark.parametrize("error", ERRORS)
def test_json_and_pickle_keep_the_class_and_every_attribute(error):
    for copy in (ZoogateError.from_dict(json.loads(json.dumps(error.to_dict()))), pickle.loads(pickle.dumps(error))):
        assert (type(copy), vars(copy), str(copy)) == (type(error), vars(error), str(error))


@pytest.mark.parametrize("error", ERRORS[:2])
def test_rpc_metadata_keeps_the_class_and_every_attribute(error):
    copy = ZoogateError.from_rpc_status(str(error), error.reason, error.to_rpc_metadata())
    assert (type(copy), vars(copy)) == (type(error), vars(error))


def test_rpc_metadata_omits_a_long_value():
    assert InvalidInput("too long.", value="x" * 10_000).to_rpc_metadata() == {"code": "invalid_input"}


@pytest.mark.parametrize(("value", "expected"), [(Path("a/b"), "a/b"), (np.int64(3), 3), ((1, 2), [1, 2])])
def test_value_is_converted_to_json(value, expected):
    assert InvalidInput("invalid.", value=value).to_dict()["value"] == expected


def test_stderr_without_a_json_error_is_returned_unchanged():
    stderr = 'Traceback\n{"level": "info"}\n{"error": "text"}\n[1]\n'
    assert split_json_error(stderr) == (stderr, None)


def test_command_reports_an_error_as_text_and_as_json(tmp_path):
    result = run_command("attack-client", "reconcile", tmp_path / "missing", expected_status=2)
    assert type(result.error) is InvalidInput
    assert result.stderr == f"error: {result.error}\n"


def test_command_reports_a_usage_error_as_json():
    result = run_command("attack-client", "report", "--no-such-option", expected_status=2)
    assert result.error.code == "usage_error"
    assert "--no-such-option" in result.error.message
