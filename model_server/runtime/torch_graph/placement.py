"""Finds the tensors that kernels read on the host, where a read does not synchronize with the device."""

from onnx import GraphProto

from model_server.runtime.torch_graph.layers import REDUCTIONS

# Their later inputs are sizes, scales, axes or bounds, which are read on the host.
HOST_ARGUMENT_OPERATORS = {
    *REDUCTIONS,
    *("Clip", "CumSum", "Dropout", "Expand", "Gather", "Pad", "Range", "Reshape", "Resize"),
    *("Slice", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"),
}


def find_host_arguments(graph: GraphProto) -> set[str]:
    """Return the names of the tensors to keep on the host, with those from which they are computed.

    They are the inputs after the first of `HOST_ARGUMENT_OPERATORS` that depend only on constants and shapes.
    """
    static_names = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "Shape" or static_names.issuperset(node.input):
            static_names.update(node.output)
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type != "Shape" and not names.isdisjoint(node.output):
            names.update(filter(None, node.input))
        elif node.op_type in HOST_ARGUMENT_OPERATORS:
            names.update(name for name in node.input[1:] if name and name in static_names)
    return names
