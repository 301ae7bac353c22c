"""The values of --since, --until and --expires."""

import time

import pytest

from model_server.timestamps import parse_timestamp
from zoogate.errors import InvalidInput


@pytest.mark.parametrize(("text", "in_future", "offset_hours"), [("2d", True, 48), ("12 H", False, -12)])
def test_duration_is_relative_to_the_current_time(text, in_future, offset_hours):
    seconds = parse_timestamp(text, "--since", in_future=in_future) / 1e6
    assert seconds == pytest.approx(time.time() + 3600 * offset_hours, abs=60)


@pytest.mark.parametrize("text", ["1970-01-02", "1970-01-02T01:00+01:00"])
def test_time_is_utc_unless_it_has_an_offset(text):
    assert parse_timestamp(text, "--since", in_future=False) == 86_400_000_000


@pytest.mark.parametrize("text", ["yesterday", "99999999999w"])
def test_invalid_timestamp_names_its_option(text):
    with pytest.raises(InvalidInput) as raised:
        parse_timestamp(text, "--until", in_future=False)
    assert (raised.value.code, raised.value.parameter, raised.value.value) == ("invalid_timestamp", "--until", text)
