"""Gives comparisons the derivative of a sigmoid, up to the Cast or Where that turns their result into numbers."""

from functools import partial

import torch
from torch import Tensor

from model_server.runtime.masking.derivative_fit import compute_bandwidth
from model_server.runtime.masking.operators import LAYOUT_OPERATORS
from model_server.runtime.masking.trace import Trace
from model_server.runtime.torch_graph.kernel import Kernel, move_to_device
from model_server.runtime.torch_graph.step import Step

_COMPARISON_SIGNS = {"Greater": 1, "GreaterOrEqual": 1, "Less": -1, "LessOrEqual": -1}
_LOGIC_KERNELS: dict[str, Kernel] = {
    "Not": lambda p: 1 - p,
    "And": lambda p, q: p * q,
    "Or": lambda p, q: p + q - p * q,
    "Xor": lambda p, q: p + q - 2 * p * q,
    "Cast": lambda p: p,
}
_LOGISTIC_DEVIATION = 1.8  # The standard deviation of the logistic distribution.
_ONE_HOT_OPERATORS = ("Equal", "OneHot")
_MAX_ONE_HOT_DEPTH = 4  # The steps between a one-hot code and the scores that it encodes.
# A jump changes the output more than any smooth path beside it. The default mode still follows those paths.
_ONE_HOT_GAIN = 100


def relax_comparisons(trace: Trace, skipped_outputs: set[str]) -> tuple[dict[str, Step], list[str]]:
    """Return the steps to insert, each keyed by the tensor whose producer it follows, and descriptions of them.

    Each boolean tensor gets a probability, under a name of its own, which carries the derivative. There is a
    description for each Cast or Where that receives one. Steps whose output is in `skipped_outputs` are ignored.
    """
    steps: dict[str, Step] = {}
    sources: dict[str, str] = {}  # For each tensor with a probability: the comparison operator that it comes from.
    descriptions = []
    producers = {name: step for step in trace.steps for name in step.outputs}
    for step in trace.steps:
        operator, output = step.onnx_operator, step.outputs[0]
        if output in skipped_outputs or not trace.is_variable(output):
            continue
        source = next((sources[name] for name in step.inputs if name in sources), None)
        inputs = tuple(_get_probability_name(name) if name in sources else name for name in step.inputs)
        kernel = _build_sigmoid_kernel(trace, step) if operator in _COMPARISON_SIGNS else None
        scores_name = _find_one_hot_source(trace, step, producers) if operator in _ONE_HOT_OPERATORS else None
        if kernel:
            source, inputs = operator, step.inputs
        elif scores_name:
            source, inputs, kernel = "ArgMax", (scores_name,), _relax_one_hot
        elif source is None:
            continue
        elif operator in ("Cast", "Where") and trace.values[output].is_floating_point():
            kernel = partial(_call_with_floats, _attach_probability)
            steps[output] = Step("SoftSelection", kernel, (output, inputs[0], *step.inputs[1:]), (output,))
            descriptions.append(f"{source}, {operator}: threshold")
            continue
        elif operator in _LOGIC_KERNELS:
            kernel = partial(_call_with_floats, _LOGIC_KERNELS[operator])
        elif operator in LAYOUT_OPERATORS and step.operator == operator and step.inputs[0] in sources:
            kernel = step.kernel
        else:
            continue
        sources[output] = source
        steps[output] = Step("SoftLogic", kernel, inputs, (_get_probability_name(output),))
    return steps, descriptions


def _get_probability_name(name: str) -> str:
    """Return the name of the tensor that holds the relaxed probability of the boolean tensor `name`."""
    return f"{name}/zoogate/probability"


def _build_sigmoid_kernel(trace: Trace, step: Step) -> Kernel | None:
    """Return a kernel that maps the operands of the comparison `step` to a sigmoid of their scaled difference.

    It approaches 1 where the comparison is true. Return None unless a float operand varies in `trace`.
    """
    variables = [trace.values[name] for name in step.inputs if trace.is_variable(name)]
    bandwidth = max(compute_bandwidth(value) if value.is_floating_point() else 0 for value in variables)
    if not 0 < bandwidth < torch.inf:
        return None
    gain = _COMPARISON_SIGNS[step.onnx_operator] * _LOGISTIC_DEVIATION / bandwidth
    return partial(_call_with_floats, lambda a, b: torch.sigmoid(gain * (a - b)))


def _find_one_hot_source(trace: Trace, step: Step, producers: dict[str, Step]) -> str | None:
    """Return the name of the scores whose argmax over the last axis `step` encodes, or None if there are none."""
    one_hot, names = trace.values[step.outputs[0]], list(step.inputs)
    for _ in range(_MAX_ONE_HOT_DEPTH):
        names = list(filter(trace.is_variable, names))
        for name in names:
            scores = trace.values[name]
            is_comparable = scores.is_floating_point() and scores.shape == one_hot.shape and scores.ndim > 1
            if is_comparable and torch.equal(scores == scores.amax(dim=-1, keepdim=True), one_hot != 0):
                return name
        names = [operand for name in names if name in producers for operand in producers[name].inputs]
    return None


def _relax_one_hot(scores: Tensor) -> Tensor:
    """Return `_ONE_HOT_GAIN` × log-softmax of `scores`, whose derivative replaces that of their one-hot argmax.

    Unlike the derivative of the softmax, it does not vanish far from a tie. The values are not used.
    """
    return _ONE_HOT_GAIN * scores.log_softmax(dim=-1)


def _call_with_floats(kernel: Kernel, *inputs: Tensor) -> Tensor:
    """Call `kernel` with `inputs` on one device, and with boolean and integer ones as floats."""
    device = next((value.device for value in inputs if not value.is_cpu), inputs[0].device)
    operands = [move_to_device(value, device) for value in inputs]
    result: Tensor = kernel(*(value if value.is_floating_point() else value.float() for value in operands))
    return result


def _attach_probability(value: Tensor, probability: Tensor, *branches: Tensor) -> Tensor:
    """Return `value`, the output of a Cast or a Where, with a derivative through its condition's `probability`.

    That derivative is 1 for a Cast, and the first of the two `branches` minus the second for a Where.
    """
    jump = (branches[0] - branches[1]).detach().nan_to_num(0, 0, 0) if branches else 1
    return value + (jump * (probability - probability.detach())).to(value.dtype)
