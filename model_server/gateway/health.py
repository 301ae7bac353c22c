"""Tracks the server's readiness, for gRPC's health service, /readyz and the metric `zoogate_ready`."""

import logging
from collections.abc import Sequence
from threading import Event, Thread

from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse

from model_server.ledger.database import LedgerUnavailableError
from model_server.ledger.store import Ledger
from model_server.observability import metrics

log = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 1


class HealthMonitor:
    """The server is ready between `start` and `stop`, while it can write to its ledger."""

    def __init__(self, ledger: Ledger, service_names: Sequence[str]) -> None:
        """Start as not ready. The health of `ledger` is reported for `service_names`, and for the whole server."""
        self.servicer = HealthServicer()
        self.is_ready = False
        self._database = ledger.database
        self._service_names = ["", *service_names]  # "" is the server as a whole.
        self._stopped = Event()

    def start(self) -> None:
        """Probe the ledger once now, and then every second in a background thread."""
        self._probe_ledger(is_first_probe=True)
        Thread(target=self._probe_periodically, daemon=True).start()

    def stop(self) -> None:
        """Stop the probes, and report the server as not serving from now on."""
        self._stopped.set()
        self._set_ready(False)
        self.servicer.enter_graceful_shutdown()

    def _probe_periodically(self) -> None:
        """Probe the ledger at every interval until the monitor is stopped. This is the background thread's body."""
        while not self._stopped.wait(_PROBE_INTERVAL_SECONDS):
            self._probe_ledger(is_first_probe=False)

    def _probe_ledger(self, is_first_probe: bool) -> None:
        """Run the readiness statement on the ledger, update the readiness, and log a change."""
        try:
            with self._database.connect() as connection:
                connection.execute(self._database.backend.readiness_probe)
        except LedgerUnavailableError as error:
            if self.is_ready or is_first_probe:
                log.error("not ready", extra={"fields": {"cause": str(error)}})
            self._set_ready(False)
            return
        if not self.is_ready and not self._stopped.is_set():
            if not is_first_probe:
                log.info("ready")
            self._set_ready(True)

    def _set_ready(self, is_ready: bool) -> None:
        """Publish `is_ready` to /readyz, to the metric, and to gRPC's health service."""
        self.is_ready = is_ready
        metrics.READY.set(is_ready)
        status = HealthCheckResponse.SERVING if is_ready else HealthCheckResponse.NOT_SERVING
        for service_name in self._service_names:
            self.servicer.set(service_name, status)
