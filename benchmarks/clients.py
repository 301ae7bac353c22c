"""Clients for each interface to a model. Each is a function that requests the scores of a batch of images."""

import os
from collections.abc import Callable
from typing import Any

import grpc

from attack_client.remote.backends.gateway.stream_call import StreamCall
from benchmarks.peers.jobs import get_served_graph_path
from zoogate.arrays import Floats
from zoogate.limits import MESSAGE_SIZE_OPTIONS
from zoogate.open_inference import SERVICE
from zoogate.request_ids import new_request_id
from zoogate.tensors import pack_tensor, serialize_with_data
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1 import open_inference_pb2 as oip
from zoogate.v1.gateway_pb2_grpc import GatewayStub

ScoresClient = Callable[[Floats], object]

IN_PROCESS_BATCH_SIZE = 64  # ONNX Runtime's throughput on a CPU falls with larger batches.


def create_in_process_client(model: str) -> ScoresClient:
    """Return a client that runs the served graph of `model` with ONNX Runtime in this process, on all cores."""
    from model_server.runtime.backends.onnxruntime import open_session

    session = open_session(get_served_graph_path(model), spinning=True)

    def request_scores(images: Floats) -> object:
        offsets = range(0, len(images), IN_PROCESS_BATCH_SIZE)
        return [session.run(None, {"images": images[offset : offset + IN_PROCESS_BATCH_SIZE]}) for offset in offsets]

    return request_scores


def create_grpc_client(model: str) -> ScoresClient:
    """Return a client that requests scores of `model` from the harness's gateway through the generated gRPC stub."""
    stub = GatewayStub(_open_channel(os.environ["ZOOGATE_ENDPOINT"]))  # type: ignore[no-untyped-call]
    metadata = [("authorization", f"Bearer {os.environ['ZOOGATE_KEY']}")]

    def request_scores(images: Floats) -> object:
        """Request the scores of `images` in one unary call, and return the logits' bytes."""
        query = pb.Query(model=model, request_id=new_request_id())
        pack_tensor(images, query.images)
        return stub.Scores(query, metadata=metadata).logits.data

    return request_scores


def create_open_inference_client(address: str, model: str) -> ScoresClient:
    """Return a client for `model` on the Open Inference Protocol server at `address`.

    It sends raw contents on a plain gRPC channel, because tritonclient is slower.
    """
    infer: Any = _open_channel(address).unary_unary(f"/{SERVICE}/ModelInfer", None, oip.ModelInferResponse.FromString)
    return lambda images: infer(_serialize_infer_request(model, images))


def create_open_inference_stream_client(address: str, model: str) -> ScoresClient:
    """Send all requests on one `ModelStreamInfer` call, with the stream implementation of zoogate's client."""
    channel = _open_channel(address)
    stream = StreamCall(channel, f"/{SERVICE}/ModelStreamInfer", metadata=())

    def request_scores(images: Floats) -> object:
        """Send `images` on the stream, and return the unparsed response and the channel. Exit if it has no logits."""
        stream.send_request(_serialize_infer_request(model, images))
        response = stream.receive_response()  # It is not parsed, since its type differs between servers.
        if b"logits" not in response:
            raise SystemExit(f"The stream to {address} returned no logits: {response!r}")
        return response, channel  # The reference keeps the channel open.

    return request_scores


def _serialize_infer_request(model: str, images: Floats) -> bytes:
    """Copy `images` only once, as zoogate's client does."""
    request = oip.ModelInferRequest(model_name=model)
    request.inputs.add(name="images", datatype="FP32", shape=images.shape)
    return serialize_with_data(request, [oip.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER], images)


def _open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, [*MESSAGE_SIZE_OPTIONS, ("grpc.enable_http_proxy", 0)])
