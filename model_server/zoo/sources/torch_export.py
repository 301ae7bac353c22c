"""Exports a torch module to the canonical graph, with the module as the reference of the equivalence check."""

from dataclasses import is_dataclass, replace
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from model_server.zoo.canonical import CanonicalModel, SourceMetadata, canonicalize_model
from model_server.zoo.canonical.conversion import ReferenceModel, validate_model_size
from model_server.zoo.canonical.errors import convert_errors, summarize_error
from model_server.zoo.canonical.graph_editor import Array
from model_server.zoo.canonical.label_subgraph import Outputs
from model_server.zoo.canonical.output_selection import select_scores_output
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.module_adapter import call_module, prepare_module, probe_module
from zoogate.errors import InvalidInput

_OPSET = 20  # The first with Gelu.


class _SingleOutputModule(torch.nn.Module):
    """Returns one output of `model`. The names `model` and `pixels` appear in the graph, and so in its digest."""

    def __init__(self, model: torch.nn.Module, output_name: str, *, override_casts: bool, copy_input: bool) -> None:
        """Wrap `model` to return only its output `output_name`, without changing the mode of its submodules."""
        super().__init__()
        self.model = model
        self.output_name = output_name
        self.override_casts = override_casts
        self.copy_input = copy_input
        self.training = False

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Run `model` on `pixels`, or on a copy if `copy_input`, and return only its output `output_name`."""
        if self.copy_input:
            pixels = pixels.clone()
        return flatten_outputs(call_module(self.model, pixels, override_casts=self.override_casts))[self.output_name]


def flatten_outputs(result: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a model's `result`, named by their keys, fields or indices, joined with dots.

    A `result` that is itself a tensor is named "output".
    """
    if is_dataclass(result) and not isinstance(result, dict):
        result = vars(result)
    leaves, _ = pytree.tree_flatten_with_path(result)
    return {
        ".".join(str(key).strip(".[]'") for key in path) or "output": leaf
        for path, leaf in leaves
        if isinstance(leaf, torch.Tensor)
    }


def create_example_input(shape: tuple[int, ...], batch_size: int) -> torch.Tensor:
    """Return a batch of uniform random images in [0,1), each of `shape`. The seed is fixed."""
    return torch.rand(batch_size, *shape, generator=torch.Generator().manual_seed(0))


def convert_module(
    model: torch.nn.Module, shape: tuple[int, ...], options: ImportOptions, metadata: SourceMetadata
) -> CanonicalModel:
    """Put `model` in evaluation mode on the CPU, and return its canonical form.

    `shape` is that of one image, in the module's layout.
    """
    prepare_module(model)
    try:
        # The exporter treats a batch size of 1 as a constant.
        example = create_example_input(shape, 2)
        probe_module(model, example)
    except Exception:
        example = create_example_input(shape, 1)
    return convert_module_with_example(model, example, options, metadata)


def convert_module_with_example(
    model: torch.nn.Module,
    example: torch.Tensor,
    options: ImportOptions,
    metadata: SourceMetadata,
    program: torch.export.ExportedProgram | None = None,
) -> CanonicalModel:
    """Export `model` to ONNX by tracing it on `example`, a valid input batch, and return its canonical form.

    `program` is the exported form of `model`, if it already exists.
    """
    validate_model_size(sum(4 * tensor.numel() for tensor in model.parameters()))
    message = f"The model does not run on an input of {'×'.join(map(str, example.shape))}"
    with convert_errors(message, code="inference_failed", hint="Check --size and --channels."), torch.no_grad():
        _, override_casts = probe_module(model, example)
        pixels = example.clone()
        outputs = _convert_outputs(call_module(model, pixels, override_casts=override_casts))
    scores_name = select_scores_output(outputs, len(example), options)
    if program:
        onnx_model = _export_to_onnx(program, example)
        graph_outputs = onnx_model.graph.output
        graph_outputs[0].CopyFrom(graph_outputs[list(outputs).index(scores_name)])
        del graph_outputs[1:]
    else:
        modifies_input = pixels._version > 0  # A tensor's version counts the in-place operations on it.
        module = _SingleOutputModule(model, scores_name, override_casts=override_casts, copy_input=modifies_input)
        onnx_model = _export_to_onnx(module, example)

    def run_inference(feed: Array) -> Outputs:
        """Run the torch `model` on `feed`, and return its outputs by name, as the reference for the graph."""
        with torch.no_grad():
            return _convert_outputs(call_module(model, torch.tensor(feed), override_casts=override_casts))

    assumptions = metadata.assumptions
    if len(outputs) > 1 and not options.output:
        assumptions += (f"output {scores_name!r}",)
    metadata = replace(metadata, reference=ReferenceModel(run_inference, scores_name), assumptions=assumptions)
    return canonicalize_model(onnx_model, options, metadata)


def _convert_outputs(result: Any) -> Outputs:
    """Return the tensors in a model's `result` as NumPy arrays by name, with floats in float32."""
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True).copy()
        for name, tensor in flatten_outputs(result).items()
    }


def _export_to_onnx(model: torch.nn.Module | torch.export.ExportedProgram, example: torch.Tensor) -> onnx.ModelProto:
    """Return `model` as an ONNX graph; a module gets a dynamic batch axis if possible.

    Raise InvalidInput on failure.
    """
    dynamic_shapes = ({0: torch.export.Dim.AUTO},) if isinstance(model, torch.nn.Module) else None
    try:
        exported = torch.onnx.export(
            model, (example,), dynamic_shapes=dynamic_shapes, opset_version=_OPSET, verbose=False
        )
    except Exception as error:
        root_cause: BaseException = error
        while root_cause.__cause__:
            root_cause = root_cause.__cause__
        raise InvalidInput(
            f"The model could not be exported to ONNX ({summarize_error(root_cause)}).",
            code="export_failed",
            hint="Remove data-dependent control flow, and operators that ONNX lacks.",
        ) from error
    assert exported is not None
    return exported.model_proto
