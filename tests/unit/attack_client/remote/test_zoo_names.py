"""The names under which a local server stores models."""

from hypothesis import given
from hypothesis import strategies as st

from attack_client.remote.local_server import make_zoo_names


def test_a_suffix_skips_a_name_that_is_taken():
    assert make_zoo_names(["a-2", "a", "A", "b"]) == ["a-2", "a", "A-3", "b"]


@given(st.lists(st.text("aA-12 ", max_size=3), max_size=8))
def test_names_are_distinct_in_any_letter_case(names):
    assert len({name.lower() for name in make_zoo_names(names)}) == len(names)
