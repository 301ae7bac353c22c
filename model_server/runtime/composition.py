"""Runs a pipeline in torch: its defenses around its graphs, whichever engine those are loaded in."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import log

import torch
from torch import Tensor

from model_server.defenses import DefenseSpec
from model_server.defenses.contract import Backward, Draws, Model, Noise
from model_server.runtime.backends.pytorch import configure_threads
from model_server.runtime.cpu_scheduler import yield_cpu
from model_server.runtime.loader import ModelKey, Network
from model_server.runtime.pipeline import Graph, Pipeline
from zoogate.arrays import Floats

Networks = Mapping[ModelKey, Network]
NetworkCaller = Callable[..., Tensor]  # Takes a network and its input tensors, and returns logits.


def compute_defended_logits(pipeline: Pipeline, networks: Networks, images: Floats, seeds: list[int]) -> Floats:
    """Return the N×classes logits of `pipeline` for `images`, with `networks` that are loaded in ONNX Runtime.

    `seeds` has one seed for each image, for the random defenses; it is empty for a deterministic model.
    """
    with torch.inference_mode():
        return compose_model(pipeline, networks, call_on_host, Draws(seeds))(torch.tensor(images)).numpy()


def call_on_host(network: Network, *inputs: Tensor) -> Tensor:
    """Return the logits of a `network` that takes NumPy arrays, as a tensor on the device of `inputs`."""
    return torch.from_numpy(network(*(tensor.numpy(force=True) for tensor in inputs))).to(inputs[0].device)


def compose_model(
    part: Pipeline | Graph,
    networks: Networks,
    call: NetworkCaller,
    draws: Draws,
    noise: Noise | None = None,
    forces_bpda: bool = False,
) -> Model:
    """Return the function from images to logits for `part`: its defenses around its graphs or ensemble members.

    `call` runs one of `networks`, `draws` supplies the random numbers, and `noise` is an outer defense's convolution
    noise. With `forces_bpda`, defenses ignore `backward=exact`.
    """
    configure_threads()
    if isinstance(part, Graph):
        key = next(key for key in networks if key.graph == part and key.noisy == (noise is not None))
        return partial(_run_graph, networks[key], call, draws, noise)
    for spec in part.defenses:
        noise = spec.convolution_noise or noise
    members = [compose_model(member, networks, call, draws, noise, forces_bpda) for member in part.members]
    model = members[0] if len(members) == 1 else partial(_average_probabilities, members)
    for spec in reversed(part.defenses):
        if forces_bpda and spec.has_exact_backward:
            spec = replace(spec, settings=spec.settings | {"backward": Backward.STAND_IN})
        model = _apply_defense(model, spec, draws)
    return model


def _apply_defense(model: Model, spec: DefenseSpec, draws: Draws) -> Model:
    """Return `model` wrapped in the defense of `spec`."""
    return lambda images: spec.defense.apply(model, images, draws, **spec.settings)


def _run_graph(network: Network, call: NetworkCaller, draws: Draws, noise: Noise | None, images: Tensor) -> Tensor:
    """Return the logits of one network pass, with convolution `noise` if given. It is a CPU preemption point."""
    yield_cpu()
    if noise is None:
        return call(network, images)
    first_sample, *later_samples = (draws.normal(images, *shape) for shape in network.noise_shapes)
    return call(network, images, noise.first * first_sample, *(noise.later * sample for sample in later_samples))


def _average_probabilities(members: list[Model], images: Tensor) -> Tensor:
    """Return the logarithm of the members' mean softmax, as the ensemble's logits.

    Summing in log space keeps the gradient of a confident ensemble from underflowing.
    """
    log_probabilities = torch.stack([member(images).log_softmax(dim=1) for member in members])
    return log_probabilities.logsumexp(dim=0) - log(len(members))
