"""The subprocess that compiles one network for one batch size: `python -m ... JOB_JSON OUTPUT_PATH`."""

import json
import os
import sys
from pathlib import Path
from threading import Thread

import torch
from torch import Tensor
from torch._inductor import standalone_compile
from torch.fx.experimental.proxy_tensor import make_fx

from model_server.runtime.backends.compilation import CONSTANTS_SUFFIX, CompileJob
from model_server.runtime.backends.pytorch import DTYPES, TF32_LOCK, configure_compiled_backward
from model_server.runtime.loader import ModelKey, read_graph
from model_server.runtime.pipeline import Graph
from model_server.runtime.precision import Precision
from model_server.runtime.torch_graph.conversion import simplify_graph
from model_server.runtime.torch_graph.module import GraphModule
from zoogate.files import write_atomically

_NICENESS = 10


def compile_network(job: CompileJob, output_path: Path) -> None:
    """Compile the network of `job`, and write the artifact to `output_path`, with its constants next to it.

    The weights are arguments of the compiled function, so the server keeps one copy of them.
    """
    key = ModelKey(Graph(job.digest, job.batchable), job.shape, "torch", job.noisy)
    graph, noise_shapes = read_graph(key, Path(job.graph_path))
    simplified, precision, device = simplify_graph(graph), Precision(job.precision), torch.device(job.device)
    module = GraphModule(simplified.model.graph, simplified.opset, device).convert_for_tensor_cores(DTYPES[precision])
    weights = module.weights
    inputs = [torch.rand(job.row_count, *shape, device=device) for shape in (job.shape, *noise_shapes.values())]

    def forward(*tensors: Tensor) -> list[Tensor]:
        """Return the logits in a list. `tensors` are the weights followed by the network's inputs."""
        return [module.run_with_weights(tensors[: len(weights)], tensors[len(weights) :])]

    with TF32_LOCK.use_precision(precision), configure_compiled_backward(), torch.set_grad_enabled(job.differentiable):
        module(*inputs)  # It copies the host's constants to the device, which the trace must not repeat.
        traced = make_fx(forward, _error_on_data_dependent_ops=False)(*weights, *inputs)
        constants = _lift_constants(traced)
        inputs[0].requires_grad_(job.differentiable)
        artifact = standalone_compile(traced, [*constants, *weights, *inputs], dynamic_shapes="from_example_inputs")
        logits = artifact(*constants, *weights, *inputs)[0]  # The first run tunes the kernels, and caches the choices.
        if job.differentiable:
            torch.autograd.grad(logits, inputs[0], torch.ones_like(logits))
        with (
            write_atomically(output_path.with_suffix(CONSTANTS_SUFFIX)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            torch.save(constants, file)
        with write_atomically(output_path) as temporary_path:
            artifact.save(path=str(temporary_path), format="binary")


def _lift_constants(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Make the tensors that `traced` holds its first arguments, since a saved artifact omits them, and return them."""
    graph = traced.graph
    constants: list[Tensor] = []
    graph.eliminate_dead_code()
    first_argument = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        with graph.inserting_before(first_argument):
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
        constants.append(getattr(traced, node.target).detach())
        graph.erase_node(node)
    for name, _ in [*traced.named_parameters(remove_duplicate=False), *traced.named_buffers(remove_duplicate=False)]:
        delattr(traced, name)
    traced.recompile()
    return constants


def _exit_with_parent() -> None:
    """Block until stdin closes, as it does when the server exits, and then end this process."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    """Compile the job in `sys.argv[1]`, which is JSON, to the path in `sys.argv[2]`, at a low priority."""
    os.nice(_NICENESS)
    Thread(target=_exit_with_parent, daemon=True).start()
    job = CompileJob(**json.loads(sys.argv[1]))
    if job.device != "cpu":
        torch.cuda.set_device(job.device)
    compile_network(job, Path(sys.argv[2]))


if __name__ == "__main__":
    main()
