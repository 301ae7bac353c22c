"""The zoo, ledger, export and training checkpoint that commit eaab81f wrote, opened by the current code."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from attack_client import BadKey, connect
from tests.released import inputs
from tests.support import toys
from tests.support.commands import run_command


def read_usage(*options):
    return json.loads(run_command("model-server", "audit", "usage", "--json", *options).stdout)


def test_ledger_verifies_and_gives_the_same_usage_and_export(released_files):
    export = Path("export.jsonl").read_text()
    public_key = json.loads(export.partition("\n")[0])["public_key"]
    assert public_key in run_command("model-server", "audit", "verify").stdout
    assert public_key in run_command("model-server", "audit", "verify", "--export=export.jsonl").stdout
    assert read_usage() == json.loads(Path("usage.json").read_text())
    assert run_command("model-server", "audit", "export", inputs.MAIN_KEY).stdout == export


def test_edited_ledger_fails_verification(released_files):
    with closing(sqlite3.connect("home/ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE entries SET count = count + 1 WHERE request_id = 'fixed-scores'")
    assert inputs.MAIN_KEY in run_command("model-server", "audit", "verify", expected_status=1).stderr


def test_home_restores_as_a_backup(released_files):
    """A backup has the format of a home."""
    run_command("model-server", "restore", "home", "--home=restored")
    assert read_usage("--home=restored") == json.loads(Path("usage.json").read_text())
    assert run_command("model-server", "list", "--home=restored").stdout == run_command("model-server", "list").stdout


def test_revoked_key_stays_revoked(server_environment, tokens):
    with pytest.raises(BadKey, match="revoked"):
        connect(key=tokens["revoked"])


def test_retry_of_a_released_request_is_not_charged_again(server_environment, released_server, tokens):
    with connect() as gateway:
        remaining = gateway.usage().remaining
        labels, _, _ = inputs.send_fixed_requests(released_server.endpoint, tokens[inputs.MAIN_KEY])
        assert gateway.usage().remaining == remaining
    assert list(labels.labels) == [toys.compute_logits(np.arange(192)[None] / 255).argmax()]


def test_stored_pipelines_are_served(server_environment):
    images = toys.make_images(3)
    logits = toys.compute_logits(images)
    with connect() as gateway:
        scores = {name: gateway.model(name).scores(images) for name in inputs.MODELS}
    np.testing.assert_allclose(scores["linear"], logits, atol=1e-5)
    np.testing.assert_allclose(scores["refusing"], logits, atol=1e-5)
    np.testing.assert_allclose(scores["quantized"], toys.compute_logits(np.round(images * 127) / 127), atol=1e-5)
    assert 1e-4 < np.abs(scores["noisy"] - logits).max() < 0.1
    members = torch.tensor(np.stack([scores[name] for name in ("linear", "convolutional", "quantized")]))
    np.testing.assert_allclose(scores["ensemble"], members.softmax(dim=2).mean(dim=0).log(), atol=1e-4)
    assert all(value.shape == (3, 4) and np.isfinite(value).all() for value in scores.values())


@pytest.mark.usefixtures("reuse_onnx_registry")
def test_training_resumes_from_the_checkpoint(released_files):
    before = torch.load("trained.checkpoint")["parts"]["natural"]
    output = run_command("model-train", *inputs.TRAINING, "--out=trained.onnx").stderr
    after = torch.load("trained.checkpoint")["parts"]["natural"]
    assert "epoch 2/2" in output and "epoch 1/2" not in output
    assert (before["epoch"], after["epoch"]) == (1, 2)
    assert Path("trained.onnx").exists()
    # A new initialization differs from the stored filters by more than 0.1.
    filters = [name for name, value in before["network"].items() if value.ndim == 4]
    largest_change = max((after["network"][name] - before["network"][name]).abs().max() for name in filters)
    assert 0 < largest_change < 0.05
