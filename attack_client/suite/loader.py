"""Reads and parses a suite file, and adds the file's line and key to every error."""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from attack_client.suite.locations import KeyPath, find_line_number, format_key_path
from attack_client.suite.schema import AttackEntry, ModelEntry, Suite, SuiteTable, ThreatEntry
from zoogate.endpoints import DEFAULT_KEY_VARIABLE
from zoogate.errors import InvalidInput, ZoogateError, suggest_choices

_BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")
_MAX_FILE_BYTES = 256 * 2**10
_ENTRY_TYPES: dict[object, type[SuiteTable]] = {"models": ModelEntry, "threats": ThreatEntry, "attacks": AttackEntry}
_OPTION_KEYS = (*ThreatEntry.model_fields, "queries", "queries_per_try", "draws", "fast", "steps", "effort")
_SUITE_KEYS_BY_OPTION = {f"--{key.replace('_', '-')}": key for key in _OPTION_KEYS} | {"--surrogate": "surrogates"}


@dataclass(frozen=True)
class SuiteFile:
    """The text of a suite, under the path or the built-in name that the user gave."""

    name: str
    text: str
    directory: Path  # The base of the suite's relative paths.

    def parse_suite(self) -> Suite:
        """Parse and validate the TOML text.

        An InvalidInput names the file and, where possible, the line and the key.
        """
        try:
            return Suite.model_validate(tomllib.loads(self.text))
        except tomllib.TOMLDecodeError as error:
            raise InvalidInput(
                f"{self.name} is not valid TOML: {error}.",
                code="invalid_toml",
                hint=_suggest_toml_fix(error),
            ) from None
        except RecursionError:
            raise InvalidInput(
                f"{self.name} nests lists or tables too deeply.",
                code="invalid_toml",
                hint="A suite needs at most three levels.",
            ) from None
        except ValidationError as error:
            key_path, suite_error = _convert_validation_error(error)
            raise self._add_location(suite_error, key_path) from None

    @contextmanager
    def locate_errors(self, *key_path: str | int, search_term: str | None = None) -> Iterator[None]:
        """Re-raise an input error of the body with the file name, the line, and `key_path`.

        The line is the first one in the table at `key_path` that has `search_term`, the error's value or its parameter.
        """
        try:
            yield
        except ZoogateError as error:
            if error.exit_status != InvalidInput.exit_status:
                raise
            raise self._add_location(error, key_path, search_term) from None

    def _add_location(self, error: ZoogateError, key_path: KeyPath, search_term: str | None = None) -> InvalidInput:
        """Return `error` as an InvalidInput that starts with the file, line and key, and names suite keys."""
        key = error.parameter and _SUITE_KEYS_BY_OPTION.get(error.parameter, error.parameter)
        search_terms = [term for term in (search_term, error.value, key) if term and isinstance(term, str)]
        line_number = find_line_number(self.text, key_path, search_terms)
        location = self.name if line_number is None else f"{self.name}, line {line_number}"
        if key_path:
            location += f" ({format_key_path(key_path)})"
        return InvalidInput(
            f"{location}: {replace_option_names(error.message)}",
            code=error.code,
            parameter=format_key_path(key_path) or None,
            value=error.value,
            hint=error.hint and replace_option_names(error.hint),
        )


