"""Defenses behind the gateway: their gradients, their randomness, and what each key learns."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from model_server.defenses import DEFENSES
from tests.support import toys
from tests.support.deployment import build_query
from zoogate.errors import InvalidInput
from zoogate.losses import Loss

IMAGES, LABELS, SEEDS = toys.make_images(4), np.array([0, 1, 2, 3]), [11, 12, 13, 14]
DIFFERENTIABLE_STACKS = ["noise", "resize-pad", "randmix:passes=3", "rse:passes=3", "noise resize-pad rse:passes=2"]
STOCHASTIC_STACKS = [*DIFFERENTIABLE_STACKS, "smooth:passes=9"]


@pytest.fixture(scope="module")
def open_defended_model(shared_server):
    """A function that returns `base` behind the defenses of `stack`, and adds it to the zoo on first use."""
    with shared_server.connect() as gateway:

        def open_model(stack, base="convolutional"):
            name = re.sub(r"\W", "-", f"{base}-{stack}")
            if name not in shared_server.zoo.list_names():
                shared_server.add_model(name, f"zoo:{base}", *stack.split())
            return gateway.model(name)

        yield open_model


@pytest.mark.parametrize("stack", DIFFERENTIABLE_STACKS)
def test_under_one_draw_both_engines_agree_and_the_gradient_matches_finite_differences(open_defended_model, stack):
    model = open_defended_model(stack)
    logits, gradient = model.gradient(IMAGES, LABELS, loss="log-odds", seeds=SEEDS)
    np.testing.assert_allclose(logits, model.scores(IMAGES, seeds=SEEDS), atol=1e-4)
    step = 3e-4 * np.sign(gradient)
    upper_loss, lower_loss = (
        Loss.LOG_ODDS(model.scores(IMAGES + side * step, seeds=SEEDS), LABELS) for side in (1, -1)
    )
    np.testing.assert_allclose((gradient * step).sum(axis=(1, 2, 3)), (upper_loss - lower_loss) / 2, rtol=0.01)


@pytest.mark.parametrize("defense", ["jpeg", "bit-depth", "aaa"])
def test_a_bpda_approximation_gives_the_gradient_of_the_base(open_defended_model, defense):
    model, weights = open_defended_model(defense, "linear"), np.eye(4)
    logits, gradient = model.gradient(IMAGES, cotangents=weights)
    np.testing.assert_allclose(gradient.reshape(4, -1), toys.make_weights().T, atol=1e-6)
    np.testing.assert_allclose(logits, model.scores(IMAGES), atol=1e-4)
    assert not np.allclose(logits, toys.compute_logits(IMAGES), atol=1e-2)
    assert [text.partition(":")[0] for text in model.description.stand_ins] == [defense]


def test_the_gradient_of_smooth_is_that_of_the_mean_softmax(open_defended_model):
    smooth = open_defended_model("smooth:sigma=0,passes=2", "linear").gradient(
        IMAGES, LABELS, loss="margin", seeds=SEEDS
    )
    scores = toys.compute_logits(IMAGES)
    runner_up_classes = np.where(np.eye(4, dtype=bool), -np.inf, scores).argmax(axis=1)
    np.testing.assert_allclose(
        smooth.gradient.reshape(4, -1), toys.make_weights().T[runner_up_classes] - toys.make_weights().T, atol=1e-4
    )


def test_eot_averages_independent_draws(open_defended_model):
    model, images = open_defended_model("noise:sigma=0.1", "linear"), IMAGES[:1].repeat(400, axis=0)
    deviation = 0.1 * np.linalg.norm(toys.make_weights(), axis=0)
    for draws in (1, 25):
        errors = model.gradient(images, [0] * 400, draws=draws).logits - toys.compute_logits(images)
        np.testing.assert_allclose(np.sqrt((errors**2).mean(axis=0)), deviation / draws**0.5, rtol=0.2)


@pytest.mark.parametrize(("input_sigma", "sigma"), [(0.2, 0), (0, 0.1)])
def test_rse_adds_its_noise_before_each_convolution(shared_server, open_defended_model, input_sigma, sigma):
    """The first convolution triples and the second doubles, so the size of the noise shows where it was added."""
    if "scaling" not in shared_server.zoo.list_names():
        body = "a = Conv(x, K1)\n b = Relu(a)\n changed = Conv(b, K2)\n SCORE(changed) y = Identity(z)"
        shared_server.add_model(
            "scaling", toys.build_model(body, K1=3 * np.eye(3)[..., None, None], K2=2 * np.eye(3)[..., None, None])
        )
    model = open_defended_model(f"rse:input_sigma={input_sigma},sigma={sigma},passes=4", "scaling")
    deviation = model.scores(np.ones((1500, *toys.SHAPE), np.float32)).std(axis=0)
    expected = (6 * input_sigma + 2 * sigma) * np.linalg.norm(toys.make_weights(), axis=0) / 2
    np.testing.assert_allclose(deviation, expected, rtol=0.1)


def test_an_ensemble_averages_probabilities(shared_server, open_defended_model):
    members = [open_defended_model("bit-depth:bits=1", "linear"), open_defended_model("jpeg")]
    ensemble = open_defended_model("", ",".join(member.description.name for member in members))
    mean = np.mean([softmax(member.scores(IMAGES), axis=1) for member in members], axis=0)
    np.testing.assert_allclose(softmax(ensemble.scores(IMAGES), axis=1), mean, atol=1e-5)
    assert len(ensemble.description.stand_ins) == 2


def test_defenses_act_in_the_order_given(open_defended_model):
    def count_distinct_scores(stack):
        return len(
            np.unique(open_defended_model(stack, "linear").scores(np.full((5, *toys.SHAPE), 0.9)).round(3), axis=0)
        )

    assert (
        count_distinct_scores("noise:sigma=0.01 bit-depth:bits=1"),
        count_distinct_scores("bit-depth:bits=1 noise:sigma=0.01"),
    ) == (1, 5)


@pytest.mark.parametrize("stack", STOCHASTIC_STACKS)
def test_a_seed_fixes_an_images_draw_whatever_its_batch(open_defended_model, stack):
    model = open_defended_model(stack)
    single_image_logits = model.scores(IMAGES[2:3], seeds=SEEDS[2:3])
    np.testing.assert_allclose(model.scores(IMAGES, seeds=SEEDS)[2:3], single_image_logits, atol=1e-5)


@pytest.mark.parametrize(
    "stack", [stack for stack in STOCHASTIC_STACKS if stack != "resize-pad"]
)  # It has four draws at 8×8.
def test_a_scores_key_can_neither_fix_nor_reuse_a_draw(shared_server, open_defended_model, stack):
    name, duplicate_images = open_defended_model(stack).description.name, IMAGES[:1].repeat(2, axis=0)
    key = shared_server.create_key(access="scores")
    client = shared_server.create_raw_client(key)
    other_client = shared_server.create_raw_client(shared_server.create_key(access="scores"))
    for method in ("Labels", "Scores"):
        assert client.get_rejection(method, build_query(name, duplicate_images, seeds=[1, 1]))[0] == "PERMISSION_DENIED"

    def query_rows(caller, request_id):
        data = caller.call_rpc("Scores", build_query(name, duplicate_images, request_id=request_id)).logits.data
        return [data[:16], data[16:]]

    first = query_rows(client, "a")
    assert query_rows(client, "a") == first  # An idempotent retry gets no new sample.
    assert len({*first, *query_rows(client, "b"), *query_rows(other_client, "a")}) == 6
    assert (
        client.get_rejection("Scores", build_query(name, duplicate_images + 1e-3, request_id="a"))[0]
        == "ALREADY_EXISTS"
    )
    assert shared_server.get_spent_queries(key) == 4


def test_a_retry_gets_the_same_draw_after_a_restart_and_another_on_a_different_server(isolated_server, shared_server):
    isolated_server.add_model("noisy", "zoo:linear", "noise:sigma=0.02", expose="scores")
    key, request = isolated_server.create_key(), build_query("noisy", IMAGES)
    before = isolated_server.start().create_raw_client(key).call_rpc("Scores", request).logits
    isolated_server.stop()
    assert isolated_server.start().create_raw_client(key).call_rpc("Scores", request).logits == before
    arguments = ["keys", "create", key.name, "--budget=9", "--access=scores"]
    same_name_key = shared_server.run_server_cli(*arguments, in_process=True).stdout.strip()
    assert shared_server.create_raw_client(same_name_key).call_rpc("Scores", request).logits != before


@pytest.mark.parametrize(
    ("source", "stack", "code"),
    [
        ("linear", "jpg", "unknown_defense"),
        ("linear", "jpeg:quality=0", "invalid_setting"),
        ("linear", "jpeg:qualty=5", "unknown_setting"),
        ("linear", "noise:sigma=-1", "invalid_setting"),
        ("linear", "rse", "no_convolution"),
        ("convolutional", "rse:passes=2 rse:passes=2", "conflicting_defenses"),
        ("linear", "smooth smooth", "too_many_passes"),
        ("linear,two-classes", "", "ensemble_mismatch"),
    ],
)
def test_an_invalid_stack_is_rejected_and_leaves_the_zoo_unchanged(shared_server, source, stack, code):
    before = sorted(shared_server.home.zoo_directory.rglob("*"))
    with pytest.raises(InvalidInput) as raised:
        shared_server.add_model("rejected", f"zoo:{source}", *stack.split())
    assert raised.value.code == code
    assert sorted(shared_server.home.zoo_directory.rglob("*")) == before


def test_the_documented_third_party_defense_is_listed_and_served(isolated_server, install_plugin, monkeypatch):
    isolated_server.environment = install_plugin(Path("docs/defenses.md"))
    monkeypatch.syspath_prepend(isolated_server.environment["PYTHONPATH"].split(os.pathsep)[0])
    listing = isolated_server.run_server_cli("defenses", in_process=True).stdout
    assert all(f"{name}: " in listing for name in [*DEFENSES.list_names(), "median"])
    isolated_server.add_model("filtered", "zoo:linear", "median:size=3")
    image = np.full((1, *toys.SHAPE), 0.25, np.float32)
    image[0, :, 4, 4] = 1
    with isolated_server.start().connect() as gateway:
        output = gateway.model("filtered").gradient(image, cotangents=np.eye(1, 4))
    np.testing.assert_allclose(output.logits, toys.compute_logits(np.full_like(image, 0.25)), atol=1e-4)
    np.testing.assert_allclose(output.gradient.ravel(), toys.make_weights()[:, 0], atol=1e-6)
