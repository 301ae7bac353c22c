"""The Open Inference Protocol (KServe v2). It delegates to GatewayService, so validation and charges are the same."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from model_server.gateway.service import GatewayService
from model_server.ledger.store import Key
from zoogate.access import Access
from zoogate.errors import InvalidInput, NotFound
from zoogate.limits import MAX_IMAGES, MAX_TENSOR_BYTES
from zoogate.open_inference import read_tensor, write_tensor
from zoogate.request_ids import new_request_id
from zoogate.tensors import compute_labels, pack_tensor, unpack_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1 import open_inference_pb2 as oip
from zoogate.version import get_version

_OUTPUT_NAMES = ("labels", "logits")
_MODEL_VERSION = "1"  # A name has one model at a time, and Triton numbers versions from 1.
_MAX_ECHOED_LENGTH = 20  # For a client's text in an error message.
_SAMPLE_PATTERN = re.compile(r" ?[0-9]{1,18}")


class OpenInferenceService:
    """The methods that need a key. They have the names of the protocol's RPCs."""

    def __init__(self, gateway_service: GatewayService) -> None:
        self._gateway_service = gateway_service

    def ModelReady(self, request: oip.ModelReadyRequest, key: Key) -> oip.ModelReadyResponse:
        """Return whether `key` may use the named model and version."""
        try:
            self._get_model(request.name, request.version, key)
        except NotFound:
            return oip.ModelReadyResponse(ready=False)
        return oip.ModelReadyResponse(ready=True)

    def ModelMetadata(self, request: oip.ModelMetadataRequest, key: Key) -> oip.ModelMetadataResponse:
        """Return the model's input tensor, and the outputs for `key`: labels, and logits with scores access."""
        model = self._get_model(request.name, request.version, key)
        response = oip.ModelMetadataResponse(name=model.name, versions=[_MODEL_VERSION], platform="zoogate")
        response.inputs.add(name="images", datatype="FP32", shape=[-1, model.channels, model.height, model.width])
        response.outputs.add(name="labels", datatype="INT64", shape=[-1])
        if _has_scores_access(model):
            response.outputs.add(name="logits", datatype="FP32", shape=[-1, model.classes])
        return response

    def ModelConfig(self, request: oip.ModelMetadataRequest, key: Key) -> oip.ModelConfigResponse:
        """Return the model's metadata in the form of Triton's model configuration, with its maximum batch size."""
        metadata = self.ModelMetadata(request, key)
        (images,) = metadata.inputs
        image_bytes = prod(images.shape[1:]) * np.dtype(np.float32).itemsize
        config = oip.ModelConfiguration(name=metadata.name, platform=metadata.platform)
        config.max_batch_size = min(MAX_IMAGES, MAX_TENSOR_BYTES // image_bytes)
        config.input.add(name=images.name, data_type=config.TYPE_FP32, format=config.FORMAT_NCHW, dims=images.shape[1:])
        for output in metadata.outputs:
            data_type = config.DataType.Value(f"TYPE_{output.datatype}")
            config.output.add(name=output.name, data_type=data_type, dims=output.shape[1:])
        return oip.ModelConfigResponse(config=config)

    def ModelInfer(self, request: oip.ModelInferRequest, key: Key) -> oip.ModelInferResponse:
        """Evaluate the request's images, and charge one query for each.

        Return the requested outputs, "labels" or "logits" or both, with the receipt in the response's parameters.
        """
        model = self._get_model(request.model_name, request.model_version, key)
        output_names = _select_outputs(request, model)
        query = _convert_to_query(request)
        if "logits" in output_names:
            scores_response = self._gateway_service.Scores(query, key)
            receipt = scores_response.receipt
            logits = unpack_tensor(scores_response.logits, "logits")
            outputs = {"logits": logits, "labels": compute_labels(logits)}
        else:
            labels_response = self._gateway_service.Labels(query, key)
            receipt = labels_response.receipt
            outputs = {"labels": np.array(labels_response.labels, np.int64)}
        response = oip.ModelInferResponse(model_name=model.name, model_version=_MODEL_VERSION, id=query.request_id)
        for name in output_names:
            write_tensor(outputs[name], response.outputs.add(name=name), response.raw_output_contents)
        _write_receipt(receipt, response)
        return response

    def _get_model(self, name: str, model_version: str, key: Key) -> pb.Model:
        """Return the model's black-box metadata. Raise NotFound if `key` has no such model or version."""
        model = self._gateway_service.get_black_box_metadata(name, key)
        if model_version not in ("", _MODEL_VERSION):
            model_version = model_version[:_MAX_ECHOED_LENGTH]
            raise NotFound(
                f"the model {name!r} has no version {model_version!r}.",
                code="model_version_not_found",
                parameter="model_version",
                value=model_version,
                hint=f"Its only version is {_MODEL_VERSION!r}.",
            )
        return model


def build_unauthenticated_handlers(is_ready: Callable[[], bool]) -> dict[str, Any]:
    """Return the gRPC handlers of the RPCs about the server itself, which need no key, by method name."""

    def build_handler(create_response: Callable[[], Message]) -> Any:
        """Return a gRPC handler that ignores its request, and answers with `create_response()`."""
        return grpc.stream_unary_rpc_method_handler(lambda messages, context: create_response().SerializeToString())

    def create_server_metadata() -> oip.ServerMetadataResponse:
        extensions = ["model_configuration"]
        return oip.ServerMetadataResponse(name="zoogate", version=get_version(), extensions=extensions)

    return {
        "ServerLive": build_handler(lambda: oip.ServerLiveResponse(live=True)),
        "ServerReady": build_handler(lambda: oip.ServerReadyResponse(ready=is_ready())),
        "ServerMetadata": build_handler(create_server_metadata),
    }


def _has_scores_access(model: pb.Model) -> bool:
    return model.access >= Access.SCORES.rank


def _select_outputs(request: oip.ModelInferRequest, model: pb.Model) -> list[str]:
    """Return the names of the requested outputs. The default is every output that the key may see.

    Raise InvalidInput for an unknown output, or the parameter `classification`.
    """
    for output in request.outputs:
        if output.name not in _OUTPUT_NAMES or "classification" in output.parameters:
            raise InvalidInput(
                "outputs must be 'labels' or, with scores access, 'logits', without the parameter 'classification'.",
                code="invalid_output",
                parameter="outputs",
                value=output.name[:_MAX_ECHOED_LENGTH],
            )
    if request.outputs:
        return list(dict.fromkeys(output.name for output in request.outputs))
    return ["labels", "logits"] if _has_scores_access(model) else ["labels"]


def _convert_to_query(request: oip.ModelInferRequest) -> pb.Query:
    """Return the gateway query for an inference request. Raise InvalidInput unless it has one FP32 or UINT8 input.

    The parameters "run" and "samples" become its tags. A request without an id gets a new one.
    """
    if len(request.inputs) != 1:
        raise InvalidInput(
            f"inputs must have one tensor, named 'images'; got {len(request.inputs):,}.",
            code="invalid_input_count",
            parameter="inputs",
            value=len(request.inputs),
        )
    (images,) = request.inputs
    if images.datatype not in ("FP32", "UINT8"):
        datatype = images.datatype[:_MAX_ECHOED_LENGTH]
        raise InvalidInput(
            f"the datatype of images must be FP32 or UINT8; got {datatype!r}.",
            code="invalid_datatype",
            parameter="images",
            value=datatype,
        )
    query = pb.Query(
        model=request.model_name,
        request_id=request.id or new_request_id(),
        run=request.parameters["run"].string_param,
        samples=_parse_samples(request.parameters["samples"]),
    )
    pack_tensor(read_tensor(images, request.raw_input_contents[:1]), query.images)
    return query


def _parse_samples(parameter: oip.Parameter) -> list[int]:
    """Return the indices in the parameter "samples": one integer, or a string of them separated by commas.

    An unset parameter gives []. Raise InvalidInput for a malformed string.
    """
    if parameter.HasField("int64_param"):
        return [parameter.int64_param]
    parts = parameter.string_param.split(",", MAX_IMAGES) if parameter.string_param else []
    if not all(map(_SAMPLE_PATTERN.fullmatch, parts)):
        raise InvalidInput(
            "the parameter samples must have one index for each image, separated by commas, such as '0,7'.",
            code="invalid_samples",
            parameter="samples",
            value=parameter.string_param[:_MAX_ECHOED_LENGTH],
        )
    return list(map(int, parts))


def _write_receipt(receipt: pb.Receipt, response: oip.ModelInferResponse) -> None:
    """Copy each field of `receipt` to a parameter of `response`."""
    for field in receipt.DESCRIPTOR.fields:
        value = getattr(receipt, field.name)
        if isinstance(value, str):
            response.parameters[field.name].string_param = value
        else:
            response.parameters[field.name].int64_param = value
