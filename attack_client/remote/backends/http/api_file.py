"""Reads an API file: the TOML description of an HTTP endpoint. No error quotes a value, which may be a credential."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from attack_client.remote.backends.http.class_names import read_text_file
from zoogate.errors import InvalidInput, suggest_choices

_MAX_FILE_BYTES = 256 * 2**10


def _validate_expression(text: str) -> str:
    """Return `text`. Raise ValueError if it is not a JMESPath expression."""
    try:
        jmespath.compile(text)
    except JMESPathError, RecursionError:
        raise ValueError("must be a JMESPath expression, such as predictions[].score") from None
    return text


Expression = Annotated[str, AfterValidator(_validate_expression)]
_KEYWORD = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class RequestTable(_Table):
    """The [request] table: how a request carries the image. docs/endpoints.md explains the fields."""

    encoding: Annotated[Literal["multipart", "base64", "raw"], _KEYWORD]
    field: str = "image"
    form: dict[str, str | int | float | bool] = {}
    body: dict[str, JsonValue] | list[JsonValue] | None = None

    @model_validator(mode="after")
    def _check_encoding(self) -> Self:
        """Raise ValueError if `form` or `body` is set for an encoding that does not use it."""
        if self.form and self.encoding != "multipart":
            raise ValueError('`form` requires encoding = "multipart"')
        if self.body is not None and self.encoding != "base64":
            raise ValueError('`body` requires encoding = "base64"')
        return self


class ResponseTable(_Table):
    """The [response] table: where a response has its classes and scores. docs/endpoints.md explains the fields."""

    names: Expression | None = None
    scores: Expression | None = None
    label: Expression | None = None
    scale: Annotated[float, Field(gt=0, strict=False, allow_inf_nan=False)] = 1
    top_k: Annotated[int | None, Field(strict=False)] = None
    decimals: Annotated[int | None, Field(strict=False)] = None

    @model_validator(mode="after")
    def _check_expressions(self) -> Self:
        """Raise ValueError unless at least one expression is set."""
        if not (self.names or self.scores or self.label):
            raise ValueError("needs `scores`, `names` or `label`")
        return self


class ApiFile(_Table):
    """A validated API file. Its other top-level keys are settings of the model, as they follow an endpoint's `?`."""

    model_config = ConfigDict(extra="allow")

    url: str
    protocol: Annotated[Literal["json", "kserve", "tfserving"], _KEYWORD] = "json"
    classes: int | str | list[str] | None = None
    unknown_classes: Annotated[Literal["error", "other"], _KEYWORD] = "error"
    headers: dict[str, str] = {}
    request: RequestTable | None = None
    response: ResponseTable | None = None
    limits: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        """Raise ValueError for an unknown table, or for tables that do not suit `protocol`.

        "json" requires `classes`, [request] and [response]. The other protocols allow neither table.
        """
        for name, value in (self.model_extra or {}).items():
            if isinstance(value, dict):
                raise ValueError(f"has the table [{name:.30}], which is none of {', '.join(_TABLE_NAMES)}")
        if self.protocol != "json":
            if self.request or self.response:
                raise ValueError(f"has [request] or [response], which the protocol {self.protocol} determines")
            return self
        for name, value in (("`classes`", self.classes), ("[request]", self.request), ("[response]", self.response)):
            if value is None:
                raise ValueError(f"needs {name}")
        return self

    def collect_settings(self) -> dict[str, Any]:
        """Return one flat dict of the extra top-level keys, `top_k` and `decimals` of [response], and [limits]."""
        policy = self.response.model_dump(include={"top_k", "decimals"}, exclude_none=True) if self.response else {}
        return (self.model_extra or {}) | policy | self.limits


_TABLE_TYPES: dict[object, type[_Table]] = {"request": RequestTable, "response": ResponseTable}
_TABLE_NAMES = ("headers", "request", "response", "limits")


def read_api_file(path: Path) -> ApiFile:
    """Return the validated file, with its variables not yet substituted.

    Raise InvalidInput if it is not valid TOML, or violates the schema.
    """
    text = read_text_file(path, _MAX_FILE_BYTES)
    try:
        return ApiFile.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        hint = "Put strings in straight quotes, with each backslash doubled, and start a comment with #."
        raise InvalidInput(f"{path} is not valid TOML: {error}.", code="invalid_toml", hint=hint) from None
    except RecursionError:
        raise InvalidInput(f"{path} nests lists or tables too deeply.", code="invalid_toml") from None
    except ValidationError as error:
        raise _convert_validation_error(error, path) from None


def _convert_validation_error(error: ValidationError, path: Path) -> InvalidInput:
    """Return one of pydantic's errors as an InvalidInput that names the file `path` and the key.

    An unknown key takes priority, because a misspelled key is also reported as missing under its correct name.
    """
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location = details["loc"][: 1 if details["loc"][:1] == ("classes",) else 2]
    key = ".".join(map(str, location))
    if details["type"] == "extra_forbidden":
        hint = suggest_choices(str(location[1]), _TABLE_TYPES[location[0]].model_fields)
        hint += " Top-level keys, such as size and classes, go above the first [table]."
        return InvalidInput(f"{path} has the unknown key {key}.", code="unknown_key", parameter=key, hint=hint)
    if details["type"] == "missing":
        return InvalidInput(f"{path} lacks the key {key}.", code="missing_key", parameter=key, hint="Add it.")
    if details["type"] == "value_error":
        problem = str(details["ctx"]["error"])
    elif key == "classes":
        problem = 'must be a list of names in quotes, a path, "imagenet", or the number of classes'
    else:
        problem = (
            "must be a table" if details["type"] == "model_type" else details["msg"].replace("Input should", "must")
        )
    subject = f"{path}: {key}" if key else path
    return InvalidInput(f"{subject} {problem}.", code="invalid_value", parameter=key or None)
