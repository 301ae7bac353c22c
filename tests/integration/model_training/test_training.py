"""Training end to end: from labelled images to a served model."""

import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from model_training.config import TrainingConfig
from model_training.recipes import RECIPES
from model_training.training import train_and_export
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results
from zoogate.errors import InvalidInput

pytestmark = pytest.mark.usefixtures("reuse_onnx_registry")

LABELS = np.arange(160) % 4
# Each class has its own tint, which is invariant to translation and flipping.
IMAGES = (toys.make_images(160) / 3 + 0.6 * np.eye(4, 3)[LABELS][..., None, None]).astype(np.float32)
FAST_SETTINGS = {name: {"steps": 2} for name in ("alp", "feature-denoising", "trades")} | {
    "convex": {"projections": 15}
}


@pytest.fixture
def config(write_toy_data, tmp_path):
    data_path = write_toy_data(IMAGES, LABELS)
    return TrainingConfig("natural", [data_path], "small-cnn", tmp_path / "model.onnx", epochs=4, batch_size=16, size=8)


@pytest.fixture
def single_thread():
    """Match the thread count of a child process, since it affects the order of summation."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


# ens-at and deep-defense also train `natural`, and the next test trains `pgd-at`.
@pytest.mark.parametrize("recipe", sorted(set(RECIPES.list_names()) - {"natural", "pgd-at"}))
@pytest.mark.default_cases("trades", "rse")
def test_a_recipe_learns_and_its_model_is_served_with_the_printed_options(shared_server, config, recipe):
    summary = train_and_export(replace(config, recipe=recipe, settings=FAST_SETTINGS.get(recipe, {})))
    name = shared_server.add_model(f"trained-{recipe}", config.output_path, *re.findall(r"--defense=(\S+)", summary))
    with shared_server.connect() as gateway:
        model = gateway.model(name)
        assert (model.labels(IMAGES[:40]) == LABELS[:40]).mean() > 0.9
        assert model.description.training.startswith(recipe)
        assert model.description.random == (recipe in ("rse", "gaussian"))
    with shared_server.connect(shared_server.create_key(access="scores")) as gateway:
        description = gateway.model(name).description
        assert (description.training, description.parameters) == ("", 0)
    assert ("Certified by the exact bound" in summary) == (recipe == "convex")


def test_a_killed_run_resumes_to_the_same_weights(isolated_server, config, single_thread):
    output_path = isolated_server.directory / "killed.onnx"
    arguments = ["pgd-at", f"--data={config.data_paths[0]}", f"--out={output_path}", "--arch=resnet8", "--epochs=4"]
    arguments += ["--size=8", "--batch=16", "--set=steps=1"]
    process = isolated_server.spawn_program("model-train", *arguments)
    assert any("epoch 1/4: loss" in line and "robust" in line for line in process.stderr)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert re.search(r"resuming after epoch [123] of 4", run_command("model-train", *arguments).stderr)

    config = replace(config, recipe="pgd-at", architecture="resnet8", settings={"steps": 1})
    with patch("model_training.training._export_network"):  # Only its checkpoint is compared.
        train_and_export(config)
    resumed, uninterrupted = (
        torch.load(path)["parts"]["pgd-at"]["network"]
        for path in (output_path.with_suffix(".checkpoint"), config.checkpoint_path)
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    with pytest.raises(InvalidInput) as raised:
        train_and_export(replace(config, seed=1))
    assert raised.value.code == "checkpoint_mismatch"


@pytest.mark.slow
def test_the_dong_example_trains_its_models_and_runs_its_suite(config, tmp_path):
    script = Path(__file__).parents[3] / "examples/dong_cifar10.py"
    data_path = config.data_paths[0]
    arguments = [f"--train={data_path}", f"--test={data_path}", f"--out={tmp_path}/out", "--tiny"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    rows = read_results(tmp_path / "out/study")
    assert len({row["model"] for row in rows}) == 8
    assert "unfinished" not in {row["status"] for row in rows}
    assert "trades eps=0.031" in (tmp_path / "out/study/report.html").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", RECIPES.list_names())
def test_a_recipe_trains_on_cuda(config, recipe):
    assert "100.0% clean" in train_and_export(replace(config, recipe=recipe, device="cuda", epochs=8))
