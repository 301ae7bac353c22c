"""One operator of a graph, as the module runs it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from model_server.runtime.torch_graph.kernel import Kernel

FALLBACK = "Fallback"  # The operator of a step that onnx2pytorch converted.


@dataclass(frozen=True)
class Step:
    """A call of `kernel` on the tensors named `inputs`, whose results are named `outputs`."""

    operator: str
    kernel: Kernel
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def onnx_operator(self) -> str:
        """The same as `operator`, except that a fallback step gives its node's ONNX operator instead of FALLBACK."""
        return getattr(self.kernel, "operator", self.operator)


def count_readers(steps: Sequence[Step], output: str) -> Counter[str]:
    """Return how many step inputs read each tensor. The graph's `output` counts as one more."""
    return Counter([output, *(name for step in steps for name in step.inputs)])
