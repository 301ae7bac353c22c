"""Runs a `TrainingConfig`: trains the models that the recipe depends on, then its own network, and exports that."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import torch
from filelock import FileLock, Timeout
from torch import nn

from attack_client.engine.norms import format_distance, format_norm
from model_server.runtime.devices import find_torch_device
from model_server.runtime.torch_graph import convert_to_torch
from model_server.zoo.canonical import SourceMetadata
from model_server.zoo.canonical.conversion import TRAINING_METADATA_KEY
from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources import import_model, suppress_output
from model_server.zoo.sources.torch_export import convert_module
from model_training.checkpoint import BestEpoch, Checkpoint
from model_training.config import TrainingConfig
from model_training.dataset import open_training_dataset
from model_training.loop import VALIDATION_PGD_STEPS, TrainingJob, train_network
from model_training.networks import Architecture, parse_architecture
from model_training.recipes import RECIPES
from model_training.recipes.contract import Metric, Recipe, Schedule
from model_training.relaxation import certify_images
from zoogate.cli import print_stderr
from zoogate.errors import InvalidInput
from zoogate.files import write_atomically
from zoogate.formatting import format_count
from zoogate.model_card import ModelCard
from zoogate.settings import SettingValue, format_setting_pairs, resolve_settings

_MAX_CERTIFIED_IMAGES = 100
_CERTIFICATION_BATCH_SIZE = 10


def train_and_export(config: TrainingConfig) -> str:
    """Write the trained model to `config.output_path`, and return a summary for the user.

    It resumes from `config.checkpoint_path`, prints its progress to stderr, and turns off cuDNN's TF32 for the process.
    """
    recipe = RECIPES[config.recipe]
    architecture = parse_architecture(config.architecture)
    settings = resolve_settings(recipe.compute_loss, config.settings, config.recipe)
    _validate_config(config, recipe)
    torch.backends.cudnn.allow_tf32 = False  # Certified bounds need full float32 precision.
    device = torch.device(find_torch_device(config.device))
    dataset = open_training_dataset(config.data_paths, config.size or architecture.default_size, config.limit)
    schedule = _resolve_schedule(recipe, architecture, config)
    job = TrainingJob(config.recipe, recipe, settings, schedule, dataset, config.flip, config.seed, device)
    description = _describe_job(job, config.architecture)
    identity = {  # Checkpoints store these keys.
        "the recipe": description,
        "the data's hash": dataset.compute_digest(),
        "--flip": config.flip,
        "--source": list(config.sources),
    }
    network = _create_network(job, architecture)
    recipe.add_noise(network, settings)

    with _lock_output(config.output_path):
        checkpoint = Checkpoint(config.checkpoint_path, identity)
        for note in dict.fromkeys(note for source_dataset in dataset.datasets for note in source_dataset.notes):
            print_stderr(f"note: {note}")
        validation_size = format_count(len(dataset.validation_indices), "validation image")
        print_stderr(f"Training {description} on {device.type}, with {validation_size}.")
        train_natural_model = partial(_train_natural_model, job, config, architecture, checkpoint)
        # The names of the natural models are keys of the checkpoint.
        if recipe.fine_tunes:
            network.load_state_dict(train_natural_model("the natural start", config.seed).state_dict())
        if config.sources:
            static_models = [_load_static_model(source, dataset.card, device) for source in config.sources]
        else:
            numbers = range(1, recipe.static_model_count + 1)
            static_models = [train_natural_model(f"fixed model {number}", config.seed + number) for number in numbers]
        best_epoch = train_network(network, replace(job, static_models=static_models), checkpoint)
        _export_network(network, job, architecture, description, config.output_path)
    return _format_summary(network, job, best_epoch, config.output_path)


def _validate_config(config: TrainingConfig, recipe: Recipe) -> None:
    """Raise InvalidInput if --out is not a new or resumable .onnx file, or --source does not apply to `recipe`."""
    output_path = config.output_path
    if output_path.suffix.lower() != ".onnx":
        raise InvalidInput(
            f"--out must end in .onnx; got {output_path}.",
            code="invalid_output_path",
            parameter="--out",
            value=output_path,
            hint=f"Write {config.recipe}.onnx, for example.",
        )
    if output_path.exists() and not config.checkpoint_path.exists():
        raise InvalidInput(
            f"--out {output_path} exists, and would be overwritten.",
            code="output_exists",
            parameter="--out",
            value=output_path,
            hint="Use another --out.",
        )
    if config.sources and not recipe.static_model_count:
        raise InvalidInput(
            f"--source cannot apply to {config.recipe}, which uses no static models.",
            code="option_not_applicable",
            parameter="--source",
            value=list(config.sources),
            hint="Remove --source, or use ens-at.",
        )


def _resolve_schedule(recipe: Recipe, architecture: Architecture, config: TrainingConfig) -> Schedule:
    """Return the recipe's schedule, with its SGD rate scaled for `architecture`, and the options applied."""
    default = recipe.schedule
    default_learning_rate = default.learning_rate * (1 if default.uses_adam else architecture.sgd_learning_rate_scale)
    return replace(
        default,
        epochs=config.epochs or default.epochs,
        batch_size=config.batch_size or default.batch_size,
        learning_rate=config.learning_rate or default_learning_rate,
    )


