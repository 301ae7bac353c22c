"""Attacks and defenses written against the docs of commit eaab81f, installed through entry points."""

import os
import shutil
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest

from attack_client import run_attack
from attack_client.attacks.gradient import fmn
from attack_client.engine.gradient_contract import GradientTask
from tests.support import toys
from tests.support.commands import run_command

ENTRY_POINTS = """\
[zoogate.attacks]
pixel-climb = my_attack:ATTACK

[zoogate.defenses]
median = my_defense:DEFENSE
shift-logits = my_stochastic_defense:DEFENSE
"""


@pytest.fixture
def installed_plugins(tmp_path, monkeypatch):
    """Install `plugins/` with the metadata that pip would write, for this process and its children."""
    site_directory = shutil.copytree(Path(__file__).parent / "plugins", tmp_path / "site")
    metadata_directory = site_directory / "plugins-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)


def test_attack_plugin_runs(installed_plugins, shared_server, write_toy_data, tmp_path):
    options = {
        "data": write_toy_data(toys.make_images(3)),
        "out": tmp_path / "out",
        "eps": 0.1,
        "settings": {"pixels": 4},
    }
    with shared_server.connect() as gateway:
        rows = run_attack(gateway, "pixel-climb", model="linear", **options)
    assert [row["status"] for row in rows] == ["broken"] * 3


def test_defense_plugins_are_served(installed_plugins, isolated_server):
    for name, defense in (("filtered", "median:size=3"), ("shifted", "shift-logits")):
        options = [f"--defense={defense}", "--expose=gradient", f"--home={isolated_server.home.path}"]
        run_command("model-server", "add", name, "zoo:linear", *options)
    uniform_images = np.full((100, *toys.SHAPE), 0.25, np.float32)
    speckled_image = uniform_images[:1].copy()
    speckled_image[0, :, 4, 4] = 1
    with isolated_server.start().connect() as gateway:
        logits, gradient = gateway.model("filtered").gradient(speckled_image, cotangents=np.eye(1, 4))
        shifts = gateway.model("shifted").scores(uniform_images) - toys.compute_logits(uniform_images)
    np.testing.assert_allclose(logits, toys.compute_logits(uniform_images[:1]), atol=1e-4)
    np.testing.assert_allclose(gradient.ravel(), toys.make_weights()[:, 0], atol=1e-6)
    assert shifts[:, 0].min() < -0.5 and shifts[:, 0].max() > 0.5
    assert -1e-4 < shifts[:, 1].min() < 0.25 and 0.75 < shifts[:, 1].max() < 1 + 1e-4
    np.testing.assert_allclose(shifts[:, 2:], 0, atol=1e-4)


def test_gradient_attack_is_a_function_of_a_gradient_task():
    assert get_type_hints(fmn.fmn)["task"] is GradientTask
