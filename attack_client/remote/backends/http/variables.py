"""Substitutes the ${NAME} placeholders of an API file, and collects the secrets among their values."""

import re
from collections.abc import Callable

from attack_client.remote.tokens import read_token_variable
from zoogate.endpoints import DEFAULT_KEY_VARIABLE, EXTERNAL_KEY_VARIABLE
from zoogate.errors import BadKey, InvalidInput

PLACEHOLDER = re.compile(r"\$\{([^}]*)\}")
# An API file may come with an untrusted suite, so it can read neither the gateway's token nor unrelated variables.
_ALLOWED_VARIABLE = re.compile(rf"{DEFAULT_KEY_VARIABLE}_(?!FILE$)[A-Z0-9_]+")


class Variables:
    """The values of ${key} and of environment variables. `secrets` and `names` have those that were used."""

    def __init__(self, token: str) -> None:
        """Start with no variable names or secrets recorded. `token` is the endpoint's token."""
        self._token = token
        self.secrets: set[str] = set()
        self.names: set[str] = set()

    def substitute_placeholders(
        self, text: str, parameter: str, escape: Callable[[str], str] = str, **values: str
    ) -> str:
        """Return `text` with each ${NAME} replaced by `escape` of its value. Errors name the API file's `parameter`.

        NAME is one of `values`, or else a secret, which is recorded: `key` or a variable ZOOGATE_KEY_*. Any other name
        raises InvalidInput, and a secret without a value raises BadKey.
        """

        def replace_placeholder(match: re.Match[str]) -> str:
            """Return the escaped value of the matched placeholder: from `values`, or else a secret."""
            name = match[1]
            return escape(values[name] if name in values else self._read_secret(name, parameter, values))

        return PLACEHOLDER.sub(replace_placeholder, text)

    def _read_secret(self, name: str, parameter: str, other_names: dict[str, str]) -> str:
        """Return the value of the placeholder `name`, and add it to `secrets`.

        `parameter` is its key in the API file. Raise InvalidInput if the file may not read it, without quoting `name`,
        and BadKey if it has no value.
        """
        if name != "key" and not _ALLOWED_VARIABLE.fullmatch(name):
            placeholders = ", ".join(f"${{{placeholder}}}" for placeholder in (*other_names, "key"))
            raise InvalidInput(
                f"{parameter} in the API file has a placeholder that it may not use.",
                code="variable_not_allowed",
                parameter=parameter,
                hint=f"Use {placeholders}, or an environment variable whose name begins with {DEFAULT_KEY_VARIABLE}_, "
                f"such as ${{{DEFAULT_KEY_VARIABLE}_API}}.",
            )
        secret = self._token if name == "key" else read_token_variable(name)
        variable = EXTERNAL_KEY_VARIABLE if name == "key" else name
        if not secret:
            raise BadKey(
                f"${{{name}}}, which {parameter} in the API file uses, has no value.",
                code="key_missing",
                parameter=variable,
                hint=f"Set {variable} to the credential, or {variable}_FILE to a file that contains it.",
            )
        self.secrets.add(secret)
        self.names.add(variable)
        return secret
