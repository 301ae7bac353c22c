"""Batch sizes: those that a device computes, and those that clients are advised to send."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from zoogate.errors import InvalidInput
from zoogate.limits import MAX_IMAGES, MAX_REQUESTS_PER_KEY, MAX_TENSOR_BYTES

_MIN_REQUEST_ROWS = 8
_CPU_BATCH_VALUES = 64 * 3 * 32 * 32  # Its activations stay in the cache.
_ONNX_CUDA_BATCH_VALUES = 64 * 3 * 224 * 224
# A backward pass on a CPU has a fixed cost that one large image does not amortise: it takes 8, within these values.
_CPU_MIN_GRADIENT_ROWS, _CPU_MAX_GRADIENT_VALUES = 8, 4 * 3 * 224 * 224
_CPU_CONCURRENT_REQUESTS, _GPU_CONCURRENT_REQUESTS = 3, 4
# The float32 activations of one batch. It gives 96 rows to ResNet-50 and 512 to WRN-28-10.
_GPU_MAX_ACTIVATION_BYTES, _GPU_ACTIVATION_FRACTION = 8 * 2**30, 1 / 8
ESTIMATED_ACTIVATION_BYTES_PER_VALUE = 4096  # Until a model has been measured: about WRN-28-10's.
_OVERRIDE_LIMITS = {
    "batch_size": MAX_IMAGES,
    "gradient_batch_size": MAX_IMAGES,
    "concurrent_requests": MAX_REQUESTS_PER_KEY,
}


@dataclass(frozen=True)
class BatchLimits:
    """The batch sizes for one kind of output: logits, or gradients."""

    request_rows: int  # The images in a request, as published.
    batch_rows: int  # The most images that are computed at once.
    network_rows: int  # On a GPU, the most rows in one pass of a network. A defense may make several of an image.

    def halve_batch_size(self, row_count: int) -> BatchLimits:
        """Return the limits after a batch of `row_count` images ran out of memory.

        `batch_rows` falls to at most half of `row_count`, rounded up, and the other limits fall in proportion. If
        `row_count` is 1, both image limits become 1, and `network_rows` is halved.
        """
        if row_count == 1:
            return BatchLimits(1, 1, max(1, self.network_rows // 2))
        batch_rows = min(self.batch_rows, (row_count + 1) // 2)
        request_rows = max(1, self.request_rows * batch_rows // self.batch_rows)
        return BatchLimits(request_rows, batch_rows, max(1, self.network_rows * batch_rows // self.batch_rows))


@dataclass(frozen=True)
class BatchingConfig:
    """The batch sizes of one model on one device, and how many concurrent requests a client is advised to send."""

    logits: BatchLimits
    gradients: BatchLimits
    concurrent_requests: int

    def get_limits(self, with_gradients: bool) -> BatchLimits:
        return self.gradients if with_gradients else self.logits

    def replace_limits(self, with_gradients: bool, limits: BatchLimits) -> Self:
        """Return a copy with `limits` for gradients if `with_gradients`, and otherwise for logits."""
        return replace(self, gradients=limits) if with_gradients else replace(self, logits=limits)

    def apply_overrides(self, overrides: Mapping[str, int]) -> BatchingConfig:
        """Return a copy with the `--batching` settings batch_size, gradient_batch_size and concurrent_requests."""

        def override_limits(limits: BatchLimits, rows: int | None) -> BatchLimits:
            """Return `limits` with `rows` as the request and batch size, or unchanged if `rows` is None."""
            if rows is None:
                return limits
            return BatchLimits(rows, rows, rows if limits.network_rows == limits.batch_rows else limits.network_rows)

        return BatchingConfig(
            override_limits(self.logits, overrides.get("batch_size")),
            override_limits(self.gradients, overrides.get("gradient_batch_size")),
            overrides.get("concurrent_requests", self.concurrent_requests),
        )


def derive_cpu_config(value_count: int, passes: int, onnx_on_cuda: bool) -> BatchingConfig:
    """Return the CPU batch sizes for images of `value_count` (C×H×W) values, each with `passes` network passes.

    With `onnx_on_cuda`, logits are computed on a GPU, and get larger batches.
    """

    def build_limits(request_rows: int, rows: int) -> BatchLimits:
        """Return limits with `rows` network rows, and so `rows // passes` images, in a batch; each at least 1.

        `request_rows` is clamped to the range from `_MIN_REQUEST_ROWS` to `MAX_IMAGES`.
        """
        return BatchLimits(min(MAX_IMAGES, max(_MIN_REQUEST_ROWS, request_rows)), max(1, rows // passes), max(1, rows))

    rows = _CPU_BATCH_VALUES // value_count
    logit_rows = _ONNX_CUDA_BATCH_VALUES // value_count if onnx_on_cuda else rows
    gradient_rows = max(rows, min(_CPU_MIN_GRADIENT_ROWS, _CPU_MAX_GRADIENT_VALUES // value_count))
    return BatchingConfig(
        build_limits(logit_rows, logit_rows), build_limits(rows, gradient_rows), _CPU_CONCURRENT_REQUESTS
    )


def derive_gpu_config(value_count: int, passes: int, activation_bytes: int, device_bytes: int) -> BatchingConfig:
    """Return the batch sizes, equal for logits and gradients, whose activations fit in a fraction of `device_bytes`.

    An image has `value_count` (C×H×W) values and takes `passes` network passes. `activation_bytes` is what one pass of
    one image keeps for its backward pass, in float32.
    """
    budget = min(_GPU_MAX_ACTIVATION_BYTES, int(device_bytes * _GPU_ACTIVATION_FRACTION))
    max_rows = max(1, min(MAX_IMAGES, MAX_TENSOR_BYTES // (4 * value_count), budget // max(1, activation_bytes)))
    power_of_two = 1 << (max_rows.bit_length() - 1)
    rows = power_of_two * 3 // 2 if power_of_two * 3 // 2 <= max_rows else power_of_two
    # Two full passes of the network, so that the padding of the last is a small part of a batch.
    batch_rows = max(1, min(rows, 2 * rows // passes))
    limits = BatchLimits(max(batch_rows, min(rows, _MIN_REQUEST_ROWS)), batch_rows, rows)
    return BatchingConfig(limits, limits, _GPU_CONCURRENT_REQUESTS)


@dataclass(frozen=True)
class BatchingOverrides:
    """The operator's `--batching` options."""

    by_model: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # Under "", those for every model.

    @staticmethod
    def parse_options(options: Sequence[str]) -> BatchingOverrides:
        """Parse the values of `--batching`, each of the form [MODEL:]NAME=N[,NAME=N...]."""
        by_model: dict[str, dict[str, int]] = {}
        for option in options:
            model, _, pairs = option.rpartition(":")
            for pair in pairs.split(","):
                name, value = _parse_override(pair)
                by_model.setdefault(model.strip(), {})[name] = value
        return BatchingOverrides(by_model)

    def get_settings(self, model: str) -> dict[str, int]:
        """Return the overrides of `model`. Its own take precedence over those for every model."""
        return {**self.by_model.get("", {}), **self.by_model.get(model, {})}


def _parse_override(pair: str) -> tuple[str, int]:
    """Return the name and the value of NAME=N, or raise InvalidInput."""
    name, _, value = (part.strip() for part in pair.partition("="))
    if name not in _OVERRIDE_LIMITS:
        raise InvalidInput(
            f"--batching has no setting {name!r}.",
            code="unknown_batching_setting",
            parameter="--batching",
            value=name,
            hint=f"Write [MODEL:]NAME=N, where NAME is one of: {', '.join(_OVERRIDE_LIMITS)}.",
        )
    max_value = _OVERRIDE_LIMITS[name]
    if not (value.isdecimal() and 1 <= int(value) <= max_value):
        raise InvalidInput(
            f"--batching {name} must be an integer from 1 to {max_value:,}; got {value!r}.",
            code="invalid_batching_value",
            parameter="--batching",
            value=value,
        )
    return name, int(value)
