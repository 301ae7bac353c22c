"""A model on a server of the Open Inference Protocol over gRPC: Triton, KServe or MLServer."""

import secrets
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from attack_client.remote.backends.external import ExternalConnection, connect_to_predictors
from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.gateway.channel import build_authorization
from attack_client.remote.backends.gateway.retry import Backoff
from attack_client.remote.backends.gateway.tls import TlsConfig, close_channel, open_channel
from attack_client.remote.backends.schemes import ExternalEndpoint
from attack_client.remote.backends.tensor_model import TensorSpec, create_tensor_predictor, select_input
from zoogate.arrays import Pixels
from zoogate.endpoints import is_local_endpoint, validate_endpoint
from zoogate.errors import BadKey, InvalidInput, NotFound, Unavailable, ZoogateError
from zoogate.open_inference import DATATYPES, SERVICE, read_tensor, write_tensor
from zoogate.v1 import open_inference_pb2 as oip

_CALL_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 5  # Before the first response, so that a wrong address fails soon.
_ERRORS: dict[grpc.StatusCode, tuple[type[ZoogateError], str]] = {
    grpc.StatusCode.NOT_FOUND: (NotFound, "Check --model."),
    grpc.StatusCode.UNAUTHENTICATED: (BadKey, "Set ZOOGATE_KEY_OIP to its token."),
    grpc.StatusCode.UNAVAILABLE: (Unavailable, "Check that this is its gRPC port, and that the model is loaded."),
}


class OpenInferenceClient:
    """A gRPC connection to a server of the Open Inference Protocol, which creates a predictor for each model."""

    def __init__(self, address: str, token: str, tls: TlsConfig | None, retry_timeout: float) -> None:
        """Open a gRPC channel to `address`. Raise InvalidInput if `token` would go to another host without TLS."""
        if token and not (tls or is_local_endpoint(validate_endpoint(address))):
            raise InvalidInput(
                f"the token would be sent to {address} in clear text.",
                code="token_requires_tls",
                parameter="--endpoint",
                value=address,
                hint="Use oips:// for TLS.",
            )
        self._address, self._tls, self._metadata = address, tls, build_authorization(token) if token else ()
        self._channel = open_channel(validate_endpoint(address), tls, keepalive=False)
        self._retry_timeout, self._has_connected = retry_timeout, False

    def close(self) -> None:
        close_channel(self._channel)

    def create_predictor(self, name: str, config: ExternalModelConfig) -> Predictor:
        """Fetch the metadata of the model `name`, and return a predictor that sends images to its ModelInfer."""
        request = oip.ModelMetadataRequest(name=name, version=config.version)
        metadata = self._call_rpc("ModelMetadata", request, oip.ModelMetadataResponse)
        inputs = [TensorSpec(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in metadata.inputs]
        model_input = select_input(name, inputs, config)
        infer = partial(self._infer, name, config.version, model_input.name)
        return create_tensor_predictor(name, model_input, config, infer)

    def _call_rpc(self, method: str, request: Message, response_type: Any) -> Any:
        """Return the response to `request`. UNAVAILABLE is retried until the retry timeout.

        Any other status, or that timeout, raises a ZoogateError.
        """
        call: Any = self._channel.unary_unary(f"/{SERVICE}/{method}", None, response_type.FromString)
        backoff = None
        while True:
            try:
                response = call(request.SerializeToString(), _CALL_TIMEOUT_SECONDS, self._metadata)
            except grpc.RpcError as error:
                max_timeout = self._retry_timeout if self._has_connected else _CONNECT_TIMEOUT_SECONDS
                backoff = backoff or Backoff(min(self._retry_timeout, max_timeout))
                if error.code() != grpc.StatusCode.UNAVAILABLE or backoff.has_expired:
                    error_class, hint = _ERRORS.get(error.code(), (InvalidInput, "Check the size and layout."))
                    raise error_class(
                        f"{self._address} answered {method} with {error.code().name}: "
                        f"{(error.details() or '')[:300].rstrip('.')}.",
                        code="inference_call_failed",
                        parameter="--endpoint",
                        value=self._address,
                        hint=hint,
                    ) from None
                backoff.wait_before_retry()
            else:
                self._has_connected = True
                return response

    def _infer(self, model_name: str, version: str, input_name: str, pixels: Pixels) -> dict[str, Pixels]:
        """Send `pixels`, and return the numeric outputs by name."""
        request = oip.ModelInferRequest(model_name=model_name, model_version=version, id=secrets.token_hex(12))
        write_tensor(pixels, request.inputs.add(name=input_name), request.raw_input_contents)
        response = self._call_rpc("ModelInfer", request, oip.ModelInferResponse)
        return {
            tensor.name: read_tensor(tensor, response.raw_output_contents[index : index + 1])
            for index, tensor in enumerate(response.outputs)
            if tensor.datatype in DATATYPES
        }


def connect_to_open_inference(endpoint: ExternalEndpoint) -> ExternalConnection:
    """Return the connection for oip://HOST:PORT or, with TLS, oips://HOST:PORT."""
    config = ExternalModelConfig.parse_options(endpoint.settings)
    tls = endpoint.tls if endpoint.scheme == "oips" else None
    client = OpenInferenceClient(endpoint.location.strip("/"), endpoint.token, tls, endpoint.retry_timeout)
    return connect_to_predictors(endpoint.address, config, client.create_predictor, client.close)
