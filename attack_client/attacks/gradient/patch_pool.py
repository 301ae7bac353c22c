"""The best patches of each image, and the gradient ascent that improves them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attack_client.attacks.components.schedules import compute_cosine_decay
from attack_client.attacks.gradient.adaptive.progress import Progress
from attack_client.attacks.gradient.apgd import ObjectiveFunction, create_loss_objective
from attack_client.attacks.gradient.candidate_classes import CandidateClasses
from attack_client.engine.gradient_contract import GradientTask
from attack_client.engine.norms import L1_NORM
from attack_client.engine.norms.patch import compute_window_sums, create_interval_mask
from zoogate.gradient_modes import GradientMode
from zoogate.losses import Loss

POOL_SIZE = 4
_MOMENTUM = 0.6
SMOOTHING_DRAWS, _SMOOTHING_NOISE = 2, 0.4  # The noisy copies of an image, and their largest change of a value.


class Patches(NamedTuple):
    """K patches for each of N images."""

    columns: Tensor  # N×K: the index of the candidate class that the patch aims at.
    corners: Tensor  # N×K×2: its top row and left column.
    pixels: Tensor  # N×K×C×H×W, of which only the patch's square counts.

    def select_patches(self, indices: Tensor) -> Patches:
        """Return the patches at `indices`, N×K, of each image."""
        rows = torch.arange(len(indices), device=indices.device)[:, None]
        return Patches(*(field[rows, indices] for field in self))


class AscentSchedule(NamedTuple):
    steps: int
    first_step_size: float  # In pixel values.
    last_step_size: float


class PatchPool:
    """Proposes patches from the clean image's gradients, and keeps the `POOL_SIZE` best that it has optimized."""

    def __init__(self, progress: Progress, mode: GradientMode, *, is_smoothed: bool = False) -> None:
        """Query each active image's clean gradient for each candidate class, or for the target, and set `has_gradient`.

        A class and corner's priority is the fraction of its gap (see `Progress`) that a linear model's patch closes.
        With `is_smoothed`, that model has the summed gradients of `SMOOTHING_DRAWS` noisy copies of the image.
        """
        task = progress.task
        self._progress, self._task, self._mode = progress, task, mode
        self._candidates = CandidateClasses.from_task(task) if task.targets is None else None
        size = task.labels.new_tensor(task.images.shape[2:])
        self._max_corners = (size - task.eps.view(-1, 1, 1).long()).clip(min=0)
        gradients = self._query_class_gradients(is_smoothed)
        self.has_gradient = gradients.flatten(1).any(dim=1)
        images = task.images[:, None]
        self._linear_optima = (images + gradients.sign()).clip(0, 1)
        gains = compute_window_sums((gradients * (self._linear_optima - images)).sum(dim=2), task.eps)
        # For each class and corner, the fraction of the class's gap that a patch would close on a linear model.
        gaps = task.kappa - self._candidates.clean_differences if self._candidates else gains.new_ones(())
        self._priorities = (gains / gaps.clip(min=1e-6)[..., None, None]).nan_to_num(0)
        self.best = self._create_patches(task.labels.new_zeros(len(task.images), POOL_SIZE))
        self._values = task.images.new_full(self.best.columns.shape, -torch.inf)

    def propose_patches(self, mask: Tensor, count: int) -> Patches:
        """Return the `count` patches of the highest priority for every image, and lower the priority of similar ones.

        Every second patch is repainted: with random pixels for the images in `mask`, and with zeros for the others.
        """
        task, indices = self._task, []
        _, class_count, height, width = self._priorities.shape
        reach = (task.eps / 2).floor()
        for _ in range(count):
            index = self._priorities.flatten(1).argmax(dim=1)
            indices.append(index)
            index = index.view(-1, 1, 1, 1)
            is_near = create_interval_mask(index // width % height - reach, 2 * reach + 1, height).mT
            is_near = is_near & create_interval_mask(index % width - reach, 2 * reach + 1, width)
            is_same_class = torch.arange(class_count, device=index.device).view(-1, 1, 1) == index // (height * width)
            self._priorities *= 1 - is_near * (0.1 + 0.7 * is_same_class)
            self._priorities *= 1 - 0.03 * is_same_class
        return self._repaint_every_second(mask, self._create_patches(torch.stack(indices, dim=1)))

    def mutate_patches(self, mask: Tensor, count: int) -> Patches:
        """Return `count` randomly moved copies of each image's best patches, every second one with random pixels.

        Only those of the images in `mask` are valid.
        """
        task = self._task
        ranks = torch.arange(count, device=task.images.device)
        parents = self.best.select_patches((ranks // 2 % POOL_SIZE).expand(len(task.images), -1))
        shifts = (self._sample_uniform(mask, count, 2) - 0.5) * (3 + task.eps.view(-1, 1, 1) / 2)
        corners = self._clip_corners(parents.corners + shifts.round().long())
        return self._repaint_every_second(mask, parents._replace(corners=corners))

    def optimize_patches(self, name: str, mask: Tensor, patches: Patches, schedule: AscentSchedule) -> None:
        """Run sign ascent with momentum on `patches` of the masked images, and merge the results into the pool."""
        is_selected = self._progress.select_active(mask & self.has_gradient)
        rows, slots = is_selected[:, None].expand_as(patches.columns).nonzero().T
        values, pixels = self._values.new_full(patches.columns.shape, -torch.inf), patches.pixels.clone()
        with self._progress.enter_stage(name, rows, self._mode) as stage:
            objective = self._create_objective(stage.task, rows, patches.columns[rows, slots])
            values[rows, slots], pixels[rows, slots] = _run_ascent(
                stage.task, objective, patches.corners[rows, slots], pixels[rows, slots], schedule
            )
        merged = Patches(*map(torch.hstack, zip(self.best, patches._replace(pixels=pixels), strict=True)))
        self._values, order = torch.hstack([self._values, values]).sort(dim=1, descending=True, stable=True)
        self._values, self.best = self._values[:, :POOL_SIZE], merged.select_patches(order[:, :POOL_SIZE])

    def _query_class_gradients(self, is_smoothed: bool) -> Tensor:
        """Return N×M×C×H×W gradients towards each class: at the image or, if `is_smoothed`, over noisy copies of it."""
        task, is_active = self._task, self._task.control.get_active_mask()
        class_count = self._candidates.classes.shape[1] if self._candidates else 1
        gradients = task.images.new_zeros(len(task.images), class_count, *task.images.shape[1:])
        rows, columns = is_active[:, None].expand(-1, class_count).nonzero().T
        with self._progress.enter_stage("patch", rows, self._mode) as stage:
            objective = self._create_objective(stage.task, rows, columns)
            for _ in range(SMOOTHING_DRAWS if is_smoothed else 1):
                points = stage.task.images
                if is_smoothed:
                    noise = 2 * self._sample_uniform(is_active, *points.shape[1:])[rows] - 1
                    points = points.add(noise, alpha=_SMOOTHING_NOISE).clip_(0, 1)
                gradients[rows, columns] += objective(points)[1]
        return gradients

    def _create_objective(self, stage_task: GradientTask, rows: Tensor, columns: Tensor) -> ObjectiveFunction:
        """Return the objective of the images `rows`: towards each one's candidate class in `columns`, or its target."""
        if self._candidates:
            return self._candidates.create_objective(stage_task, rows, columns)
        return create_loss_objective(stage_task, Loss.LOG_ODDS, stage_task.targets)

    def _create_patches(self, indices: Tensor) -> Patches:
        """Return the patches at the flat `indices` of the priorities, with the pixels that a linear model favors."""
        height, width = self._priorities.shape[2:]
        columns, corners = indices // (height * width), torch.stack([indices // width % height, indices % width], dim=2)
        rows = torch.arange(len(indices), device=indices.device)[:, None]
        return Patches(columns, self._clip_corners(corners), self._linear_optima[rows, columns])

    def _clip_corners(self, corners: Tensor) -> Tensor:
        """Return the N×K×2 `corners`, moved so that each patch lies inside its image."""
        return corners.clip(min=0).minimum(self._max_corners)

    def _repaint_every_second(self, mask: Tensor, patches: Patches) -> Patches:
        """Overwrite every second patch in place, with random pixels in `mask` and zeros elsewhere. Return `patches`."""
        patches.pixels[:, 1::2] = self._sample_uniform(mask, *patches.pixels[0, 1::2].shape)
        return patches

    def _sample_uniform(self, mask: Tensor, *shape: int) -> Tensor:
        """Return N×`shape` uniform numbers in [0,1), and zeros for the images outside `mask`.

        Those draw nothing, so that no image's random stream depends on its batch.
        """
        samples = np.zeros((len(mask), *shape), np.float32)
        for row in np.flatnonzero(mask.numpy(force=True)):
            self._task.rngs[row].random(dtype=np.float32, out=samples[row])
        return torch.from_numpy(samples).to(self._task.images.device)


def _run_ascent(
    task: GradientTask, objective: ObjectiveFunction, corners: Tensor, pixels: Tensor, schedule: AscentSchedule
) -> tuple[Tensor, Tensor]:
    """Maximize `objective` in each row's square. Return the best values and their pixels.

    Pixels outside the square take the steps too, which prepares them for a move.
    """
    height, width = task.images.shape[2:]
    tops, lefts = corners.T.reshape(2, -1, 1, 1, 1)
    window = create_interval_mask(tops, task.eps, height).mT & create_interval_mask(lefts, task.eps, width)
    best_values, best_pixels = pixels.new_full((len(pixels),), -torch.inf), pixels
    velocity = pixels.new_zeros(())
    for step in range(schedule.steps):
        values, gradients = objective(pixels.where(window, task.images))
        is_better = values > best_values
        best_values = values.where(is_better, best_values)
        best_pixels = pixels.where(is_better.view(-1, 1, 1, 1), best_pixels)
        velocity = _MOMENTUM * velocity + gradients / L1_NORM.compute_norm(gradients).clip(min=1e-30)
        step_size = compute_cosine_decay(schedule.first_step_size, schedule.last_step_size, step, schedule.steps)
        pixels = pixels.add(velocity.sign(), alpha=step_size).clip_(0, 1)
    return best_values, best_pixels
