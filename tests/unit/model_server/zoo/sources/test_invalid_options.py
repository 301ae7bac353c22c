"""Invalid sources and options are rejected with a hint, before anything is downloaded."""

from pathlib import Path

import pytest

from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model
from zoogate.errors import InvalidInput


@pytest.mark.parametrize(
    ("field_name", "value", "expected_text"),
    [
        ("mean", (123.7, 116.3, 103.5), "Divide values on the 0–255 scale by 255"),
        ("mean", (float("nan"),), "got nan"),
        ("mean", (0.5, 0.5), "one value or three"),
        ("std", (0, 0, 0), "above 0"),
        ("size", (0, 32), "got 0x32"),
        ("channels", 4, "1 or 3"),
        ("pixel_max", 256, "1 or 255"),
        ("crop_fraction", 87.5, "at most 1.5"),
        ("layout", "nhcw", "Did you mean"),
        ("interpolation", "cubic", "Did you mean 'bicubic'"),
    ],
)
def test_an_invalid_option_is_named_with_its_value(field_name, value, expected_text):
    with pytest.raises(InvalidInput, match=expected_text) as raised:
        ImportOptions(**{field_name: value})
    error = raised.value
    assert (error.code, error.parameter, error.value) == (
        "invalid_model_option",
        f"--{field_name.replace('_', '-')}",
        value,
    )


@pytest.mark.parametrize(
    ("source", "options", "code", "detail"),
    [
        ("resnet18", {}, "invalid_source", "timm:ID"),
        ("timm:", {}, "invalid_source", "timm:ID"),
        ("model.pth", {}, "architecture_required", "--weights model.pth"),
        ("absent.onnx", {}, "model_file_not_found", "absent.onnx"),
        ("model.onnx", {"weights": Path("w.pt")}, "option_not_applicable", "--weights"),
        ("timm:resnet18", {"bgr": True}, "option_not_applicable", "--bgr"),
        ("timm:resnet18.a1_in1", {}, "unknown_hub_model", "Did you mean 'resnet18.a1_in1k'"),
        ("torchvision:resnet", {}, "unknown_hub_model", "Did you mean 'resnet"),
        ("torchvision:resnet18.V9", {}, "unknown_hub_model", "IMAGENET1K_V1"),
        ("torchvision:fcn_resnet50", {}, "not_a_classifier", "segmentation"),
        ("hf:./absent", {}, "model_file_not_found", "./absent"),
        ("python:nets", {}, "invalid_source", "python:MODULE:CALLABLE"),
        ("python:absent_module:build", {}, "module_import_failed", "No module named"),
        ("python:torchvision.models:resnet_18", {}, "invalid_model_factory", "Did you mean 'resnet18'"),
        ("python:torch.nn:Linear", {}, "invalid_model_factory", "must take no arguments"),
        ("python:builtins:dict", {}, "invalid_model_factory", "returns dict"),
    ],
)
def test_an_invalid_source_is_rejected_with_its_cause(source, options, code, detail):
    with pytest.raises(InvalidInput, match=detail) as raised:
        import_model(source, ImportOptions(**options))
    assert raised.value.code == code
