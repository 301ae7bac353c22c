"""Fuses the patterns that exporters decompose, for which torch has one faster kernel."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from onnx import NodeProto, helper
from torch import Tensor
from torch.nn import functional

from model_server.runtime.torch_graph.kernel import Kernel, get_attributes
from model_server.runtime.torch_graph.layers import is_torch_hard_sigmoid


def compute_attention(query: Tensor, transposed_key: Tensor, value: Tensor) -> Any:
    """Return softmax(query × key) × value, without keeping the weights for the backward pass."""
    if query.ndim == 4 and query.shape[:2] == transposed_key.shape[:2] == value.shape[:2] and value.ndim == 4:
        key = transposed_key.mT
        key = key if key.stride(-1) == 1 else key.contiguous()
        return functional.scaled_dot_product_attention(query, key, value, scale=1)
    return (query @ transposed_key).softmax(-1) @ value


FUSED: dict[str, Kernel] = {"FusedAttention": compute_attention, "FusedSilu": functional.silu}


def fuse_nodes(nodes: Iterable[NodeProto], reader_counts: Counter[str]) -> list[NodeProto]:
    """Return `nodes` with each decomposed SiLU, HardSwish and attention replaced by a single node.

    `reader_counts` has each tensor's number of readers. A pattern is kept if an inner tensor has more than one.
    """
    fused_nodes: dict[str, NodeProto] = {}  # By first output, in order.

    def get_producer(name: str, operator: str) -> NodeProto | None:
        """Return the node that computes `name`, if it is an `operator` and `name` has no other reader.

        Otherwise return None.
        """
        node = fused_nodes.get(name)
        return node if node and node.op_type == operator and not node.domain and reader_counts[name] == 1 else None

    def match_pattern(node: NodeProto) -> tuple[str, list[str], list[NodeProto]] | None:
        """Return the fused operator that ends at `node`, its inputs, and the earlier nodes that it absorbs.

        Return None if no pattern ends there.
        """
        if node.op_type == "Mul":
            for x, gate in (node.input, reversed(node.input)):
                sigmoid = get_producer(gate, "Sigmoid")
                if sigmoid and sigmoid.input[0] == x:
                    return "FusedSilu", [x], [sigmoid]
                sigmoid = get_producer(gate, "HardSigmoid")
                if sigmoid and sigmoid.input[0] == x and is_torch_hard_sigmoid(**get_attributes(sigmoid)):
                    return "HardSwish", [x], [sigmoid]
        softmax = get_producer(node.input[0], "Softmax") if node.op_type == "MatMul" else None
        if softmax and get_attributes(softmax).get("axis", -1) == -1:
            scores = get_producer(softmax.input[0], "MatMul")
            if scores:
                return "FusedAttention", [*scores.input, node.input[1]], [softmax, scores]
        return None

    for node in nodes:
        match = match_pattern(node)
        if match:
            operator, inputs, absorbed_nodes = match
            for absorbed in absorbed_nodes:
                del fused_nodes[absorbed.output[0]]
            node = helper.make_node(operator, inputs, list(node.output))
        fused_nodes[next(name for name in node.output if name)] = node
    return list(fused_nodes.values())
