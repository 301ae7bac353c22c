"""What KServe v2 REST and TensorFlow Serving have in common: tensors as JSON, or images as encoded strings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError

from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.http.class_names import ClassResolver
from attack_client.remote.backends.http.client import HttpClient
from attack_client.remote.backends.http.png import encode_base64_png, parse_png_shape
from attack_client.remote.backends.http.transport import HttpRequest
from attack_client.remote.backends.tensor_model import BatchLimiter, TensorSpec, create_tensor_predictor
from zoogate.arrays import Floats, Pixels
from zoogate.open_inference import DATATYPES

STRING_DATATYPE = "BYTES"
_MAX_METADATA_BYTES, _MAX_RESPONSE_BYTES = 2**20, 32 * 2**20
_PROTOCOL_HINT = "Check that the endpoint's scheme is the server's protocol."

# From an array, or a list of base64 PNG files, and the number of images in it: the outputs by name.
type SendFunction = Callable[[Pixels | list[str], int], Mapping[str, Pixels]]


@dataclass(frozen=True)
class TensorApi:
    """The requests and responses of one server."""

    client: HttpClient
    base_path: str  # The prefix of a reverse proxy, without a trailing slash.
    query_string: str  # Empty, or with its question mark.
    classes: ClassResolver

    def fetch_metadata[Model: BaseModel](self, path: str, response_type: type[Model]) -> Model:
        """GET `path`, which is relative to the base URL, and return the response validated as `response_type`."""
        return self._fetch_response(HttpRequest(self._build_path(path)), _MAX_METADATA_BYTES, response_type)

    def post_images[Model: BaseModel](
        self, path: str, body: Any, image_count: int, response_type: type[Model]
    ) -> Model:
        """POST `body` as JSON to `path`, and return the response validated as `response_type`.

        It counts as `image_count` queries. Arrays are written with the digits that restore each value exactly.
        """
        content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        request = HttpRequest(self._build_path(path), content, query_count=image_count)
        return self._fetch_response(request, _MAX_RESPONSE_BYTES, response_type)

    def parse_outputs(self, outputs: list[tuple[TensorSpec, Any]]) -> dict[str, Pixels]:
        """Return an array by name for each (spec, JSON values) of `outputs`. Raise ZoogateError if none is usable.

        Strings become class indices if class names were declared, and are otherwise dropped.
        """
        arrays = {}
        for spec, data in outputs:
            try:
                if spec.datatype in DATATYPES:
                    arrays[spec.name] = _reshape_output(np.array(data, DATATYPES[spec.datatype]), spec)
                elif spec.datatype == STRING_DATATYPE and self.classes.names:
                    names = _reshape_output(np.array(data, object), spec)
                    arrays[spec.name] = np.vectorize(self.classes.resolve_class, [np.int64])(names)
            except ValueError, TypeError, OverflowError:
                problem = f"has an output {spec.name!r} whose values do not match its datatype or shape"
                raise self.client.create_response_error(problem, _PROTOCOL_HINT) from None
        if not arrays:
            hint = "If the model returns class names, list them as `classes` in an API file."
            raise self.client.create_response_error("has no numeric output", hint)
        return arrays

    def create_predictor(
        self, model_name: str, model_input: TensorSpec, config: ExternalModelConfig, send: SendFunction
    ) -> Predictor:
        """Return the predictor that passes `send` a tensor or, for a string input, PNG files."""
        if model_input.datatype == STRING_DATATYPE:
            return _create_png_predictor(model_input, config, send)

        def infer_from_tensor(pixels: Pixels) -> Mapping[str, Pixels]:
            """Send one input tensor, and return the outputs by name."""
            return send(pixels, pixels.size // np.prod(predictor.shape).item())

        predictor = create_tensor_predictor(model_name, model_input, config, infer_from_tensor)
        return predictor._replace(is_uint8=DATATYPES[model_input.datatype].itemsize == 1)

    def _build_path(self, path: str) -> str:
        """Return the request path for `path`, which is relative to the base URL, with the endpoint's query string."""
        return f"{self.base_path}/{path}{self.query_string}"

    def _fetch_response[Model: BaseModel](
        self, request: HttpRequest, max_bytes: int, response_type: type[Model]
    ) -> Model:
        """Send `request`, and return its JSON response as a `response_type`. Raise an error if it does not validate."""
        document = self.client.fetch_json(request, max_bytes)
        try:
            return response_type.model_validate(document)
        except ValidationError as error:
            details = error.errors()[0]
            problem = f"does not follow the protocol ({'.'.join(map(str, details['loc']))}: {details['msg']})"
            raise self.client.create_response_error(problem, _PROTOCOL_HINT) from None


def _reshape_output(values: Pixels, spec: TensorSpec) -> Pixels:
    """Return `values` in the shape of `spec`, or as they are nested if it has none."""
    return values.reshape(spec.shape) if spec.shape else values


def _create_png_predictor(model_input: TensorSpec, config: ExternalModelConfig, send: SendFunction) -> Predictor:
    """Return the predictor for a string input, which receives base64 PNG files.

    An input without a dynamic first axis takes one image a request.
    """

    def infer_from_pngs(images: Floats) -> Mapping[str, Pixels]:
        """Send N×C×H×W `images` as PNG files, and return the outputs by name, with N rows each."""
        outputs = send([encode_base64_png(image) for image in images], len(images))
        return outputs if is_batched else {name: values.reshape(1, -1) for name, values in outputs.items()}

    is_batched = bool(model_input.shape) and model_input.shape[0] < 0
    batch_size = config.batch if is_batched else 1
    return Predictor(
        parse_png_shape(config), BatchLimiter(infer_from_pngs, batch_size).predict, batch_size, is_uint8=True
    )
