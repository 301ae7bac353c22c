"""Architectures by name, and configurations that are rejected before training starts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from model_training.config import TrainingConfig
from model_training.networks import parse_architecture
from model_training.training import train_and_export
from tests.support import toys
from zoogate.errors import InvalidInput
from zoogate.model_card import ModelCard


@pytest.fixture
def config(write_toy_data, tmp_path):
    data_path = write_toy_data(toys.make_images(40), np.arange(40) % 4)
    return TrainingConfig("natural", [data_path], "small-cnn", tmp_path / "model.onnx", epochs=1, size=8)


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"recipe": "trade"}, "Did you mean 'trades'"),
        ({"architecture": "resnet18"}, "write timm:resnet18"),
        ({"architecture": "timm:resnet1"}, "Did you mean"),
        ({"recipe": "convex", "architecture": "resnet8"}, "Use --arch small-cnn"),
        ({"recipe": "adp", "settings": {"members": 4}}, "--set members=N"),
        ({"recipe": "pgd-at", "settings": {"eps": 8}}, "eps must be"),
        ({"sources": ["a.onnx"]}, "use ens-at"),
        ({"limit": 2}, "a larger --limit"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
    ],
)
def test_an_invalid_config_gives_a_hint_and_writes_nothing(config, changes, expected_text):
    with pytest.raises(InvalidInput, match=expected_text):
        train_and_export(replace(config, **changes))
    assert not list(config.output_path.parent.glob("model.*"))


def test_a_file_without_a_checkpoint_is_not_overwritten(config):
    config.output_path.write_text("unrelated")
    with pytest.raises(InvalidInput) as raised:
        train_and_export(config)
    assert raised.value.code == "output_exists"
    assert config.output_path.read_text() == "unrelated"


@pytest.mark.parametrize(
    ("name", "millions"), [("resnet20", 0.27), ("resnet56", 0.86), ("wrn-28-10", 36.5), ("timm:resnet18", 11.2)]
)
def test_an_architecture_has_its_published_parameter_count(name, millions):
    with torch.device("meta"):
        network = parse_architecture(name).build(ModelCard((3, 32, 32), 10))
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)