def read_suite(path_or_name: str) -> SuiteFile:
    """Return the unparsed text of the suite file `path_or_name`, or else of the built-in suite of that name.

    The paths of a built-in suite are relative to the working directory. Raise InvalidInput if it is neither, is too
    large, or is not UTF-8.
    """
    path = Path(path_or_name)
    directory = path.parent
    if not path.is_file():
        if path_or_name.lower() not in list_builtin_suites():
            candidates = [*list_builtin_suites(), *map(str, directory.glob("*.toml"))]
            raise InvalidInput(
                f"{path_or_name} is neither a file nor a built-in suite.",
                code="suite_not_found",
                value=path_or_name,
                hint=suggest_choices(path_or_name, candidates),
            )
        path = _BUILTIN_DIRECTORY / f"{path_or_name.lower()}.toml"
        directory = Path()
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InvalidInput(
            f"{path_or_name} exceeds the limit of {_MAX_FILE_BYTES // 2**10} KiB for a suite file.",
            code="suite_too_large",
            hint="Check that it is the suite's TOML file.",
        )
    try:
        return SuiteFile(path_or_name, path.read_text(encoding="utf-8-sig"), directory)
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path_or_name} is not UTF-8 text, which TOML requires.", code="invalid_encoding", hint="Save it as UTF-8."
        ) from None


def list_builtin_suites() -> list[str]:
    """Return the names of the built-in suites, sorted."""
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.toml"))


def replace_option_names(text: str) -> str:
    """Return `text` for display, with each option of `attack-client run` written as the equivalent suite key."""

    def replace_option(match: re.Match[str]) -> str:
        """Return the matched option as its suite key in backticks, or unchanged if it has none."""
        key = _SUITE_KEYS_BY_OPTION.get(match[0])
        return f"`{key}`" if key else match[0]

    return re.sub(r"--[a-z-]+", replace_option, text)


def _suggest_toml_fix(error: tomllib.TOMLDecodeError) -> str:
    """Return the hint for a syntax error, based on the text at its position."""
    character = error.doc[error.pos : error.pos + 1]
    if not character.isascii():
        return f"Replace the character {unicodedata.name(character, ascii(character))} with its ASCII equivalent."
    if "\\" in error.doc[: error.pos].rpartition("\n")[2]:
        return "Write paths with forward slashes, or in single quotes."
    return 'Put strings and fractions in quotes, as in eps = "8/255", and start a comment with #.'


def _convert_validation_error(validation_error: ValidationError) -> tuple[KeyPath, InvalidInput]:
    """Return the key path and an InvalidInput for one of pydantic's errors: an unknown key if any, else the first.

    For an unknown or a missing key, the path is that of its table.
    """
    # A misspelled key is reported as unknown, and also as missing under its correct name.
    details = min(validation_error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location = details["loc"]
    table_type = _ENTRY_TYPES.get(location[0], Suite) if len(location) > 1 else Suite
    key_path = location[:1] if table_type is Suite else location[:3]
    key = str(key_path[-1]) if key_path else ""
    if details["type"] == "extra_forbidden":
        hint = _suggest_key(key, table_type)
        return key_path[:-1], InvalidInput(f"unknown key {key!r}.", code="unknown_key", value=key, hint=hint)
    if details["type"] == "missing":
        return key_path[:-1], InvalidInput(f"the required key {key!r} is missing.", code="missing_key", hint="Add it.")
    if key == "key":  # The value may be a token, so it is not part of the error.
        return key_path, InvalidInput(
            "`key` must be the name of the environment variable that holds the token.",
            code="invalid_token_variable",
            hint=f"Use a name that starts with {DEFAULT_KEY_VARIABLE}, such as {DEFAULT_KEY_VARIABLE}_B.",
        )
    if details["type"] == "model_type":
        requirement = "expected a name or a table"
    elif details["type"] == "value_error":
        requirement = str(details["ctx"]["error"])
    else:
        requirement = details["msg"][0].lower() + details["msg"][1:]
    return key_path, InvalidInput(f"{requirement}; got {details['input']!r:.60}.", code="invalid_value")


def _suggest_key(key: str, table_type: type[SuiteTable]) -> str:
    """Return the hint for the unknown `key` in a table of `table_type`."""
    if table_type is not Suite and key in Suite.model_fields:
        return "Move it above the first [[table]]."
    hint = suggest_choices(key, table_type.model_fields)
    if table_type is AttackEntry:
        hint += " An attack's own settings go in `settings = { name = value }`."
    return hint
