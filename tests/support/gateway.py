"""Test drivers for the gateway and its ledger that need no server process."""

import mmap
import os
import socket
import struct
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

from model_server.gateway.catalog import ModelCatalog
from model_server.gateway.error_mapping import RequestRejectedError
from model_server.gateway.listen_config import ListenConfig
from model_server.gateway.open_inference import OpenInferenceService
from model_server.gateway.request_handler import RequestHandler
from model_server.gateway.server import RuntimeConfig, run_server
from model_server.gateway.service import GatewayService
from model_server.ledger.charge_writer import Charge, ChargeWriter
from model_server.ledger.event_counters import EventCounters
from model_server.ledger.keys import get_key_by_token, hash_token
from model_server.runtime.batching_config import BatchingOverrides
from model_server.runtime.devices import Device
from model_server.runtime.worker_pool import create_worker_pool
from tests.support.deployment import Deployment
from zoogate import open_inference
from zoogate.tensors import pack_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1.gateway_pb2_grpc import GatewayStub

GATEWAY_METHODS = pb.DESCRIPTOR.services_by_name["Gateway"].methods_by_name
OPEN_INFERENCE_METHODS = {method.name: method for method in open_inference.METHODS}
FAIL_CHARGES_SQL = "CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(FAIL, 'disk is full'); END"


class InProcessGateway(Deployment):
    """The server's request path, from serialized request to serialized response, without a transport."""

    def __init__(self, directory):
        super().__init__(directory)
        self._event_counters = EventCounters(self.ledger)
        pool = create_worker_pool([Device()], self.zoo.get_graph_path, None, None)
        catalog = ModelCatalog(self.zoo, pool, BatchingOverrides())
        self._service = GatewayService(catalog, pool, self.ledger, self._event_counters, self.home)
        self._request_handler = RequestHandler(self.ledger, catalog, self._event_counters)

    def call_serialized(self, token, method_name, request_bytes):
        """Return the parsed response, or raise RequestRejectedError."""
        if method_name in GATEWAY_METHODS:
            method, service = GATEWAY_METHODS[method_name], self._service
        else:
            method, service = OPEN_INFERENCE_METHODS[method_name], OpenInferenceService(self._service)
        handle_request = self._request_handler.build_handler(method, getattr(service, method_name))
        response_bytes = handle_request(lambda: hash_token(token), lambda: request_bytes, lambda: True)
        return GetMessageClass(method.output_type).FromString(response_bytes)

    def call_rpc(self, token, method_name, request):
        return self.call_serialized(token, method_name, request.SerializeToString())

    def get_error(self, token, method_name, request):
        """Return the ZoogateError with which the gateway rejects `request`."""
        with pytest.raises(RequestRejectedError) as rejection:
            self.call_rpc(token, method_name, request)
        return rejection.value.error

    def close(self):
        self._event_counters.close()
        super().close()


class RawSharedMemoryClient:
    """A client of the shared-memory protocol that follows docs/api.md, and uses none of the product's code."""

    BUFFER_SIZE = 2**16
    METHODS = ("Labels", "Scores", "Gradients")
    RESPONSE = 0
    REJECTION = 1

    def __init__(self, grpc_client, ticket=None):
        self.offer = grpc_client.call_rpc("OpenLink", pb.OpenLinkRequest(size=self.BUFFER_SIZE))
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(f"\0zoogate-{self.offer.name}")
        self.socket.sendall(ticket or self.offer.ticket)
        self.proof, self.descriptors, *_ = socket.recv_fds(self.socket, 16, 1)
        self._memory = mmap.mmap(self.descriptors[0], 2 * self.BUFFER_SIZE) if self.descriptors else None

    @property
    def response_buffer(self):
        return self._memory[self.BUFFER_SIZE :]

    def send_request(self, method_name, request):
        """Write the images of `request` to the shared memory, and send the rest on the socket."""
        message = type(request).FromString(request.SerializeToString())
        images = getattr(message, "query", message).images
        self._memory[: len(images.data)] = images.data
        images.data = b""
        header = struct.pack("<BI", self.METHODS.index(method_name), message.ByteSize())
        self.socket.sendall(header + message.SerializeToString())

    def receive_reply(self):
        """Return RESPONSE or REJECTION, and the serialized message."""
        kind, length = struct.unpack("<BI", self.socket.recv(5, socket.MSG_WAITALL))
        return kind, self.socket.recv(length, socket.MSG_WAITALL)

    def call_rpc(self, method_name, request):
        self.send_request(method_name, request)
        return self.receive_reply()

    def close(self):
        self.socket.close()
        for descriptor in self.descriptors:
            os.close(descriptor)


class RawStream:
    """A stream of requests for the unary `method_name`, through grpcio's public API and a `RawClient`'s channel."""

    def __init__(self, grpc_client, method_name, timeout=120):
        self._requests = SimpleQueue()
        open_stream = getattr(GatewayStub(grpc_client.channel), f"Stream{method_name}")
        self.responses = open_stream(iter(self._requests.get, None), metadata=grpc_client.metadata, timeout=timeout)

    def send_requests(self, *requests):
        """Queue `requests`. None ends the stream of requests."""
        for request in requests:
            self._requests.put(request)

    def close(self):
        self.send_requests(None)


@contextmanager
def serve_in_process(deployment, **tls_files):
    """Serve `deployment` over gRPC from the test's process. `tls_files` are arguments of ListenConfig."""
    with run_server(deployment.home, ListenConfig("127.0.0.1:0", **tls_files), RuntimeConfig([Device()])) as addresses:
        deployment.endpoint = addresses.grpc
        yield deployment


def run_server_command(deployment, *arguments, **options):
    """Run `model-server` in the test's process."""
    return deployment.run_server_cli(*arguments, in_process=True, **options)


def run_client_command(deployment, token, *arguments, **options):
    """Run `attack-client` in the test's process."""
    return deployment.run_client_cli(*arguments, key=token, in_process=True, **options)


def build_charge(key, request_id, query_count=1, run="", samples=""):
    return Charge(key, query_count, "linear", "fingerprint", "label", request_id, "digest", run, samples)


def write_charge(ledger, token, request_id, query_count=1, **tags):
    """Charge the key of `token` directly in `ledger`, and return the ChargeResult."""
    charge = build_charge(get_key_by_token(ledger, token), request_id, query_count, **tags)
    return ChargeWriter(ledger).write_charge(charge)


def build_cotangents(weights):
    tensor = pb.Tensor()
    pack_tensor(np.asarray(weights, np.float32), tensor)
    return tensor
