"""A fuzz test: thousands of generated requests, each with one defect."""

import logging
import random
from math import prod

import numpy as np
import pytest

from model_server.gateway.error_mapping import RequestRejectedError
from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from zoogate.open_inference import write_tensor
from zoogate.v1 import gateway_pb2 as pb
from zoogate.v1 import open_inference_pb2 as oip

IMAGES = toys.make_images(3)
INVALID_STRINGS = ["\0", "a\nb", "\u202e", "x" * 5000, "../linear\t", "'; DROP TABLE keys; --\x7f", "%s%n\r"]
INVALID_SIZES = [0, -1, 4097, 2**31, 2**62, -(2**63)]


def corrupt_tensor(tensor, data, rng):
    """Corrupt either the shape of `tensor` or its `data`, and return the data to send."""
    match rng.choice(["axis", "rank", "truncated", "padded", "pixel"]):
        case "axis":
            tensor.shape[rng.randrange(4)] = rng.choice(INVALID_SIZES)
        case "rank":
            rank = rng.choice([0, 1, 2, 3, 5, 6, 900])
            tensor.shape[:] = [rng.choice([*INVALID_SIZES, 1, 3, 8]) for _ in range(rank)]
        case "truncated":
            return data[: rng.randrange(len(data))]
        case "padded":
            return data + rng.randbytes(rng.randrange(1, 99))
        case "pixel":
            pixels = np.frombuffer(data, np.float32).copy()
            pixels[rng.randrange(pixels.size)] = rng.choice([np.nan, np.inf, -np.inf, -1e-6, 1.0001, 255])
            return pixels.tobytes()
    return data


def build_malformed_query(rng):
    query = build_query("linear", IMAGES)
    match rng.choice(["tensor", "tensor", "dtype", "string", "length", "negative sample"]):
        case "tensor":
            query.images.data = corrupt_tensor(query.images, query.images.data, rng)
        case "dtype":
            query.images.dtype = rng.choice([0, 2, 3, -1, 2**31 - 1])
        case "string":
            setattr(query, rng.choice(["model", "request_id", "run", "fingerprint"]), rng.choice(INVALID_STRINGS))
        case "length":
            getattr(query, rng.choice(["samples", "seeds"])).extend([1] * rng.choice([1, 2, 4, 9000]))
        case "negative sample":
            query.samples.extend([0, 1, rng.choice([-1, -(2**63)])])
    return query


def build_malformed_gradients_request(rng):
    request = build_gradients_request("linear", IMAGES)
    match rng.choice(["query", "draws", "mode", "loss", "labels", "targets", "cotangents"]):
        case "query":
            request.query.CopyFrom(build_malformed_query(rng))
        case "draws":
            request.draws = rng.choice([1025, 2**32 - 1])
        case "mode":
            request.mode = rng.choice([1, 2, 3, -1, 2**31 - 1])
        case "loss":
            request.loss.kind = rng.choice([0, 5, -1])
        case "labels":
            request.loss.labels[rng.randrange(3)] = rng.choice([-1, 4, 2**31 - 1])
        case "targets":
            request.loss.targets.extend(rng.choice([[0], [0, 0, -1], [0] * 4, [9] * 3]))
        case "cotangents":
            shape = rng.choice([(3, 4), (3, 1, 5), (2, 1, 4), (3, 1025, 4), (3, 0, 4)])
            tensor = pb.Tensor(dtype=pb.Tensor.DTYPE_FLOAT32, shape=shape, data=bytes(4 * prod(shape)))
            request.cotangents.CopyFrom(tensor)
    return request


def build_malformed_infer_request(rng):
    request = oip.ModelInferRequest(model_name="linear")
    write_tensor(IMAGES, request.inputs.add(name="images"), request.raw_input_contents)
    match rng.choice(["tensor", "tensor", "datatype", "string", "extra tensor", "contents"]):
        case "tensor":
            request.raw_input_contents[0] = corrupt_tensor(request.inputs[0], request.raw_input_contents[0], rng)
        case "datatype":
            request.inputs[0].datatype = rng.choice(["", "BYTES", "FP16", "INT32", "UINT8", *INVALID_STRINGS])
        case "string":
            setattr(request, rng.choice(["model_name", "id"]), rng.choice(INVALID_STRINGS))
        case "extra tensor":
            rng.choice([request.inputs, request.outputs]).add(name=rng.choice(INVALID_STRINGS))
        case "contents":
            del request.raw_input_contents[:]
            request.inputs[0].contents.fp32_contents.extend([0.5] * rng.choice([0, 1, 575, 577]))
    return request


def generate_malformed_request(rng):
    """Return a method's name, and the bytes of a request for it."""
    match rng.choice(["infer", "gradients", "query", "truncated", "random bytes"]):
        case "infer":
            return "ModelInfer", build_malformed_infer_request(rng).SerializeToString()
        case "gradients":
            return "Gradients", build_malformed_gradients_request(rng).SerializeToString()
        case "query":
            return rng.choice(["Labels", "Scores"]), build_malformed_query(rng).SerializeToString()
        case "truncated":
            valid_bytes = build_query("linear", IMAGES).SerializeToString()
            return rng.choice(["Labels", "Scores"]), valid_bytes[: rng.randrange(len(valid_bytes))]
        case "random bytes":
            return rng.choice(["Labels", "Scores", "Gradients"]), rng.randbytes(rng.randrange(300))


def test_malformed_requests_are_client_errors_and_are_not_charged(gateway, caplog):
    rng = random.Random(0)
    key = gateway.create_key()
    statuses = set()
    for _ in range(3000):
        with pytest.raises(RequestRejectedError) as rejection:
            gateway.call_serialized(key, *generate_malformed_request(rng))
        assert rejection.value.status.ByteSize() < 2048  # It must fit in gRPC's trailer.
        statuses.add(rejection.value.error.status)
    assert statuses == {"INVALID_ARGUMENT", "NOT_FOUND"}
    assert gateway.get_spent_queries(key) == 0
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    labels = gateway.call_rpc(key, "Labels", build_query("linear", IMAGES)).labels
    assert list(labels) == toys.compute_logits(IMAGES).argmax(axis=1).tolist()
