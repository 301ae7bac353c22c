"""The source robustbench:NAME, or robustbench:DATASET/THREAT/NAME, through the package robustbench 1.1."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

import torch
from platformdirs import user_cache_path
from torchvision.models import ResNet50_Weights

from model_server.zoo.canonical import CanonicalModel, SourceMetadata
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.hub import (
    OPTIONS_FIXED_BY_HUB,
    compute_crop_fraction,
    convert_download_errors,
    convert_hub_model,
    create_unknown_model_error,
)
from model_server.zoo.sources.module_adapter import CpuMode
from zoogate.errors import InvalidInput
from zoogate.model_card import Framing

_DEFAULT_DATASET, _DEFAULT_THREAT = "cifar10", "Linf"  # Those of `robustbench.utils.load_model`.
_CIFAR_SIDE = 32
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# The input side and the framing for each key of `robustbench.data.PREPROCESSINGS`.
_PREPROCESSINGS = {
    "Res256Crop224": (224, Framing(compute_crop_fraction(224, 256), "bilinear")),
    "BicubicRes256Crop224": (224, Framing(compute_crop_fraction(224, 256), "bicubic")),
    "Res224": (224, Framing(1, "bilinear", squash=True)),
    "Crop288": (288, Framing(1, "bilinear")),  # RobustBench crops without resizing, which a framing cannot express.
}


class _ZooEntry(NamedTuple):
    """One model in RobustBench's registry."""

    dataset: str
    threat: str
    name: str
    preprocessing: str | None  # None for CIFAR, and for an ImageNet model that timm describes.

    @property
    def path(self) -> str:
        """The model's full name: DATASET/THREAT/NAME."""
        return f"{self.dataset}/{self.threat}/{self.name}"


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Return the canonical form of the RobustBench model `name`, which is [DATASET/][THREAT/]NAME.

    Its weights are downloaded into the user's cache, unless they are there.
    """
    options.reject_options(
        (*OPTIONS_FIXED_BY_HUB, "mean", "std", "weights"), "a RobustBench model, which includes its normalization"
    )
    utils, model_zoo = _import_robustbench()
    entry = _find_entry(name, model_zoo.model_dicts)
    model_directory = user_cache_path("zoogate") / "robustbench"
    with convert_download_errors(f"robustbench:{entry.path}"), CpuMode():
        model = utils.load_model(entry.name, model_directory, dataset=entry.dataset, threat_model=entry.threat)
    side, framing = _get_preprocessing(entry, model)
    class_names = {"cifar10": _CIFAR10_CLASSES, "imagenet": ResNet50_Weights.DEFAULT.meta["categories"]}
    metadata = SourceMetadata(tuple(class_names.get(entry.dataset, ())), framing, (f"RobustBench's {entry.path}",))
    return convert_hub_model(model, (3, side, side), (0, 0, 0), (1, 1, 1), options, metadata)


def _import_robustbench() -> tuple[Any, Any]:
    """Import and return `robustbench.utils` and `robustbench.model_zoo`. Raise InvalidInput if one is not installed.

    The package's `__init__` is skipped. It imports `pkg_resources`, which setuptools has removed, and `autoattack`,
    which its requirements do not install. Loading a model needs neither.
    """
    try:
        if "robustbench" not in sys.modules:
            spec = find_spec("robustbench")
            if spec is None:
                raise ModuleNotFoundError(name="robustbench")
            sys.modules["robustbench"] = module_from_spec(spec)
        return import_module("robustbench.utils"), import_module("robustbench.model_zoo")
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"a robustbench: source needs the package {error.name}, which is not installed.",
            code="missing_dependency",
            value=error.name,
            hint="Run: pip install 'zoogate[robustbench]' && pip install --no-deps robustbench",
        ) from None


def _find_entry(name: str, model_dicts: Any) -> _ZooEntry:
    """Return the entry for `name`, which may be prefixed by its dataset, its threat model or both.

    Ties go to the default dataset and threat model. Raise InvalidInput unless exactly one entry remains.
    """
    entries = [
        _ZooEntry(dataset.value, threat.value, model_name, fields.get("preprocessing"))
        for dataset, models_by_threat in model_dicts.items()
        for threat, models in models_by_threat.items()
        for model_name, fields in models.items()
    ]
    *qualifiers, model_name = name.lower().split("/")
    named_entries = [entry for entry in entries if entry.name.lower() == model_name]
    if not named_entries:
        raise create_unknown_model_error("RobustBench", name.rpartition("/")[2], {entry.name for entry in entries})
    matches = [entry for entry in named_entries if {entry.dataset, entry.threat.lower()}.issuperset(qualifiers)]
    matches = [entry for entry in matches if entry.dataset == _DEFAULT_DATASET] or matches
    matches = [entry for entry in matches if entry.threat == _DEFAULT_THREAT] or matches
    if len(matches) != 1:
        raise InvalidInput(
            f"robustbench:{name} matches {len(matches)} models.",
            code="unknown_hub_model",
            value=name,
            hint=f"Choose from: {', '.join(entry.path for entry in named_entries)}.",
        )
    return matches[0]


def _get_preprocessing(entry: _ZooEntry, model: torch.nn.Module) -> tuple[int, Framing]:
    """Return the input side and the framing, as `robustbench.data.get_preprocessing` defines them."""
    if entry.dataset != "imagenet":
        return _CIFAR_SIDE, Framing()
    if entry.preprocessing:
        return _PREPROCESSINGS[entry.preprocessing]
    config: Any = next(module.default_cfg for module in model.modules() if hasattr(module, "default_cfg"))
    return config["input_size"][1], Framing(config["crop_pct"], config["interpolation"])
