"""Each invalid request is rejected with its cause, and is not charged."""

import numpy as np
import pytest

from tests.support import toys
from tests.support.deployment import build_gradients_request, build_query
from tests.support.gateway import build_cotangents
from zoogate.v1 import gateway_pb2 as pb

IMAGES = toys.make_images(2)


def build_query_with_pixel(value):
    images = IMAGES.copy()
    images[1, 2, 3, 4] = value
    return build_query("linear", images)


def build_query_with_tensor(**fields):
    valid_fields = {"dtype": pb.Tensor.DTYPE_FLOAT32, "shape": IMAGES.shape, "data": IMAGES.tobytes()}
    return pb.Query(model="linear", request_id="r", images=pb.Tensor(**valid_fields | fields))


def build_cross_entropy(labels=(0, 0), targets=()):
    return pb.Loss(kind=pb.Loss.KIND_CROSS_ENTROPY, labels=labels, targets=targets)


# Each case has the request, the error's code, and a detail that the error's text must contain.
INVALID_QUERIES = {
    "NaN": (build_query_with_pixel(np.nan), "pixels_not_finite", "image 1"),
    "infinity": (build_query_with_pixel(np.inf), "pixels_not_finite", "image 1"),
    "normalized": (build_query_with_pixel(-2), "pixels_out_of_range", "--mean and --std"),
    "just over 1": (build_query_with_pixel(np.nextafter(np.float32(1), 2)), "pixels_out_of_range", "1.0000001"),
    "channels last": (build_query("linear", IMAGES.transpose(0, 2, 3, 1)), "image_shape_mismatch", "channels first"),
    "no batch axis": (build_query("linear", IMAGES[0]), "image_shape_mismatch", "batch axis"),
    "wrong size": (build_query("linear", IMAGES[..., :4]), "image_shape_mismatch", "(N, 3, 8, 8)"),
    "empty": (build_query("linear", IMAGES[:0]), "invalid_shape", "empty"),
    "no tensor": (pb.Query(model="linear", request_id="r"), "invalid_shape", "axes"),
    "no dtype": (build_query_with_tensor(dtype=0), "invalid_dtype", "DTYPE_FLOAT32"),
    "float64 bytes": (build_query_with_tensor(data=IMAGES.astype(float).tobytes()), "tensor_size_mismatch", "3,072"),
    "negative axes": (build_query_with_tensor(shape=[-2, -3, 8, 8]), "invalid_shape", "at least 1"),
    "huge shape": (build_query_with_tensor(shape=[2**62, 3, 8, 8]), "tensor_too_large", "64 MiB"),
    "too many images": (build_query("linear", np.zeros((4097, 3, 8, 8), np.uint8)), "too_many_images", "4,096"),
    "no id": (build_query("linear", IMAGES, request_id=""), "invalid_request_id", "request_id"),
    "long id": (build_query("linear", IMAGES, request_id="x" * 65), "invalid_request_id", "64"),
    "newline in run": (build_query("linear", IMAGES, run="a\nb"), "invalid_run_tag", "printable"),
    "too few samples": (build_query("linear", IMAGES, samples=[1]), "length_mismatch", "samples"),
    "too few seeds": (build_query("linear", IMAGES, seeds=[1]), "length_mismatch", "seeds"),
    "negative sample": (build_query("linear", IMAGES, samples=[0, -1]), "negative_sample", "-1"),
}
INVALID_GRADIENT_FIELDS = {
    "label too large": ({"loss": build_cross_entropy([0, 4])}, "class_out_of_range", "0 to 3"),
    "negative label": ({"loss": build_cross_entropy([-1, 0])}, "class_out_of_range", "0 to 3"),
    "too few labels": ({"loss": build_cross_entropy([0])}, "label_count_mismatch", "labels"),
    "target too large": ({"loss": build_cross_entropy(targets=[1, 9])}, "class_out_of_range", "targets"),
    "no loss kind": ({"loss": pb.Loss(labels=[0, 0])}, "unknown_loss", "KIND_CROSS_ENTROPY"),
    "too many draws": ({"draws": 1025}, "too_many_draws", "1,024"),
    "wrong class count": ({"cotangents": build_cotangents(np.ones((2, 1, 5)))}, "invalid_cotangent_shape", "(2, M, 4)"),
    "too many cotangents": ({"cotangents": build_cotangents(np.ones((2, 1025, 4)))}, "too_many_cotangents", "1,024"),
    "NaN cotangent": ({"cotangents": build_cotangents(np.full((2, 1, 4), np.nan))}, "non_finite_cotangents", "NaN"),
}


@pytest.fixture(scope="module")
def key(gateway):
    return gateway.create_key()


@pytest.mark.parametrize("case", INVALID_QUERIES)
def test_invalid_query_is_rejected_by_every_method(gateway, key, case):
    query, expected_code, expected_detail = INVALID_QUERIES[case]
    gradients_request = pb.GradientsRequest(query=query, loss=build_cross_entropy())
    for method, request in (("Labels", query), ("Scores", query), ("Gradients", gradients_request)):
        error = gateway.get_error(key, method, request)
        assert (error.status, error.code) == ("INVALID_ARGUMENT", expected_code)
        assert expected_detail in str(error)
    assert gateway.get_spent_queries(key) == 0


@pytest.mark.parametrize("case", INVALID_GRADIENT_FIELDS)
def test_invalid_gradients_request_is_rejected(gateway, key, case):
    fields, expected_code, expected_detail = INVALID_GRADIENT_FIELDS[case]
    error = gateway.get_error(key, "Gradients", build_gradients_request("linear", IMAGES, **fields))
    assert (error.status, error.code) == ("INVALID_ARGUMENT", expected_code)
    assert expected_detail in str(error)
    assert gateway.get_spent_queries(key) == 0
