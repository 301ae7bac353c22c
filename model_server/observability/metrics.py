"""The Prometheus metrics. No label contains a key's name or text that a client supplied."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()

_SIZE_BUCKETS = [4**power for power in range(7)]
_LATENCY_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60]

QUERIES = Counter(
    "zoogate_queries", "Queries that were charged or replayed, and examples submitted.", ["model", "access", "kind"]
)
REJECTIONS = Counter("zoogate_refusals", "Rejected requests.", ["reason"])
LATENCY = Histogram("zoogate_call_seconds", "Latency of successful requests.", ["call"], buckets=_LATENCY_BUCKETS)
REQUEST_IMAGES = Histogram("zoogate_request_images", "Images per successful request.", buckets=_SIZE_BUCKETS)
IN_FLIGHT_REQUESTS = Gauge("zoogate_calls_under_way", "Requests that are being read, queued or computed.")
READY = Gauge("zoogate_ready", "1 while the server accepts requests and its ledger is available.")
_BATCH_SIZES = Histogram("zoogate_batch_images", "Images per computed batch.", ["engine"], buckets=_SIZE_BUCKETS)
BATCH_IMAGES = {engine: _BATCH_SIZES.labels(engine) for engine in ("onnx", "torch")}


@cache
def get_query_counter(model: str, access: str, kind: str) -> Counter:
    """Return the `QUERIES` counter for these label values. It is cached, because `labels` is slow."""
    return QUERIES.labels(model, access, kind)
