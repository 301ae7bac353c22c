"""Turns batches into the requests of gateway.proto, and responses into arrays."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from attack_client.remote.arrays import copy_like
from attack_client.remote.backends.gateway.channel import Channel
from attack_client.remote.backends.gateway.receipts import ReceiptTracker
from attack_client.remote.backends.protocol import Batch, ModelOutput
from attack_client.remote.model_metadata import ModelMetadata, parse_metadata
from zoogate.access import Access
from zoogate.limits import MAX_TENSOR_BYTES
from zoogate.losses import Loss
from zoogate.receipts import Receipt
from zoogate.tensors import pack_tensor, unpack_tensor
from zoogate.v1 import gateway_pb2 as pb

_METHODS = {Access.LABEL: "Labels", Access.SCORES: "Scores", Access.GRADIENT: "Gradients"}
_LOSS_KINDS = {loss: pb.Loss.Kind.Value(f"KIND_{loss.name}") for loss in Loss}


class GatewayConnection:
    def __init__(self, channel: Channel) -> None:
        """Fetch the key's usage over `channel`. If that fails, close the channel and raise the error."""
        self.endpoint, self._channel = channel.endpoint, channel
        try:
            self.receipts = ReceiptTracker(channel)
        except BaseException:
            channel.close()
            raise

    def list_models(self) -> list[ModelMetadata]:
        return list(map(parse_metadata, self._channel.call_rpc("ListModels", pb.ListModelsRequest()).models))

    def open_model(self, name: str) -> GatewayBackend:
        """Fetch the metadata of the model `name`, and return its backend."""
        model = self._channel.call_rpc("DescribeModel", pb.DescribeModelRequest(name=name))
        return GatewayBackend(parse_metadata(model), self._channel, self.receipts)

    def fetch_usage(self) -> Receipt:
        """Return the key's current signed receipt, with its budget and spending, from the gateway."""
        return self.receipts.fetch_receipt()

    def close(self) -> None:
        self._channel.close()


class GatewayBackend:
    def __init__(self, metadata: ModelMetadata, channel: Channel, receipts: ReceiptTracker) -> None:
        """Query the model of `metadata` over `channel`, and record its receipts in `receipts`."""
        self.metadata, self._channel, self._receipts = metadata, channel, receipts
        self._image_bytes = 4 * prod(metadata.card.shape)
        # Pinning a buffer is slow, so for a GPU each one is opened at the size of a full batch.
        full_batch = max(metadata.batching.batch_size, metadata.batching.gradient_batch_size)
        self._min_buffer_size = min(full_batch * self._image_bytes, MAX_TENSOR_BYTES) if metadata.device != "cpu" else 0

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Send `batch`, and return the function that waits for its output. See `ModelBackend.start_batch`."""
        tensor_bytes = sum(map(len, batch.image_parts)) * batch.spec.gradient_count * self._image_bytes
        return self._channel.start_query(
            _METHODS[batch.spec.access],
            self._build_request(batch),
            batch.image_parts,
            lambda response, buffer: self._parse_response(batch, response, buffer),
            buffer_size=max(tensor_bytes, self._min_buffer_size),
            blocking=blocking,
        )

    def _build_request(self, batch: Batch) -> pb.Query | pb.GradientsRequest:
        """Return the protobuf request for `batch`, with every field but the images."""
        spec, inputs = batch.spec, batch.inputs
        request: pb.Query | pb.GradientsRequest
        if spec.access == Access.GRADIENT:
            request = pb.GradientsRequest(draws=spec.draws, fast=spec.fast, mode=pb.GradientMode.ValueType(spec.mode))
            query = request.query
            if spec.loss:
                request.loss.kind = _LOSS_KINDS[spec.loss]
            if inputs.labels is not None:
                request.loss.labels.extend(inputs.labels.tolist())
            if inputs.targets is not None:
                request.loss.targets.extend(inputs.targets.tolist())
            if inputs.cotangents is not None:
                pack_tensor(inputs.cotangents, request.cotangents)
        else:
            request = query = pb.Query()
        query.model, query.fingerprint = self.metadata.name, self.metadata.fingerprint
        query.request_id, query.run = batch.request_id, batch.run_tag
        query.samples.extend(batch.sample_indices)
        if inputs.seeds is not None:
            query.seeds.extend(inputs.seeds.tolist())
        return request

    def _parse_response(self, batch: Batch, response: Any, buffer: memoryview | None) -> ModelOutput:
        """Record the receipt in `response`, and return a copy of its labels, logits or gradients.

        `buffer` holds the gradients of a response that came through shared memory, until this returns.
        """
        self._receipts.record_receipt(response.receipt)
        if batch.spec.access == Access.LABEL:
            return ModelOutput(np.array(response.labels, np.int64))
        logits = unpack_tensor(response.logits, "logits").copy()
        if batch.spec.access == Access.SCORES:
            return ModelOutput(logits)
        shape = (len(logits), batch.spec.gradient_count, *self.metadata.card.shape)
        gradients = np.ndarray(shape, np.float32, response.gradients.data or buffer)
        return ModelOutput(logits, copy_like(gradients, batch.image_parts[0]))
