"""The training loop that all recipes share."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from model_server.runtime.backends.pytorch import is_bfloat16_faster
from model_training.checkpoint import BestEpoch, Checkpoint, TrainingState
from model_training.dataset import TrainingDataset, augment_images
from model_training.inner_attacks import run_pgd
from model_training.recipes.contract import Metric, Recipe, Schedule, Settings, TrainingStep
from model_training.relaxation import compute_margin_bounds
from zoogate.cli import print_stderr
from zoogate.errors import ZoogateError

VALIDATION_PGD_STEPS = 10
_VALIDATION_PROJECTION_COUNT = 50
_WARMUP_FRACTION = 0.05
_MAX_WARMUP_STEPS = 400
_MAX_GRADIENT_NORM = 10
_PROGRESS_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class TrainingJob:
    """Everything that determines the training of one network."""

    name: str  # Identifies the network in the checkpoint and in progress messages.
    recipe: Recipe
    settings: Settings
    schedule: Schedule
    dataset: TrainingDataset
    flip: bool
    seed: int
    device: torch.device
    static_models: Sequence[nn.Module] = ()

    @property
    def threat_model(self) -> tuple[str, float]:
        """The norm and ε of the robust validation accuracy: the recipe's, or else L∞ 8/255."""
        return str(self.settings.get("norm", "linf")), self.settings.get("eps", 8 / 255)


def train_network(network: nn.Module, job: TrainingJob, checkpoint: Checkpoint) -> BestEpoch:
    """Train `network`, and return the epoch with the best validation accuracy by the recipe's `selection_metric`.

    `network` is left on `job.device` with that epoch's weights. Training resumes from `checkpoint`, and saves to it
    after each epoch.
    """
    network.to(job.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _create_optimizer(network, job.schedule)
    epoch_count = job.schedule.epochs
    best = None
    first_epoch = 1
    state = checkpoint.get_state(job.name)
    if state:
        network.load_state_dict(state.weights)
        optimizer.load_state_dict(state.optimizer_state)
        best = state.best
        first_epoch = state.epoch + 1
        print_stderr(f"{job.name}: resuming after epoch {state.epoch} of {epoch_count}.")
    for epoch in range(first_epoch, epoch_count + 1):
        start_time = time.monotonic()
        loss = _train_epoch(network, optimizer, job, epoch)
        accuracies = _compute_validation_accuracies(network, job)
        weights = {name: value.detach().to("cpu", copy=True) for name, value in network.state_dict().items()}
        metric = job.recipe.selection_metric
        if best is None or accuracies[metric] >= best.accuracies[metric]:
            best = BestEpoch(epoch, weights, accuracies)
        checkpoint.save_state(job.name, TrainingState(epoch, weights, optimizer.state_dict(), best))
        seconds = time.monotonic() - start_time
        metrics_text = f"loss {loss:.3f}, {_format_accuracies(accuracies)}"
        print_stderr(f"{job.name}, epoch {epoch}/{epoch_count}: {metrics_text}, {seconds:.0f} s")
    assert best is not None
    network.load_state_dict(best.weights)
    return best


def _create_optimizer(network: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    """Return Adam, or SGD with a momentum of 0.9, for the parameters of `network`, as `schedule` specifies."""
    parameters = network.parameters()
    if schedule.uses_adam:
        return torch.optim.Adam(parameters, schedule.learning_rate, weight_decay=schedule.weight_decay)
    return torch.optim.SGD(parameters, schedule.learning_rate, momentum=0.9, weight_decay=schedule.weight_decay)


def _train_epoch(network: nn.Module, optimizer: torch.optim.Optimizer, job: TrainingJob, epoch: int) -> float:
    """Train on each training image once, and return the mean loss. Raise ZoogateError if that is not finite.

    Seeding by `epoch` makes a resumed run equal to an uninterrupted one.
    """
    schedule, dataset = job.schedule, job.dataset
    rng = np.random.default_rng([job.seed, epoch])
    torch.manual_seed(rng.integers(2**62))
    indices = rng.permutation(dataset.training_indices)
    warmup_fraction = min(_WARMUP_FRACTION, _MAX_WARMUP_STEPS * schedule.batch_size / (schedule.epochs * len(indices)))
    uses_bfloat16 = is_bfloat16_faster(job.device.type) and not job.recipe.requires_float32
    next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
    processed_count = 0
    total_loss = torch.zeros((), device=job.device)
    network.train()
    for images, labels in dataset.iterate_batches(indices, schedule.batch_size, job.device):
        previous_progress = (epoch - 1 + processed_count / len(indices)) / schedule.epochs
        processed_count += len(labels)
        progress = (epoch - 1 + processed_count / len(indices)) / schedule.epochs
        decay_count = sum(previous_progress >= milestone for milestone in schedule.milestones)
        for group in optimizer.param_groups:
            group["lr"] = schedule.learning_rate * min(progress / warmup_fraction, 1) / 10**decay_count
        images = augment_images(images, job.flip)
        step = TrainingStep(network, images, labels, dataset.card.classes, progress, job.static_models)
        # A weight cast that the inner attack cached under no_grad would detach the weights from the loss.
        with torch.autocast(job.device.type, torch.bfloat16, enabled=uses_bfloat16, cache_enabled=False):
            loss = job.recipe.compute_loss(step, **job.settings)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        total_loss += loss.detach() * len(labels)
        if time.monotonic() > next_report_time:
            print_stderr(f"{job.name}, epoch {epoch}/{schedule.epochs}: {processed_count:,}/{len(indices):,} images")
            next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
    if not total_loss.isfinite():
        raise ZoogateError(
            f"The loss diverged to NaN or infinity in epoch {epoch}, at --rate {schedule.learning_rate:g}.",
            code="training_diverged",
            parameter="--rate",
            value=schedule.learning_rate,
            hint="Train again with a lower --rate and another --out.",
        )
    return float(total_loss) / processed_count


@torch.no_grad()
def _compute_validation_accuracies(network: nn.Module, job: TrainingJob) -> dict[str, float]:
    """Return the "clean" and "robust" (under PGD) validation accuracies, as fractions, computed in float32.

    A recipe that selects by "certified" also gets an estimate of that. It leaves `network` in evaluation mode.
    """
    dataset = job.dataset
    norm, eps = job.threat_model
    masks: dict[Metric, list[Tensor]] = defaultdict(list)
    network.eval()
    for images, labels in dataset.iterate_batches(dataset.validation_indices, job.schedule.batch_size, job.device):
        is_correct = network(images).argmax(dim=1) == labels
        adversarial_images = run_pgd(network, images, labels, norm, eps, VALIDATION_PGD_STEPS)
        masks[Metric.CLEAN].append(is_correct)
        masks[Metric.ROBUST].append(is_correct & (network(adversarial_images).argmax(dim=1) == labels))
        if job.recipe.selection_metric == Metric.CERTIFIED:
            bounds = compute_margin_bounds(network, images, labels, norm, eps, _VALIDATION_PROJECTION_COUNT)
            masks[Metric.CERTIFIED].append(bounds.amax(dim=1) <= 0)
    return {metric.value: float(torch.cat(batches).float().mean()) for metric, batches in masks.items()}


def _format_accuracies(accuracies: dict[str, float]) -> str:
    """Return the accuracies by metric as text, such as "clean 91.0%, robust 45.2%"."""
    parts = []
    for metric, accuracy in accuracies.items():
        suffix = " (estimated)" if metric == Metric.CERTIFIED else ""
        parts.append(f"{metric} {accuracy:.1%}{suffix}")
    return ", ".join(parts)
