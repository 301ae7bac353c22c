"""The Python API, against a real server."""

import socket

import numpy as np
import pytest
import torch

from attack_client import AccessDenied, BadKey, BudgetSpent, InvalidInput, Unavailable, connect, run_attack
from tests.support import toys

IMAGES = toys.make_images(4)


@pytest.mark.parametrize(
    "convert",
    [np.float64, torch.tensor, lambda x: torch.tensor(x, requires_grad=True), np.asfortranarray, np.ndarray.tolist],
)
def test_images_may_be_numpy_or_torch(shared_server, convert):
    with shared_server.connect() as gateway:
        np.testing.assert_allclose(
            gateway.model("linear").scores(convert(IMAGES)), toys.compute_logits(IMAGES), atol=1e-4
        )


@pytest.mark.parametrize("count", [0, 1, 12_001])
def test_any_number_of_images_comes_back_in_order(shared_server, count):
    images, key = toys.make_images(count), shared_server.create_key()
    expected = (images.reshape(count, toys.SIZE) - 0.5) @ toys.make_weights()
    with shared_server.connect(key) as gateway:
        model = gateway.model("linear")
        np.testing.assert_allclose(model.scores(images), expected, atol=1e-4)
        assert np.array_equal(model.labels(images), expected.argmax(axis=1))
        gradients = model.gradient(images, cotangents=expected).gradient
        np.testing.assert_allclose(gradients.reshape(count, toys.SIZE), expected @ toys.make_weights().T, atol=1e-4)
        assert gateway.usage().spent == gateway.receipt.spent == shared_server.get_spent_queries(key) == 3 * count


def test_a_large_input_that_will_fail_is_not_charged_in_part(shared_server):
    images, key = toys.make_images(9000), shared_server.create_key(budget=8999)
    with shared_server.connect(key) as gateway:
        with pytest.raises(BudgetSpent) as error:
            gateway.model("linear").labels(images)
        assert error.value.code == "request_exceeds_budget"
        images[8000, 0, 0, 0] = -2
        with pytest.raises(InvalidInput, match="image 8000"):
            gateway.model("linear").labels(images[:8999])
    assert shared_server.get_spent_queries(key) == 0


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda model: model.labels((IMAGES * 255).astype(int)), "invalid_image_dtype"),
        (lambda model: model.labels(IMAGES * 255), "pixels_out_of_range"),
        (lambda model: model.labels(IMAGES[0]), "image_shape_mismatch"),
        (lambda model: model.gradient(IMAGES), "labels_or_cotangents_required"),
        (lambda model: model.gradient(IMAGES, [0.5] * 4), "invalid_dtype"),
        (lambda model: model.gradient(IMAGES, [0] * 4, loss="margn"), "unknown_loss"),
    ],
)
def test_invalid_arguments_are_rejected_with_their_code(shared_server, call, code):
    with shared_server.connect() as gateway, pytest.raises(InvalidInput) as error:
        call(gateway.model("linear"))
    assert error.value.code == code


def test_run_attack_accepts_numpy_scalars_and_rejects_invalid_options(shared_server, write_toy_data, tmp_path):
    options = {"model": "linear", "data": write_toy_data(IMAGES), "out": tmp_path / "out"}
    scalars = {"eps": np.float32(0.3), "limit": np.int64(2), "seed": np.int64(1), "steps": np.int64(3)}
    invalid_options = {
        "data_not_a_path": {"data": IMAGES},
        "unknown_option": {"epsilon": 1},
        "count_out_of_range": {"limit": 2.5},
    }
    with shared_server.connect() as gateway:
        rows = run_attack(gateway, "bim", **options, **scalars, surrogates="saturated")
        assert [(row["success"], row["surrogate_queries"]) for row in rows] == [(True, 3)] * 2
        for code, overrides in invalid_options.items():
            with pytest.raises(InvalidInput) as error:
                run_attack(gateway, "bim", **options | overrides)
            assert error.value.code == code


def test_errors_arrive_as_their_own_types(shared_server):
    with pytest.raises(BadKey):
        shared_server.connect("zg_wrong")
    with shared_server.connect(shared_server.create_key(access="label")) as gateway, pytest.raises(AccessDenied):
        gateway.model("linear").scores(IMAGES)
    with socket.socket() as closed_port, pytest.raises(Unavailable) as error:
        closed_port.bind(("127.0.0.1", 0))
        connect(f"127.0.0.1:{closed_port.getsockname()[1]}", "zg_any", patience=0.2)
    assert error.value.code == "gateway_unreachable"


def test_as_torch_differentiates_and_is_charged_for_both_passes(shared_server):
    key, images = shared_server.create_key(), torch.tensor(IMAGES, requires_grad=True)
    with shared_server.connect(key) as gateway:
        gateway.model("linear").as_torch()(images).square().sum().backward()
    np.testing.assert_allclose(
        images.grad.flatten(1), 2 * toys.compute_logits(IMAGES) @ toys.make_weights().T, atol=1e-3
    )
    assert shared_server.get_spent_queries(key) == 8


def test_as_torch_uses_the_same_draw_in_both_passes(shared_server):
    """The draw moves pixels, so the gradient of a linear model predicts its own logit only if both passes share it."""
    shared_server.add_model("shuffled", "zoo:linear", "resize-pad:smallest=0.5")
    images = torch.tensor(IMAGES, requires_grad=True)
    with shared_server.connect() as gateway:
        module = gateway.model("shuffled").as_torch()
        logit = module(images)[:, 0]
        logit.sum().backward()
        assert not torch.equal(module(images)[:, 0], logit)
    predicted = (images.grad * images).sum(dim=(1, 2, 3)) - 0.5 * toys.make_weights()[:, 0].sum()
    np.testing.assert_allclose(predicted.detach(), logit.detach(), atol=1e-3)


@pytest.mark.timeout(30)
def test_a_connection_closes_after_a_ctrl_c_inside_grpc(shared_server, monkeypatch):
    def raise_interrupt(state):
        raise KeyboardInterrupt

    monkeypatch.setenv("ZOOGATE_SHARED_MEMORY", "0")
    monkeypatch.setattr("attack_client.remote.backends.gateway.streams._MAX_PAYLOAD_BYTES", 0)  # Use a unary call.
    with pytest.raises(KeyboardInterrupt), shared_server.connect() as gateway:
        monkeypatch.setattr("grpc._channel._run_channel_spin_thread", raise_interrupt)
        gateway.model("linear").start_labels(IMAGES)
