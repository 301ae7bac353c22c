"""The source hf:ID, an image classifier on the Hugging Face Hub or in a local directory."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.canonical.conversion import TORCH_INTERPOLATIONS
from model_server.zoo.canonical.errors import create_multi_label_error, create_not_classifier_error
from model_server.zoo.canonical.graph_editor import Array
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.hub import (
    OPTIONS_FIXED_BY_HUB,
    compute_crop_fraction,
    convert_download_errors,
    convert_hub_model,
)
from zoogate.errors import InvalidInput
from zoogate.model_card import INTERPOLATIONS, Framing

_CONVNEXT_NO_CROP_SIDE = 384  # ConvNeXt's processor, which ResNets use too, crops only below this size.
_LEVIT_CROP_FRACTION = 224 / 256  # Hard-coded in LeViT's processor.


class _LogitsModule(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> Any:
        """Return the logits of the transformers model for `pixels`."""
        return self.model(pixel_values=pixels, return_dict=True).logits


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Load the transformers classifier `name`, a hub id or a directory, and return its canonical form.

    Raise InvalidInput if transformers is not installed, if the model cannot be loaded, or if it is multi-label.
    """
    options.reject_options((*OPTIONS_FIXED_BY_HUB, "weights"), "an hf: model, which has its own input and weights")
    if find_spec("transformers") is None:
        raise InvalidInput(
            "hf: sources need the transformers package.",
            code="missing_dependency",
            hint="Install it with `pip install 'transformers>=5'`.",
        )
    directory = Path(name).expanduser()
    if not directory.is_dir() and name.startswith((".", "/", "~")):
        message = f"There is no directory {name}."
        raise InvalidInput(message, code="model_file_not_found", value=name, hint="Check the path.")
    import transformers

    location = str(directory) if directory.is_dir() else name
    with convert_download_errors(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        from model_server.zoo.sources import timm_hub

        return timm_hub.load_model(f"local-dir:{directory.resolve()}" if directory.is_dir() else name, options)
    with convert_download_errors(f"hf:{name}"):
        model = _load_classifier(location, config)
        processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    if config.problem_type == "multi_label_classification" and config.num_labels > 1 and not options.argmax:
        raise create_multi_label_error("its configuration has problem_type multi_label_classification")
    image_mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    shape, mean, std, is_bgr = _measure_preprocessing(processor, image_mode)
    class_names = tuple(str(label) for _, label in sorted(model.config.id2label.items()))
    metadata = SourceMetadata(class_names, read_framing(processor, shape[1]))
    return convert_hub_model(_LogitsModule(model), shape, mean, std, replace(options, bgr=is_bgr), metadata)


def read_framing(processor: Any, side: int) -> Framing:
    """Return the resize and crop of `processor`, whose output has the height `side`."""
    settings = processor.to_dict()
    resample = settings.get("resample")
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    if interpolation not in INTERPOLATIONS:
        interpolation = Framing.interpolation
    uses_torch = getattr(processor, "backend", None) == "torchvision" and interpolation in TORCH_INTERPOLATIONS
    framing = Framing(interpolation=interpolation, torch_resampling=uses_torch)

    size = settings.get("size") or {}
    shortest_edge = size.get("shortest_edge") or 0
    processor_name = type(processor).__name__
    if processor_name.startswith("ConvNext") and shortest_edge >= _CONVNEXT_NO_CROP_SIDE:
        return replace(framing, squash=True)
    if settings.get("crop_pct"):
        crop_fraction = settings["crop_pct"]
    elif processor_name.startswith("Levit"):
        crop_fraction = _LEVIT_CROP_FRACTION
    else:
        crop_fraction = compute_crop_fraction(side, shortest_edge or size.get("height") or side)
    is_cropped = crop_fraction != 1 or bool(shortest_edge)
    return replace(framing, crop_fraction=crop_fraction, squash=not shortest_edge, floor_crop=is_cropped)


def _load_classifier(location: str, config: Any) -> Any:
    """Return the transformers model at `location` in float32. Raise InvalidInput unless it is a trained classifier."""
    import transformers

    architectures = config.architectures or []
    has_classifier_class = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    is_saved_as_classifier = not architectures or any("ForImageClassification" in name for name in architectures)
    if not (has_classifier_class and is_saved_as_classifier):
        raise create_not_classifier_error(f"{location} is a {architectures[0] if architectures else config.model_type}")
    model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        location, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    missing_names = sorted(name for name in loading_info["missing_keys"] if not name.endswith("num_batches_tracked"))
    if missing_names:
        raise create_not_classifier_error(
            f"{location} has no weights for {missing_names[0]}", "Choose fine-tuned weights."
        )
    return model


def _measure_preprocessing(processor: Any, image_mode: str) -> tuple[tuple[int, ...], list[float], list[float], bool]:
    """Return the output shape, the mean and std in RGB order, and whether the output is BGR.

    Processors name these settings inconsistently, so they are measured on solid colors.
    """

    def process_color(color: str) -> Array:
        """Return the C×H×W model input that `processor` makes of an image of one solid `color`."""
        image = Image.new(image_mode, (224, 224), color)
        pixels: Array = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        return pixels

    shape = process_color("black").shape
    black, white, red = (process_color(color)[:, shape[1] // 2, shape[2] // 2] for color in ("black", "white", "red"))
    is_bgr = image_mode == "RGB" and bool(red[0] == black[0])
    std = 1 / (white.astype(np.float64) - black)
    mean = -black * std
    if is_bgr:
        mean, std = mean[::-1], std[::-1]
    return shape, _remove_rounding_noise(mean), _remove_rounding_noise(std), is_bgr


def _remove_rounding_noise(values: Array) -> list[float]:
    """Return `values` rounded to 6 significant digits."""
    return [float(f"{value:.6g}") + 0.0 for value in values]  # Adding 0.0 turns -0.0 into 0.0.
