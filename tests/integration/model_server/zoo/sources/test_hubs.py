"""Hub models have their own preprocessing and class names, and agree with their own libraries."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.models._hub import save_for_hf
from torchvision.transforms.functional import to_tensor

from attack_client.data.preprocessing import resize_and_crop
from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import convert_to_torch
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model, timm_hub, transformers_hub
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing, ModelCard

pytestmark = pytest.mark.usefixtures("reuse_onnx_registry")


def assert_equals_library(canonical, run_library):
    """`run_library` applies the source library's own preprocessing and model to a list of Pillow images."""
    rng = np.random.default_rng(0)
    pil_images = [Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((500, 334)) for _ in range(2)]
    images = torch.stack([to_tensor(resize_and_crop(image, canonical.card)) for image in pil_images])
    with torch.no_grad():
        expected = run_library(pil_images)
        onnx_logits = torch.from_numpy(open_session(canonical.graph).run(None, {"images": images.numpy()})[0])
        for logits in (onnx_logits, convert_to_torch(canonical.graph, "cpu")(images)):
            assert (logits - expected).abs().max() < 1e-3 * expected.abs().max()
    assert canonical.batchable


def load_transformers_pipeline(name):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda pil_images: model(**processor(pil_images, return_tensors="pt")).logits


@pytest.mark.hub
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", pytest.param("timm/resnet50.a1_in1k", marks=pytest.mark.slow)])
def test_a_timm_model_equals_its_library(name):
    canonical = import_model(f"timm:{name}", ImportOptions())
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_equals_library(canonical, lambda pil_images: model(torch.stack([transform(image) for image in pil_images])))
    assert canonical.card.framing == Framing(0.95, "bicubic")
    assert canonical.card.class_names[1].startswith("goldfish")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "framing"),
    [
        ("microsoft/resnet-50", Framing(0.875, "bicubic", floor_crop=True, torch_resampling=True)),
        ("google/vit-base-patch16-224", Framing(1, "bilinear", True, torch_resampling=True)),
    ],
)
def test_a_transformers_model_equals_its_library(name, framing):
    run_library = load_transformers_pipeline(name)
    canonical = import_model(f"hf:{name}", ImportOptions())
    assert_equals_library(canonical, run_library)
    assert canonical.card.framing == framing
    assert canonical.card.class_names[1].startswith("goldfish")


@pytest.fixture
def tiny_config():
    transformers = pytest.importorskip("transformers")
    names = {0: "ant", 1: "bee", 2: "cat"}
    return transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=names)


def test_a_transformers_directory_with_a_bgr_processor_equals_its_library(tiny_config, tmp_path):
    import transformers

    transformers.ResNetForImageClassification(tiny_config).save_pretrained(tmp_path)
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path)
    canonical = import_model(f"hf:{tmp_path}", ImportOptions())
    assert_equals_library(canonical, load_transformers_pipeline(tmp_path))
    assert (canonical.card.class_names, canonical.card.framing.crop_fraction) == (("ant", "bee", "cat"), 0.8)


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}, "crop_pct": 0.875, "resample": 3}),
        ("BitImageProcessor", {"size": {"shortest_edge": 249}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 200}}),
        ("DeiTImageProcessor", {"size": {"height": 255, "width": 255}}),
        ("ViTImageProcessor", {}),
    ],
)
@pytest.mark.parametrize("backend_suffix", ["", "Pil"], ids=["torchvision", "pil"])
def test_framing_equals_the_transformers_processor(processor_name, settings, backend_suffix):
    processor = getattr(pytest.importorskip("transformers"), processor_name + backend_suffix)(**settings)
    card = ModelCard((3, 224, 224), 2, framing=transformers_hub.read_framing(processor, 224))
    for shape in ((334, 500, 3), (500, 375, 3)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        expected = processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0]
        np.testing.assert_array_equal(np.array(resize_and_crop(image, card)).transpose(2, 0, 1), expected)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.9, 1.15])
def test_framing_equals_the_timm_transform(crop_mode, crop_pct):
    config = {"input_size": (3, 64, 64), "interpolation": "bicubic", "mean": (0.5, 0.4, 0.3), "std": (1, 1, 1)}
    config |= {"crop_mode": crop_mode, "crop_pct": crop_pct}
    transform = timm.data.create_transform(**config, normalize=False)
    card = ModelCard((3, 64, 64), 2, framing=timm_hub.read_framing(config))
    for shape in ((334, 500, 3), (100, 77, 3)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        np.testing.assert_array_equal(np.array(resize_and_crop(image, card)).transpose(2, 0, 1), transform(image))


def test_a_transformers_backbone_is_rejected(tiny_config, tmp_path):
    import transformers

    transformers.ResNetModel(tiny_config).save_pretrained(tmp_path)
    with pytest.raises(InvalidInput, match="ResNetModel") as raised:
        import_model(f"hf:{tmp_path}", ImportOptions())
    assert raised.value.code == "not_a_classifier"


def test_a_timm_model_given_as_an_hf_source_is_loaded_by_timm(tmp_path):
    pytest.importorskip("transformers")
    model = timm.create_model("test_resnet").eval()
    model.pretrained_cfg["crop_pct"] = 1.15
    save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    canonical = import_model(f"hf:{tmp_path}", ImportOptions())
    assert_equals_library(canonical, lambda pil_images: model(torch.stack([transform(image) for image in pil_images])))
    assert canonical.card.framing.crop_fraction == 1.15


def test_an_hf_source_requires_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InvalidInput) as raised:
        import_model("hf:microsoft/resnet-50", ImportOptions())
    assert raised.value.code == "missing_dependency"


@pytest.fixture
def set_squeezenet_port(monkeypatch, tmp_path):
    """Points torchvision's SqueezeNet at a local port, with an empty download cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.value
    return lambda port: monkeypatch.setattr(published, "url", f"http://127.0.0.1:{port}/squeezenet.pth")


@pytest.fixture
def hub_files(set_squeezenet_port):
    """A local server that answers with the bytes appended to this list, or else with 404."""
    files = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if files else 404)
            self.end_headers()
            self.wfile.write(b"".join(files))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_squeezenet_port(server.server_port)
        yield files
        server.shutdown()


def test_a_torchvision_model_equals_its_library(hub_files, tmp_path):
    model = torchvision.models.squeezenet1_1().eval()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    hub_files.append((tmp_path / "weights.pth").read_bytes())
    canonical = import_model("torchvision:squeezenet1_1", ImportOptions())
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert_equals_library(canonical, lambda pil_images: model(torch.stack([transform(image) for image in pil_images])))
    assert (canonical.card.framing, canonical.card.class_names[1]) == (Framing(0.875, "bilinear"), "goldfish")


def test_a_model_that_the_hub_lacks_is_reported_as_unknown(hub_files):
    with pytest.raises(InvalidInput) as raised:
        import_model("torchvision:squeezenet1_1", ImportOptions())
    assert raised.value.code == "unknown_hub_model"


def test_a_rejected_connection_is_reported_as_an_unreachable_hub(set_squeezenet_port):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        set_squeezenet_port(closed_socket.getsockname()[1])
        with pytest.raises(InvalidInput) as raised:
            import_model("torchvision:squeezenet1_1", ImportOptions())
    assert raised.value.code == "hub_unreachable"
