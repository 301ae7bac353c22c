"""The torch modules that both sides of `gpu` and `step-cost` run.

`python -m benchmarks.networks NAME FILE` exports a random-weight network to ONNX.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

IMAGE_SIZES = {"resnet50": 224, "wrn-28-10": 32, "pooling": 224}
_CALIBRATION_IMAGE_COUNT = 16
_RESIDUAL_SCALE = 0.03  # At 1, a deep random network is chaotic: rounding to float16 changes its gradient's direction.
_LOGIT_STANDARD_DEVIATION = 3


def generate_images(image_count: int, size: int, seed: int) -> Tensor:
    """Return uint8 NCHW images: noise on smooth colour fields, which a random network can tell apart."""
    generator = torch.Generator().manual_seed(seed)
    colours = torch.rand(image_count, 3, 1, 1, generator=generator)
    patches = torch.rand(image_count, 3, 4, 4, generator=generator)
    fields: Tensor = nn.functional.interpolate(100 * colours + 120 * patches, size, mode="bilinear")
    return fields.add_(torch.rand(fields.shape, generator=generator), alpha=35).to(torch.uint8)


def build_network(name: str) -> nn.Module:
    """Return the frozen network `name` of IMAGE_SIZES, with the same random weights in every process."""
    torch.manual_seed(0)
    network: nn.Module
    residual_outputs: tuple[str, ...] = ()  # Suffixes of the parameters that scale each residual branch.
    if name == "resnet50":
        from torchvision.models import resnet50

        network = resnet50()
        residual_outputs = (".bn3.weight",)
    elif name == "wrn-28-10":
        from model_training.networks import parse_architecture
        from zoogate.model_card import ModelCard

        network = parse_architecture(name).build(ModelCard((3, 32, 32), 10))
        residual_outputs = (".residual.3.weight",)
    else:
        network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    for parameter_name, parameter in network.requires_grad_(False).named_parameters():
        if parameter_name.endswith(residual_outputs):
            parameter.mul_(_RESIDUAL_SCALE)
    _calibrate_network(network, generate_images(_CALIBRATION_IMAGE_COUNT, IMAGE_SIZES[name], seed=0) / 255)
    return network


def _calibrate_network(network: nn.Module, images: Tensor) -> None:
    """Set batch norm statistics from `images`, and centre and scale the logits, so that predictions vary."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    logits = network.train()(images)
    network.eval()
    classifier = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
    scale = _LOGIT_STANDARD_DEVIATION / (logits - logits.mean(dim=0)).std()
    classifier.weight.mul_(scale)
    classifier.bias.sub_(logits.mean(dim=0)).mul_(scale)


def export_network(name: str, path: Path) -> None:
    """Write the random-weight network `name` to `path` atomically, as ONNX with a dynamic batch axis."""
    example = torch.rand(2, 3, IMAGE_SIZES[name], IMAGE_SIZES[name])
    program = torch.onnx.export(
        build_network(name), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},), opset_version=20, verbose=False
    )
    assert program is not None
    temporary_path = path.with_suffix(f".{os.getpid()}.onnx")
    onnx.save(program.model_proto, temporary_path)
    temporary_path.replace(path)


class CifarResNet(nn.Module):
    """He et al.'s ResNet-20 with zero-padded shortcuts, from an ONNX file whose batch norms are folded."""

    mean: Tensor
    std: Tensor

    def __init__(self, path: Path) -> None:
        """Build the frozen network from the weights of the ONNX file at `path`, and check that the two agree."""
        super().__init__()
        graph = onnx.load(path).graph
        weights = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        self.register_buffer("mean", weights["mean"])
        self.register_buffer("std", weights["std"])
        self.convolutions = nn.ModuleList()
        for node in graph.node:
            if node.op_type not in ("Conv", "Gemm"):
                continue
            weight, bias = weights[node.input[1]], weights[node.input[2]]
            layer: nn.Module
            if node.op_type == "Conv":
                stride = next(attribute.ints[0] for attribute in node.attribute if attribute.name == "strides")
                layer = nn.Conv2d(weight.shape[1], weight.shape[0], 3, stride, padding=1)
                self.convolutions.append(layer)
            else:
                layer = self.classifier = nn.Linear(weight.shape[1], weight.shape[0])
            layer.load_state_dict({"weight": weight, "bias": bias})
        self.requires_grad_(False).eval()
        self._check_equivalence(path)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of N×3×32×32 `images` in [0,1]."""
        stem, *layers = self.convolutions
        features = stem((images - self.mean) / self.std).relu_()
        for first, second in zip(layers[::2], layers[1::2], strict=True):
            residual = second(first(features).relu_())
            padding = residual.shape[1] - features.shape[1]
            if padding:
                features = nn.functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, 0, padding))
            features = (features + residual).relu_()
        logits: Tensor = self.classifier(features.mean(dim=(2, 3)))
        return logits

    def _check_equivalence(self, path: Path) -> None:
        """Assert that this module gives the logits of the ONNX file at `path`."""
        import onnxruntime

        images = generate_images(8, 32, seed=0) / 255
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (expected,) = session.run(None, {"input": images.numpy()})
        np.testing.assert_allclose(self(images), expected, atol=1e-3, err_msg=f"CifarResNet does not match {path}.")


if __name__ == "__main__":
    export_network(sys.argv[1], Path(sys.argv[2]))
