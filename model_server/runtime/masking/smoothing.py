"""Builds the surrogate network that answers gradient queries in the SMOOTHED mode."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from model_server.runtime.masking.blocks import find_masking_blocks
from model_server.runtime.masking.comparisons import relax_comparisons
from model_server.runtime.masking.output_head import find_masking_head
from model_server.runtime.masking.screening import are_logits_saturated, create_probe_inputs
from model_server.runtime.masking.trace import Trace
from model_server.runtime.torch_graph.module import GraphModule
from model_server.runtime.torch_graph.step import Step

_SATURATED_LOGITS = "logits: large enough to saturate the softmax"


@dataclass(frozen=True)
class Surrogate:
    """A network with smooth derivatives in place of those that mask gradients. Its logits are never served."""

    module: GraphModule  # It shares the weights of the served module.
    batchable: bool
    descriptions: tuple[str, ...]  # Of the parts that mask gradients. Empty for an ordinary network.


def build_surrogate(module: GraphModule, input_shapes: Sequence[Sequence[int]], batchable: bool) -> Surrogate:
    """Return a copy of `module` with smooth derivatives for the parts that mask gradients, and their descriptions.

    `input_shapes` are those of the module's inputs for one image.
    """
    inputs = [torch.from_numpy(array).to(module.device) for array in create_probe_inputs(input_shapes, batchable)]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        trace = Trace(module, inputs)
        head = find_masking_head(trace, module.output_name)
        head_outputs = {name for step in head.block.steps for name in step.outputs} if head else set()
        blocks, resolved_names = find_masking_blocks(trace, head_outputs)
        inserted_steps, descriptions = relax_comparisons(trace, resolved_names)
    for smoothed in reversed(blocks):
        inserted_steps[smoothed.block.output] = smoothed.build_step()
        descriptions.append(smoothed.description)
    if head:
        inserted_steps[module.output_name] = head.build_step()
        descriptions.append(head.description)
    if are_logits_saturated(trace.values[module.output_name].float().numpy(force=True)):
        descriptions.append(_SATURATED_LOGITS)  # The losses use a temperature in this mode.
    steps = []
    for step in module.steps:
        steps.append(step)
        if step.outputs[0] in inserted_steps:
            steps.append(inserted_steps[step.outputs[0]])
    counts = Counter(descriptions)
    return Surrogate(
        module.replace_steps(_remove_unused_steps(steps, module.output_name)),
        batchable,
        tuple(text if count == 1 else f"{text} ({count} times)" for text, count in counts.items()),
    )


def _remove_unused_steps(steps: Sequence[Step], output: str) -> list[Step]:
    """Return the `steps` on which the tensor `output` depends, in order."""
    live_names, used_steps = {output}, []
    for step in reversed(steps):
        if not live_names.isdisjoint(step.outputs):
            live_names = live_names.difference(step.outputs).union(step.inputs)
            used_steps.append(step)
    return used_steps[::-1]
