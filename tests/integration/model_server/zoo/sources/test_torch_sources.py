"""Models given as Python code with a checkpoint, or as a .pt2 file."""

import fractions
import os
import runpy
import subprocess
import sys
import zipfile
from io import BytesIO

import numpy as np
import pytest
import torch

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model
from zoogate.errors import InvalidInput

pytestmark = pytest.mark.usefixtures("reuse_onnx_registry")

MODULE_SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(256, 5)

    def forward(self, x):
        return self.head(self.body(x).reshape(-1, 256))

class DictOutput(Net):
    def forward(self, x):
        print("debug output")
        return {"features": x.flatten(1), "probabilities": super().forward(x).softmax(1)}

class FixedBatch(Net):
    def forward(self, x):
        return self.head(self.body(x).reshape(1, -1))

class InPlaceCudaDouble(Net):
    def __init__(self):
        super().__init__()
        self.double().cuda()

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        x -= 0.5
        return super().forward((x + 0.5).to("cuda", torch.float64).double())

class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.mean() > 0.5 else -x)

class Noisy(Net):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))

def build_segmenter():
    return nn.Conv2d(3, 5, 1)
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    """A model whose code is `nets.py`, and whose weights are `net.pt`, both in the working directory."""
    (tmp_path / "nets.py").write_text(MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(5)
    model = runpy.run_path("nets.py")["Net"]().eval()
    torch.save(model.state_dict(), "net.pt")
    yield model
    sys.modules.pop("nets", None)


def assert_equal_logits(canonical, model, preprocess=lambda images: images):
    images = torch.rand(5, 3, 32, 32)
    (logits,) = open_session(canonical.graph).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, model(preprocess(images)).detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["Net", "DictOutput", "FixedBatch", "InPlaceCudaDouble"])
def test_python_models_give_their_logits(net, tmp_path, capfd, name):
    canonical = import_model(
        f"python:nets:{name}", ImportOptions(weights=tmp_path / "net.pt", mean=(0.5,), std=(0.25,))
    )
    assert_equal_logits(canonical, net, lambda images: (images - 0.5) / 0.25)
    assert "32×32 images" in canonical.assumptions
    assert capfd.readouterr() == ("", "")


def test_the_same_source_gives_the_same_bytes_in_another_process_and_directory(net, tmp_path):
    other_directory = tmp_path / "other_directory"
    other_directory.mkdir()
    (other_directory / "nets.py").write_text(MODULE_SOURCE)
    script = """import sys
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model
sys.stdout.buffer.write(import_model("python:nets:Net", ImportOptions()).graph)"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, cwd=other_directory, env=environment, check=True
    )
    assert (result.stdout, result.stderr) == (import_model("python:nets:Net", ImportOptions()).graph, b"")
    assert b"nets.py" not in result.stdout


@pytest.mark.parametrize(
    ("name", "code"),
    [("Branching", "export_failed"), ("Noisy", "stochastic_model"), ("build_segmenter", "not_a_classifier")],
)
def test_a_python_model_that_cannot_be_served_is_rejected_in_one_line(net, capfd, name, code):
    with pytest.raises(InvalidInput) as raised:
        import_model(f"python:nets:{name}", ImportOptions())
    assert raised.value.code == code
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("batch", "dynamic_shapes"), [(1, None), (4, None), (2, ({0: torch.export.Dim("n", max=64)},))]
)
def test_a_pt2_file_serves_any_batch(net, batch, dynamic_shapes):
    torch.export.save(
        torch.export.export(net, (torch.rand(batch, 3, 32, 32),), dynamic_shapes=dynamic_shapes), "net.pt2"
    )
    assert_equal_logits(import_model("net.pt2", ImportOptions()), net)


def test_a_pt2_file_in_training_mode_is_rejected(net):
    torch.export.save(torch.export.export(net.train(), (torch.rand(2, 3, 32, 32),)), "net.pt2")
    with pytest.raises(InvalidInput) as raised:
        import_model("net.pt2", ImportOptions())
    assert raised.value.code == "exported_in_training_mode"


def test_a_pt2_file_with_a_pickled_object_is_rejected(net):
    torch.export.save(torch.export.export(net, (torch.rand(2, 3, 32, 32),)), "net.pt2")
    pickled = BytesIO()
    torch.save((fractions.Fraction(1, 3),), pickled)
    with zipfile.ZipFile("net.pt2") as original, zipfile.ZipFile("edited.pt2", "w") as edited:
        for name in original.namelist():
            edited.writestr(name, pickled.getvalue() if "sample_inputs" in name else original.read(name))
    with pytest.raises(InvalidInput) as raised:
        import_model("edited.pt2", ImportOptions())
    assert raised.value.code == "unsafe_model_file"
