"""Reads the class names and scores of a JSON API's responses, by the JMESPath expressions of its API file."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import inf, isnan, nan
from typing import Any, NamedTuple

import jmespath
import numpy as np
from jmespath.exceptions import JMESPathError

from attack_client.remote.backends.http.api_file import ResponseTable
from attack_client.remote.backends.http.class_names import ClassResolver
from attack_client.remote.backends.http.client import HttpClient
from zoogate.arrays import Pixels
from zoogate.errors import ZoogateError
from zoogate.tensors import NO_LABEL

_EXPRESSION_HINT = "Check the expressions in [response]."


class Prediction(NamedTuple):
    """The contents of one response."""

    indices: Sequence[int]  # The listed classes, in the response's order.
    scores: Sequence[float]  # One for each, unless the API returns only labels.
    label: int | None  # None if the API file has no `label` expression.


class ResponseParser:
    """Extracts predictions from one API's JSON responses, by the expressions of its [response] table."""

    def __init__(self, client: HttpClient, table: ResponseTable, classes: ClassResolver) -> None:
        """Compile the JMESPath expressions of `table` for names, scores and the label."""
        self._client, self._scale, self._classes = client, table.scale, classes
        expressions = table.model_dump(include={"names", "scores", "label"}, exclude_none=True)
        self._expressions = {key: jmespath.compile(text) for key, text in expressions.items()}
        # An API that lists classes in a fixed order soon shows it, and its first class is then not its label.
        self._is_ranked = True
        self._has_listed_class = False

    def parse_response(self, document: Any) -> Prediction:
        """Return the classes and scores in `document`.

        Raise ZoogateError if they do not fit [response]. Thread-safe.
        """
        label = None
        if "label" in self._expressions:
            value = self._evaluate_expression("label", document)
            label = NO_LABEL if value is None else self._classes.resolve_class(value)
        names = self._evaluate_list_expression("names", document) if "names" in self._expressions else None
        if "scores" not in self._expressions:
            return Prediction([self._classes.resolve_class(name) for name in (names or [])[:1]], [], label)
        scores = self._evaluate_list_expression("scores", document)
        if names is None and len(scores) == 1 and isinstance(scores[0], dict):
            names, scores = list(scores[0]), list(scores[0].values())
        expected_count = self._classes.class_count if names is None else len(names)
        if len(scores) != expected_count:
            subject = "classes" if names is None else "names"
            raise self._create_error(f"has {len(scores)} scores for {expected_count} {subject}", document)
        indices = range(expected_count) if names is None else [self._classes.resolve_class(name) for name in names]
        return Prediction(indices, [self._parse_score(score) for score in scores], label)

    def stack_predictions(self, predictions: Sequence[Prediction]) -> dict[str, Pixels]:
        """Return a predictor's outputs: `label`, and unless there are none, `scores` with -inf for unlisted classes.

        It records whether the API ranks its classes. Raise an error if no response so far has had a class, or if a
        label is not the class with the highest score.
        """
        self._has_listed_class |= any(indices or label not in (None, NO_LABEL) for indices, _, label in predictions)
        if not self._has_listed_class:
            raise self._client.create_response_error("has no class for any probe image", _EXPRESSION_HINT)
        for indices, scores, _ in predictions:
            if isinstance(indices, range) or any(first < second for first, second in pairwise(scores)):
                self._is_ranked = False
        labels = np.array([self._get_label(prediction) for prediction in predictions])
        if "scores" not in self._expressions:
            return {"label": labels}
        rows = np.full((len(predictions), self._classes.class_count), -np.inf, np.float32)
        for row, label, (indices, scores, _) in zip(rows, labels, predictions, strict=True):
            if not scores or any(map(isnan, scores)):
                row[:] = nan
                continue
            np.maximum.at(row, list(indices), np.array(scores) / self._scale)  # Several names can map to one class.
            if label != NO_LABEL and row[label] < row.max():
                hint = "To attack its labels, remove `scores` from [response]."
                problem = "has a `label` that is not the class with the highest score"
                raise self._client.create_response_error(problem, hint, "label_disagrees_with_scores")
        return {"scores": rows, "label": labels}

    def _get_label(self, prediction: Prediction) -> int:
        """Return the response's own label; or else its first class, or NO_LABEL if it lists none.

        The first class counts only while every response so far has listed its classes by name in descending order of
        score.
        """
        if prediction.label is not None:
            return prediction.label
        return prediction.indices[0] if prediction.indices and self._is_ranked else NO_LABEL

    def _evaluate_expression(self, key: str, document: Any) -> Any:
        """Return the value in `document` of the expression `key` (names, scores or label); None if nothing matches.

        Raise an error if `document` does not fit the expression.
        """
        try:
            return self._expressions[key].search(document)
        except (JMESPathError, TypeError) as error:
            raise self._create_error(f"does not fit `{key}` ({type(error).__name__})", document) from None

    def _evaluate_list_expression(self, key: str, document: Any) -> list[Any]:
        """Return the list that the expression `key` selects. A single value is a list of one.

        Raise an error if nothing matches.
        """
        value = self._evaluate_expression(key, document)
        if value is None:
            raise self._create_error(f"has nothing at `{key}`", document)
        return value if isinstance(value, list) else [value]

    def _parse_score(self, value: Any) -> float:
        """Return `value`, a number or a numeric string, as a float. Raise ZoogateError for anything else.

        -inf is kept, and any other value that would overflow float32 becomes NaN.
        """
        if type(value) in (float, int, str):
            with suppress(ValueError, OverflowError):
                score = float(value)
                return score if abs(score) < 1e38 * self._scale or score == -inf else nan
        raise self._create_error("has a score that is not a number", value)

    def _create_error(self, problem: str, document: Any) -> ZoogateError:
        """Return the error for a response that has `problem`, quoting `document` with its secrets redacted."""
        return self._client.create_response_error(f"{problem}: {document!r}", _EXPRESSION_HINT)
