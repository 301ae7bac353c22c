"""Output policies through a real server, as the client's API, attacks and suites see them."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import softmax

from attack_client import AccessDenied, run_attack
from tests.support import toys
from tests.support.deployment import RawClient, build_query, read_results
from tests.support.gateway import RawSharedMemoryClient, run_client_command
from zoogate.output_policy import OutputPolicy
from zoogate.tensors import unpack_tensor
from zoogate.v1 import gateway_pb2 as pb

SUITE = """
threats = [{ norm = "linf", eps = 0.05 }]
attacks = [{ name = "square", queries = 20 }, { name = "rays", queries = 20 }]
"""


def test_shared_memory_carries_nothing_beyond_the_policy(shared_server):
    images = toys.make_images(8)
    grpc_client = RawClient(shared_server.endpoint, shared_server.create_key(output_policy=OutputPolicy(1, 2)))
    client = RawSharedMemoryClient(grpc_client)
    _, reply = client.call_rpc("Scores", build_query("linear", images))
    probabilities = np.exp(unpack_tensor(pb.ScoresResponse.FromString(reply).logits, "logits"))
    expected = softmax(toys.compute_logits(images), axis=1).max(axis=1).round(2)
    np.testing.assert_allclose(probabilities.sum(axis=1), expected, atol=1e-6)
    assert np.count_nonzero(probabilities) == len(images)
    assert not any(client.response_buffer)
    client.close()


@pytest.mark.parametrize(
    ("attack", "options", "code"),
    [
        ("square", {}, "attack_needs_all_logits"),
        ("pgd", {}, "attack_needs_all_logits"),
        ("hopskipjump", {"target": "least-likely"}, "target_requires_scores"),
    ],
)
def test_what_needs_every_logit_is_refused(shared_server, write_toy_data, tmp_path, attack, options, code):
    key = shared_server.create_key(output_policy=OutputPolicy(2))
    data = write_toy_data(toys.make_images(2))
    with shared_server.connect(key) as gateway, pytest.raises(AccessDenied) as raised:
        run_attack(gateway, attack, model="linear", data=data, out=tmp_path / "run", eps=0.05, **options)
    assert raised.value.code == code
    assert options or "auto-score" in raised.value.hint
    assert shared_server.get_spent_queries(key) == 0


@pytest.mark.usefixtures("skip_report")
def test_a_suite_compares_policies_of_one_model(shared_server, write_suite, tmp_path):
    onnx.save(toys.build_linear_model(), tmp_path / "linear.onnx")
    models = """models = [
        { name = "full", source = "linear.onnx", expose = "scores" },
        { name = "top1", source = "zoo:full", top-k = 1, decimals = 0 },
    ]"""
    run_client_command(shared_server, "", *write_suite(models + SUITE, images=4), "--local")
    cells = {(row["model"], row["attack"]) for row in read_results(tmp_path / "out")}
    assert cells >= {("full", "square"), ("full", "rays"), ("top1", "rays")}
    assert ("top1", "square") not in cells
    assert "top-1, 0 decimals" in json.dumps(json.loads((tmp_path / "out" / "study.json").read_text()))


def test_a_suite_rejects_a_served_model_with_another_policy(shared_server, write_suite):
    key = shared_server.create_key(output_policy=OutputPolicy(3))
    arguments = write_suite('models = [{ name = "linear", top_k = 2 }]' + SUITE)
    assert run_client_command(shared_server, key, *arguments, expected_status=2).error.code == "output_policy_mismatch"
