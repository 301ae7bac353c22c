from typing import Annotated

import pytest

from zoogate.errors import InvalidInput
from zoogate.losses import Loss
from zoogate.settings import Between, parse_setting_pairs, resolve_settings


def declare_settings(
    image, *, steps: Annotated[int, Between(1, 9)] = 3, step_size: float = 0.5, loss: Loss = Loss.MARGIN
):
    """Only its signature is used."""


def parse_settings(*pairs):
    return resolve_settings(declare_settings, parse_setting_pairs(pairs, "attack"), "attack")


def test_values_are_parsed_and_other_settings_keep_their_defaults():
    assert parse_settings("step-size= 1/4", "loss=dlr") == {"steps": 3, "step_size": 0.25, "loss": Loss.DLR}


@pytest.mark.parametrize(
    ("pair", "code", "expected_text"),
    [
        ("steps=10", "invalid_setting", "an integer from 1 to 9"),
        ("steps=2.5", "invalid_setting", "an integer"),
        ("step_size=nan", "invalid_setting", "a number"),
        ("step_size=1/0", "invalid_setting", "a number"),
        ("step_size=1e999", "invalid_setting", "a number"),
        ("loss=hinge", "invalid_setting", "one of cross-entropy, margin"),
        ("stepz=2", "unknown_setting", "Did you mean 'steps'"),
        ("steps", "invalid_setting_pair", "NAME=VALUE"),
    ],
)
def test_invalid_setting_is_rejected_with_the_allowed_values(pair, code, expected_text):
    with pytest.raises(InvalidInput, match=expected_text) as raised:
        parse_settings(pair)
    assert (raised.value.code, raised.value.parameter) == (code, pair.partition("=")[0])


def test_a_list_is_rejected_for_a_text_setting():
    with pytest.raises(InvalidInput, match=r"kinds must be one string; got \['fog', 'snow'\]"):
        resolve_settings(lambda *, kinds="all": None, {"kinds": ["fog", "snow"]}, "attack")