def _describe_job(job: TrainingJob, architecture_name: str) -> str:
    """Return one line with the job's name, its recipe's settings, and options such as the architecture and seed.

    The text is stored in the checkpoint and in the exported model.
    """
    options: dict[str, SettingValue] = {
        "arch": architecture_name,
        "size": job.dataset.card.shape[1],
        "images": len(job.dataset.training_indices),
        "seed": job.seed,
        "epochs": job.schedule.epochs,
        "rate": job.schedule.learning_rate,
        "batch": job.schedule.batch_size,
    }
    return " ".join(filter(None, (job.name, format_setting_pairs(job.settings), format_setting_pairs(options))))


@contextmanager
def _lock_output(output_path: Path) -> Iterator[None]:
    """Hold a lock file next to `output_path`. Raise InvalidInput at once if another process holds it."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output_path.with_name(f".{output_path.name}.lock"), blocking=False):
            yield
    except Timeout:
        raise InvalidInput(
            f"Another process is training {output_path}.",
            code="output_locked",
            parameter="--out",
            value=output_path,
            hint="Wait for it, or use another --out.",
        ) from None


def _create_network(job: TrainingJob, architecture: Architecture) -> nn.Module:
    """Return the recipe's network, initialized from `job.seed`, without training noise."""
    card = job.dataset.card
    torch.manual_seed(job.seed)
    message = f"The architecture does not run on images of --size {card.shape[1]}"
    with convert_errors(message, code="inference_failed", hint="Try another --size or --arch."), torch.no_grad():
        network = job.recipe.build_network(partial(architecture.build, card), card, job.settings).eval()
        network(torch.zeros(2, *card.shape))
    return network


def _train_natural_model(
    parent_job: TrainingJob,
    config: TrainingConfig,
    architecture: Architecture,
    checkpoint: Checkpoint,
    name: str,
    seed: int,
) -> nn.Module:
    """Train a network without a defense on the data of `parent_job`, and return it frozen, in evaluation mode.

    `name` is its key in `checkpoint`. --epochs and --batch apply to it, and --rate does not.
    """
    recipe = RECIPES["natural"]
    schedule = _resolve_schedule(recipe, architecture, replace(config, learning_rate=None))
    job = replace(parent_job, name=name, recipe=recipe, settings={}, schedule=schedule, seed=seed)
    network = _create_network(job, architecture)
    train_network(network, job, checkpoint)
    return network.eval().requires_grad_(False)


def _load_static_model(source: str, card: ModelCard, device: torch.device) -> nn.Module:
    """Import a --source as a frozen torch module. Its shape and class count must be those of `card`.

    Otherwise, or if it has no gradient or takes no batches, raise InvalidInput.
    """
    model = import_model(source, ImportOptions())
    if (model.card.shape, model.card.classes) != (card.shape, card.classes) or not model.batchable:
        raise InvalidInput(
            f"--source {source} must take batches of shape {card.shape} and have {card.classes} classes, like the "
            f"data; it takes {model.card.shape} and has {model.card.classes}.",
            code="incompatible_source",
            parameter="--source",
            value=source,
        )
    with convert_errors(f"--source {source} has no gradient", code="incompatible_source", hint="Use another model."):
        return convert_to_torch(model.graph, str(device))


def _export_network(
    network: nn.Module, job: TrainingJob, architecture: Architecture, description: str, output_path: Path
) -> None:
    """Write the weights of `network`, without training noise, as a canonical ONNX file with `description`."""
    card = job.dataset.card
    noiseless_network = _create_network(job, architecture)
    noiseless_network.load_state_dict(network.state_dict())
    with suppress_output():
        canonical_model = convert_module(noiseless_network, card.shape, ImportOptions(), SourceMetadata())
    model = onnx.load_from_string(canonical_model.graph)
    properties = {"class_names": json.dumps(card.class_names, ensure_ascii=False)} if card.class_names else {}
    onnx.helper.set_model_props(model, properties | {TRAINING_METADATA_KEY: description})
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _format_summary(network: nn.Module, job: TrainingJob, best: BestEpoch, output_path: Path) -> str:
    """Return the final message: the validation accuracies, and the command that serves the model.

    For a certified recipe, it first computes the exact bound of up to `_MAX_CERTIFIED_IMAGES` images.
    """
    norm, eps = job.threat_model
    threat_text = f"{format_norm(norm)} {format_distance(eps, norm)}"
    defense = job.recipe.format_defense(job.settings)
    noise_text = ", with one noise sample" if defense else ""
    lines = [
        f"Exported epoch {best.epoch}. Validation accuracy{noise_text}: {best.accuracies[Metric.CLEAN]:.1%} clean, and "
        f"{best.accuracies[Metric.ROBUST]:.1%} under {VALIDATION_PGD_STEPS} steps of PGD at {threat_text}."
    ]
    if job.recipe.selection_metric == Metric.CERTIFIED:
        indices = job.dataset.validation_indices[:_MAX_CERTIFIED_IMAGES]
        batches = job.dataset.iterate_batches(indices, _CERTIFICATION_BATCH_SIZE, job.device)
        count = sum(int(certify_images(network, images, labels, norm, eps).sum()) for images, labels in batches)
        lines.append(
            f"Certified by the exact bound at {threat_text}: {count / len(indices):.1%} ({count} of {len(indices)})."
        )
    command = ["model-server", "add", "NAME", str(output_path), "--expose=gradient"]
    if defense:
        command.append(f"--defense={defense}")
    lines.append(f"Serve it with: {shlex.join(command)}")
    return "\n".join(lines)
