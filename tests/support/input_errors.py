"""Assertions on errors that report invalid input."""

from contextlib import contextmanager

import pytest

from zoogate.errors import InvalidInput


@contextmanager
def raises_error(code, match=None):
    """Require the body to raise InvalidInput with `code`, and with text that matches the pattern `match`."""
    with pytest.raises(InvalidInput, match=match) as error_info:
        yield error_info
    assert error_info.value.code == code, str(error_info.value)
