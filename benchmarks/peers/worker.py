"""Runs jobs in the peers' environment. Each input line is a JSON list: a job, its result's path and a thread count."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache, partial
from math import inf
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from attack_client.data import open_dataset
from benchmarks.peers import jobs
from benchmarks.peers.jobs import PeerJob, PeerResult
from benchmarks.peers.query_counter import PassCounter, QueryCounter, StopAttack
from benchmarks.peers.sparse_counter import SparseCounter
from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph import convert_to_torch


def run_job(job: PeerJob, thread_count: int) -> PeerResult:
    """Run the job's recipe on its images at each ε, and return the distances, query counts and time."""
    sys.modules["visdom"] = SimpleNamespace(Visdom=None)  # type: ignore[assignment]  # adv_lib imports it for plots.
    from benchmarks.peers import recipes, sparse_recipes

    run_recipe = partial((vars(recipes) | vars(sparse_recipes))[f"run_{job.recipe}"], **job.settings)
    torch.set_num_threads(thread_count)
    torch.manual_seed(0)
    np.random.seed(0)
    module = _load_module(job.model)
    session = open_session(jobs.get_served_graph_path(job.model), threads=thread_count)

    def compute_logits(points: Tensor) -> Tensor:
        """Return the logits of `points` from ONNX Runtime, without gradients."""
        return torch.from_numpy(session.run(None, {"images": points.numpy(force=True)})[0])

    images, labels = _select_images(job, compute_logits)
    pass_counter = PassCounter(module)
    attacked_model: nn.Module | None = None  # By default the attack gets the query counter.
    if job.surrogate:
        attacked_model = _load_module(job.surrogate)
    elif job.is_timed:
        attacked_model = pass_counter
    if job.is_timed:
        module(images.clone().requires_grad_()).sum().backward()  # Warm-up, which the server gets too.

    victim = compute_logits if job.max_queries else module
    batch_size = 1 if job.max_queries else job.image_count
    counter_class = SparseCounter if job.norm in ("l0", "patch") else QueryCounter
    counters = []
    seconds = 0.0
    for eps in job.epsilons or [None]:
        for image_batch, label_batch in zip(images.split(batch_size), labels.split(batch_size), strict=True):
            counter = counter_class(victim, image_batch, label_batch, job.norm, eps or inf, job.max_queries)
            counters.append(counter)
            start_time = time.perf_counter()
            with suppress(StopAttack):
                examples = run_recipe(attacked_model or counter, image_batch, label_batch, job.norm, eps)
                if examples is not None:
                    seconds += time.perf_counter() - start_time
                    counter(examples.detach())
    checkpoint_distances = [list(map(counter.get_distance_at, job.query_checkpoints)) for counter in counters]
    return PeerResult(
        images=images.numpy(),
        labels=labels.numpy(),
        distances=torch.cat([counter.distances for counter in counters]).view(-1, job.image_count).numpy(),
        queries=torch.cat([counter.queries for counter in counters]).view(-1, job.image_count).numpy(),
        checkpoint_distances=np.array(checkpoint_distances),
        pass_count=pass_counter.pass_count,
        seconds=seconds,
    )


@cache
def _load_module(name: str) -> nn.Module:
    """Return the fastest float32 form with torch's public operators: frozen, batch norms folded, channels-last."""
    return convert_to_torch(jobs.get_served_graph_path(name), "cpu")


def _select_images(job: PeerJob, model: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the images and labels of `job`, from ImageNet for a model of 1,000 classes and otherwise from CIFAR-10."""
    card = jobs.open_harness_zoo().get_entry(job.model).card
    if card.classes == 1000:
        dataset = open_dataset(jobs.get_data_directory() / "imagenet", card)
        first_index = job.first_index // 10
    else:
        dataset = open_dataset(jobs.get_cifar10_test_path(), card)
        first_index = job.first_index
    end = job.skip_count + job.image_count
    indices = range(first_index, min(first_index + 3 * end, len(dataset)))
    images = torch.from_numpy(np.stack([dataset.read_image(index) for index in indices]))
    labels = torch.tensor([dataset.get_label(index) for index in indices])
    if job.correct_only:
        is_correct = model(images).argmax(dim=1) == labels
        images, labels = images[is_correct], labels[is_correct]
    return images[job.skip_count : end], labels[job.skip_count : end]


if __name__ == "__main__":
    for job_fields, result_path, thread_count in map(json.loads, sys.stdin):
        with redirect_stdout(sys.stderr):
            run_job(PeerJob(**job_fields), thread_count or os.process_cpu_count() or 1).write_file(Path(result_path))
        print(flush=True)
