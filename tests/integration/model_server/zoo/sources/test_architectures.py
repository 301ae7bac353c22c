"""Every family of architectures exports, equals its source, and has its source's gradients."""

import pytest
import timm
import torch
import torchvision

from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import convert_to_torch
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model

pytestmark = pytest.mark.slow

SOURCES = [
    "torchvision:alexnet",
    "torchvision:vgg11",
    "torchvision:googlenet",
    "torchvision:inception_v3",
    "torchvision:wide_resnet50_2",
    "torchvision:densenet121",
    "torchvision:mobilenet_v2",
    "torchvision:squeezenet1_1",
    "torchvision:vit_b_32",
    "torchvision:swin_t",
    "timm:inception_v4",
    "timm:inception_resnet_v2",
    "timm:resnet18",
    "timm:resnetv2_50",
    "timm:mobilenetv1_100",
    "timm:mobilenetv3_small_050",
    "timm:nasnetalarge",
    "timm:vit_tiny_patch16_224",
    "timm:swin_tiny_patch4_window7_224",
    "timm:convnext_atto",
    "timm:efficientnet_b0",
    "timm:tf_efficientnet_b0",
]


def create_untrained_model(source):
    """Return the model, and the mean and std of its library's preprocessing."""
    library, name = source.split(":")
    if library == "timm":
        model = timm.create_model(name, num_classes=10)
        return model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    arguments = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return torchvision.models.get_model(name, num_classes=10, **arguments), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def calibrate_model(model, side=224):
    """Default initialization zeroes residual branches and attenuates activations, which would hide most layers."""
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-4 and not name.endswith("bias"):
            torch.nn.init.uniform_(parameter, -0.1, 0.2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.train()
    with torch.no_grad():
        model(torch.randn(2, 3, side, side))
    model.eval()


@pytest.mark.parametrize("source", SOURCES)
def test_logits_and_gradients_equal_the_source_models(source, tmp_path):
    torch.manual_seed(0)
    model, mean, std = create_untrained_model(source)
    if source == "torchvision:inception_v3":
        model.AuxLogits = None
    calibrate_model(model.eval())
    torch.save(model.state_dict(), tmp_path / "weights.pt")

    canonical = import_model(source, ImportOptions(weights=tmp_path / "weights.pt"))
    (tmp_path / "weights.pt").unlink()

    images = torch.rand(2, *canonical.card.shape, requires_grad=True)
    cotangents = torch.randn(2, 10)
    expected = model(torchvision.transforms.functional.normalize(images, mean, std))
    (expected_gradient,) = torch.autograd.grad(expected, images, cotangents)
    (actual,) = open_session(canonical.graph).run(None, {"images": images.detach().numpy()})
    (gradient,) = torch.autograd.grad(convert_to_torch(canonical.graph, "cpu")(images), images, cotangents)
    assert canonical.batchable
    assert (torch.from_numpy(actual) - expected).abs().max() < 1e-3 * expected.abs().max()
    # Rounding moves a few ReLUs and maxima across non-differentiable points, so the gradients differ slightly.
    assert (gradient - expected_gradient).norm() < 0.05 * expected_gradient.norm()


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2),
        lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=64, window_size=4, depths=(2, 2)),
        lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 32, 64),
    ],
)
def test_a_transformer_exported_for_one_image_serves_any_batch(build, tmp_path):
    model, images = build().eval(), torch.rand(4, 3, 64, 64)
    calibrate_model(model, side=64)
    torch.export.save(torch.export.export(model, (images[:1],)), tmp_path / "model.pt2")
    canonical = import_model(str(tmp_path / "model.pt2"), ImportOptions())
    torch.testing.assert_close(convert_to_torch(canonical.graph, "cpu")(images), model(images), atol=1e-4, rtol=1e-4)
    assert canonical.batchable
