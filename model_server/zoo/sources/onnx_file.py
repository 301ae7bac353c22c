"""The source FILE.onnx, with any external data files in its directory."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from model_server.zoo.canonical import CanonicalModel, SourceMetadata, canonicalize_model
from model_server.zoo.canonical.conversion import validate_model_size
from model_server.zoo.canonical.errors import convert_errors
from model_server.zoo.canonical.graph_editor import get_subgraphs, iterate_graphs
from model_server.zoo.import_options import ImportOptions
from model_server.zoo.sources.files import create_invalid_file_error, validate_model_file
from zoogate.errors import InvalidInput

_HINT = "Download or export it again."


def load_model(name: str, options: ImportOptions) -> CanonicalModel:
    """Read the ONNX file at the path `name`, and return its canonical form.

    Raise InvalidInput if the file is invalid or too large.
    """
    options.reject_options(("weights",), "an ONNX file, which has its own weights")
    path = validate_model_file(name)
    validate_model_size(path.stat().st_size)
    with convert_errors(f"{path} is not a valid ONNX file", code="invalid_model_file", hint=_HINT):
        model = onnx.load_model_from_string(path.read_bytes())
    if not model.graph.node or not model.graph.output:
        raise create_invalid_file_error(path, "contains no ONNX graph")
    _inline_external_data(model, path)
    return canonicalize_model(model, options, SourceMetadata())


def _inline_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Load every external tensor: ONNX Runtime would resolve any that remained against the working directory.

    `model` is modified in place. Raise InvalidInput for a data file that is missing, or outside the directory of
    `path`.
    """
    directory = path.parent.resolve()
    tensors = [tensor for tensor in _iterate_tensors(model) if external_data_helper.uses_external_data(tensor)]
    size_bytes = path.stat().st_size
    for location in {external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors}:
        data_path = directory / location
        hint = f"Copy the data file into {directory}."
        if not data_path.resolve().is_relative_to(directory):
            message = f"{path} refers to weights outside its directory ({location})."
            raise InvalidInput(message, code="external_data_outside_directory", value=location, hint=hint)
        if not data_path.is_file():
            message = f"{path} stores its weights in {location}, which is missing."
            raise InvalidInput(message, code="external_data_not_found", value=location, hint=hint)
        size_bytes += validate_model_file(data_path).stat().st_size
    validate_model_size(size_bytes)
    with convert_errors(f"The external weights of {path} could not be read", code="invalid_model_file", hint=_HINT):
        for tensor in tensors:
            external_data_helper.load_external_data_for_tensor(tensor, str(directory))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the dense and sparse tensors of all initializers and attributes, in subgraphs and local functions too."""
    function_nodes = [node for function in model.functions for node in function.node]
    root_graphs = [model.graph, *(subgraph for node in function_nodes for subgraph in get_subgraphs(node))]
    graphs = [graph for root in root_graphs for graph in iterate_graphs(root)]
    nodes = [*function_nodes, *(node for graph in graphs for node in graph.node)]
    sparse_tensors: list[onnx.SparseTensorProto] = []
    for graph in graphs:
        yield from graph.initializer
        sparse_tensors += graph.sparse_initializer
    for node in nodes:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            sparse_tensors.append(attribute.sparse_tensor)
    for sparse_tensor in sparse_tensors:
        yield from (sparse_tensor.values, sparse_tensor.indices)
