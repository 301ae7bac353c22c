"""Assembles and runs the gRPC server: the gateway's service, the Open Inference Protocol, health and reflection."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from model_server.data_directory import DataDirectory
from model_server.gateway.catalog import ModelCatalog
from model_server.gateway.health import HealthMonitor
from model_server.gateway.listen_config import ListenConfig
from model_server.gateway.open_inference import OpenInferenceService, build_unauthenticated_handlers
from model_server.gateway.request_handler import RequestHandler
from model_server.gateway.service import GatewayService
from model_server.gateway.shared_memory import SharedMemoryServer
from model_server.gateway.streams import StreamServer
from model_server.ledger.event_counters import EventCounters
from model_server.ledger.store import Ledger
from model_server.runtime.batching_config import BatchingOverrides
from model_server.runtime.devices import Device
from model_server.runtime.worker_pool import create_worker_pool
from model_server.zoo.store import Zoo
from zoogate import open_inference
from zoogate.limits import MESSAGE_SIZE_OPTIONS
from zoogate.v1 import gateway_pb2 as pb

log = logging.getLogger(__name__)

_GATEWAY_SERVICE = pb.DESCRIPTOR.services_by_name["Gateway"]
_UNAUTHENTICATED_THREAD_COUNT = 16
_SHUTDOWN_TIMEOUT_SECONDS = 30
_GRPC_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # By default, a second server would silently share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.max_concurrent_streams", 128),  # A connection's further requests queue in the client.
    ("grpc.keepalive_time_ms", 60_000),  # The requests of a dead client must not count against its key's limits.
]


@dataclass(frozen=True)
class RuntimeConfig:
    devices: Sequence[Device]
    memory_limit: int | None = None  # Bytes for each device. None means half of its memory.
    batching: BatchingOverrides = field(default_factory=BatchingOverrides)
    compile_networks: bool = False


class ServerAddresses(NamedTuple):
    grpc: str
    metrics: str | None


@contextmanager
def run_server(
    directory: DataDirectory,
    listen_config: ListenConfig,
    runtime: RuntimeConfig,
    metrics_address: str | None = None,
    private: bool = False,
) -> Iterator[ServerAddresses]:
    """Start the server, and yield its bound addresses. When the block ends, finish the requests in flight, and stop.

    `metrics_address` also starts the HTTP server for metrics. `private` is for a server that only its owner queries,
    whose model fingerprints then need no secret.
    """
    server = grpc.server(ThreadPoolExecutor(_UNAUTHENTICATED_THREAD_COUNT), options=_GRPC_OPTIONS)
    grpc_address = listen_config.bind_server(server)
    zoo = Zoo(directory, private)
    ledger = Ledger(directory)
    with closing(ledger.database), closing(EventCounters(ledger)) as event_counters, ExitStack() as stack:
        cache_directory = directory.compilation_cache if runtime.compile_networks else None
        pool = create_worker_pool(runtime.devices, zoo.get_graph_path, runtime.memory_limit, cache_directory)
        catalog = ModelCatalog(zoo, pool, runtime.batching)
        service = GatewayService(catalog, pool, ledger, event_counters, directory)
        request_handler = RequestHandler(ledger, catalog, event_counters)
        gpu_count = sum(device.name != "cpu" for device in runtime.devices)
        shared_memory_server = SharedMemoryServer(request_handler, service, gpu_count)
        stream_server = stack.enter_context(closing(StreamServer(request_handler)))
        health_monitor = HealthMonitor(ledger, [_GATEWAY_SERVICE.full_name])
        _register_services(server, request_handler, service, shared_memory_server, stream_server, health_monitor)
        if metrics_address:
            from model_server.observability.http_server import run_metrics_server

            metrics_address = stack.enter_context(run_metrics_server(metrics_address, lambda: health_monitor.is_ready))
        server.start()
        health_monitor.start()
        log_fields = {
            "address": grpc_address,
            "tls": bool(listen_config.certificate),
            "ledger": ledger.database.backend.name,
            "metrics": metrics_address,
            "devices": [device.name for device in runtime.devices],
        }
        log.info("listening", extra={"fields": log_fields})
        try:
            yield ServerAddresses(grpc_address, metrics_address)
        finally:
            log.info("stopping")
            health_monitor.stop()
            grpc_stopped = server.stop(_SHUTDOWN_TIMEOUT_SECONDS)
            stream_server.close()
            shared_memory_server.stop(_SHUTDOWN_TIMEOUT_SECONDS)
            grpc_stopped.wait()


def _register_services(
    server: grpc.Server,
    request_handler: RequestHandler,
    service: GatewayService,
    shared_memory_server: SharedMemoryServer,
    stream_server: StreamServer,
    health_monitor: HealthMonitor,
) -> None:
    """Add the gateway's service, the Open Inference Protocol, health checks and reflection to `server`."""
    gateway_handlers = {}
    for method in _GATEWAY_SERVICE.methods:
        unary_method = _GATEWAY_SERVICE.methods_by_name[method.name.removeprefix("Stream")]
        service_method = getattr(shared_memory_server if method.name == "OpenLink" else service, unary_method.name)
        transport = stream_server if method.client_streaming else request_handler
        gateway_handlers[method.name] = transport.build_grpc_handler(unary_method, service_method)

    oip_service = OpenInferenceService(service)
    oip_handlers = build_unauthenticated_handlers(lambda: health_monitor.is_ready)
    for method in open_inference.METHODS:
        if method.name.startswith("Model"):
            oip_handlers[method.name] = request_handler.build_grpc_handler(method, getattr(oip_service, method.name))

    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(_GATEWAY_SERVICE.full_name, gateway_handlers),
            grpc.method_handlers_generic_handler(open_inference.SERVICE, oip_handlers),
        ]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_monitor.servicer, server)
    reflected_services = [_GATEWAY_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(reflected_services, server)
