"""Reads API tokens. No option takes one, since other users can list a command's arguments."""

import os
from pathlib import Path

from zoogate.endpoints import DEFAULT_KEY_VARIABLE
from zoogate.errors import BadKey


def read_token(file: str | None) -> str | None:
    """Return the stripped text at the path `file`, or None without a path. Raise BadKey if the file is missing."""
    if not file:
        return None
    if not Path(file).exists():  # The error omits the path, which may be a token passed by mistake.
        raise BadKey(
            "the key file does not exist.",
            code="key_file_not_found",
            hint="Pass the path of a file that contains the token, or set ZOOGATE_KEY to the token.",
        )
    return Path(file).read_text(encoding="utf-8-sig", errors="replace").strip()


def read_token_variable(variable: str = DEFAULT_KEY_VARIABLE) -> str:
    """Return the token in the file that the variable `variable`_FILE names, or else that in `variable`, or else ""."""
    return read_token(os.environ.get(f"{variable}_FILE")) or os.environ.get(variable, "").strip()
