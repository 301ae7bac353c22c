"""Checkpoints are matched by their tensors, in the current and the legacy format, and never run code."""

import argparse
import io
import os
import struct
import tarfile
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.checkpoint import read_checkpoint
from model_server.zoo.sources.weights import count_classes, load_weights
from zoogate.errors import InvalidInput


def create_model(block_count=1):
    features = nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(block_count)))
    return nn.Sequential(OrderedDict(features=features, fc1=nn.Linear(3, 5)))


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save_checkpoint(request, tmp_path):
    def save_content(content):
        torch.save(content, tmp_path / "weights.pt", _use_new_zipfile_serialization=request.param)
        return tmp_path / "weights.pt"

    return save_content


def load_model(path, model=None, **options):
    model = create_model() if model is None else model
    load_weights(model, read_checkpoint(path), ImportOptions(weights=path, **options))
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": add_prefix("backbone.", state)},
        lambda state: {"run": {"best": add_prefix("module.encoder._orig_mod.", state)}, "step": torch.tensor(3)},
        lambda state: {name.replace("features.", "features.module."): tensor for name, tensor in state.items()},
        lambda state: {"state_dict": state | {"criterion.weight": torch.ones(5), "aux.weight": torch.ones(5, 3)}},
        lambda state: add_prefix("model.", state) | add_prefix("attacker.model.", state),
        lambda state: [state, {"losses": np.ones(3), "best": np.float32(1), "args": argparse.Namespace(rate=1)}],
        lambda state: {name: tensor for name, tensor in state.items() if "num_batches" not in name},
    ],
)
def test_weights_are_found_by_suffix_and_shape(save_checkpoint, wrap):
    state = create_model().state_dict()
    torch.testing.assert_close(load_model(save_checkpoint(wrap(state))).state_dict(), state)


def test_a_wrapper_loads_the_weights_of_its_inner_model(save_checkpoint):
    state, wrapper = create_model().state_dict(), nn.Sequential(OrderedDict(inner=create_model()))
    wrapper.register_buffer("mean", torch.full((3,), 0.5))
    load_model(save_checkpoint(state), wrapper)
    torch.testing.assert_close(wrapper.inner.state_dict(), state)


@pytest.mark.parametrize(
    ("combine", "keys"),
    [
        (lambda first, second: {"state_dict": first, "state_dict_ema": second}, ("state_dict", "state_dict_ema")),
        (lambda first, second: first | add_prefix("ema.module.", second), (".", "ema")),
        (lambda *states: {"net": add_prefix("a.", states[0]) | add_prefix("b.", states[1])}, ("net.a", "net.b")),
    ],
)
def test_the_user_selects_among_several_sets_of_weights(save_checkpoint, combine, keys):
    states = create_model().state_dict(), create_model().state_dict()
    path = save_checkpoint(combine(*states))
    with pytest.raises(InvalidInput) as raised:
        load_model(path)
    assert raised.value.code == "ambiguous_weights"
    assert raised.value.hint == f"Pass --weights-key {keys[0]} or --weights-key {keys[1]}."
    for key, state in zip(keys, states, strict=True):
        torch.testing.assert_close(load_model(path, weights_key=key).state_dict(), state)
    with pytest.raises(InvalidInput) as raised:
        load_model(path, weights_key="absent")
    assert raised.value.code == "unknown_weights_key"


@pytest.mark.parametrize(
    ("create_state", "code", "detail"),
    [
        (lambda: create_model(block_count=2).state_dict(), "unexpected_weights", "features.1.0"),
        (lambda: create_model().state_dict() | {"fc2.weight": torch.ones(2, 5)}, "unexpected_weights", "fc2.weight"),
        (lambda: create_model().state_dict() | {"fc1.extra": torch.ones(2)}, "unexpected_weights", "fc1.extra"),
        (
            lambda: create_model().state_dict() | {"fc1.bias": torch.ones(9)},
            "weight_shape_mismatch",
            r"fc1.bias is \[9\] in the file and \[5\]",
        ),
        (lambda: {"fc1.bias": torch.ones(5)}, "missing_weights", "features.0.0.weight"),
        (lambda: create_model().state_dict() | {"note": Fraction(1, 3)}, "unsafe_model_file", "Fraction"),
        (lambda: [1, 2], "invalid_model_file", "no named tensors"),
        (
            lambda: create_model().state_dict() | {"input.mean": torch.ones(3) / 2, "input.std": torch.ones(3) / 4},
            "unused_normalization",
            "input.mean = 0.5,0.5,0.5.*--mean and --std",
        ),
    ],
)
def test_a_checkpoint_that_does_not_match_the_model_is_rejected(save_checkpoint, create_state, code, detail):
    with pytest.raises(InvalidInput, match=detail) as raised:
        load_model(save_checkpoint(create_state()))
    assert raised.value.code == code


def test_safetensors_are_recognized_without_a_file_extension(tmp_path):
    state = create_model().state_dict()
    safetensors.torch.save_file(state, tmp_path / "weights")
    torch.testing.assert_close(load_model(tmp_path / "weights").state_dict(), state)


def test_the_class_count_comes_from_the_selected_weights(save_checkpoint):
    path = save_checkpoint({"a": {"fc.weight": torch.ones(4, 2)}, "b": {"module.fc.weight": torch.ones(7, 2)}})
    assert count_classes(read_checkpoint(path), "fc.weight", ImportOptions(weights=path, weights_key="b")) == 7


def test_views_and_element_types_are_preserved(save_checkpoint):
    base = torch.arange(24.0).reshape(4, 6)
    state = {"view": base.T[1:, 2:], "base": nn.Parameter(base), "half": base.half(), "empty": torch.zeros(0)}
    torch.testing.assert_close(read_checkpoint(save_checkpoint(state)), state)


def test_the_tar_format_is_read_as_torch_reads_it(tmp_path):
    members = {
        # One storage of 6 floats under key 1, and no views.
        "storages": b"I1\n.(I1\nVcpu\nctorch\nFloatStorage\nt." + struct.pack("<q6f", 6, *range(6)) + b"].",
        # One tensor under key 2, with shape (2, 2), strides (1, 2) and offset 1.
        "tensors": b"I1\n.(I2\nI1\nctorch\nFloatTensor\nt." + struct.pack("<6q", 2, 2, 2, 1, 2, 1),
        "pickle": b"}Vweight\nctorch.nn.parameter\nParameter\n(V2\nQtRs.",
    }
    with tarfile.open(tmp_path / "weights.pth", "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    expected = torch.tensor([[1.0, 3.0], [2.0, 4.0]])
    assert torch.equal(torch.load(tmp_path / "weights.pth", weights_only=False)["weight"], expected)
    assert torch.equal(read_checkpoint(tmp_path / "weights.pth")["weight"], expected)


def test_a_checkpoint_never_runs_code(save_checkpoint, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    with pytest.raises(InvalidInput, match="mkdir") as raised:
        read_checkpoint(save_checkpoint({"weight": torch.ones(1), "note": CreatesDirectory()}))
    assert raised.value.code == "unsafe_model_file"
    assert not (tmp_path / "marker").exists()


def test_a_truncated_checkpoint_is_rejected(save_checkpoint):
    path = save_checkpoint(create_model().state_dict())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InvalidInput) as raised:
        read_checkpoint(path)
    assert raised.value.code == "invalid_model_file"
