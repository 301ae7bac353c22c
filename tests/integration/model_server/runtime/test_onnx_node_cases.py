"""ONNX's own node test cases: an operator's torch implementation gives the expected outputs, or is rejected."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from model_server.runtime.backends.onnxruntime import open_session
from model_server.runtime.torch_graph.module import KERNELS, GraphModule
from tests.support.simulated_device import simulate_device

DTYPES = {np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64", "uint8", "int8", "bool")}
# Training mode, reductions of empty tensors, and a crop that is longer than its axis.
REJECTED_KERNEL_CASES = ("training", "reduce_max_empty_set", "reduce_min_empty_set", "constant_pad_negative_pads")
# Common in classifiers, and converted by onnx2pytorch.
REQUIRED_FALLBACKS = {"ConvTranspose", "DepthToSpace", "Einsum", "Elu", "Erf", "Exp", "GlobalMaxPool", "LeakyRelu"}
REQUIRED_FALLBACKS |= {"GroupNormalization", "Max", "Mish", "Pow", "PRelu", "Selu", "Softplus", "Sqrt", "Tanh", "Where"}
# Its divisor counts the overhang of ceil_mode. ONNX Runtime, which serves the logits, does not count it.
ONNX_RUNTIME_ORACLE_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@pytest.fixture(scope="module")
def cases_by_operator():
    """Return the single-node cases whose inputs and outputs are tensors with a dtype in DTYPES."""
    cases = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases()
    for case in all_cases:
        inputs, outputs = case.data_sets[0]
        values = map(to_array, [*inputs, *outputs])
        is_numeric = all(isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPES for value in values)
        if inputs and is_numeric and "_expanded" not in case.name:
            cases[case.model.graph.node[0].op_type].append(case)
    return cases


def build_module(case, output_index=0, device="cpu"):
    """Return the module and its input. As in a classifier, every input but the first is a constant."""
    graph, arrays = case.model.graph, [np.array(to_array(value)) for value in case.data_sets[0][0]]
    constants = [numpy_helper.from_array(array, entry.name) for array, entry in zip(arrays, graph.input, strict=True)]
    graph = helper.make_graph(graph.node, case.name, graph.input[:1], [graph.output[output_index]], constants[1:])
    module = GraphModule(graph, case.model.opset_import[0].version, torch.device(device))
    return module, torch.from_numpy(arrays[0]).to(device)


def compute_output(case, output_index):
    """GraphModule casts its output to the dtype of its first input, so a float64 input is prepended."""
    module, x = build_module(case, output_index)
    module.input_names.insert(0, "output dtype")
    return module(torch.zeros(0, dtype=torch.float64), x).numpy(force=True)


def get_expected_outputs(case):
    inputs, outputs = case.data_sets[0]
    if case.name != ONNX_RUNTIME_ORACLE_CASE:
        return [np.asarray(to_array(output)) for output in outputs]
    model = helper.make_model(case.model.graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    return open_session(model.SerializeToString()).run(None, {"x": inputs[0]})


def is_required(operator, case):
    is_rejected = any(marker in case.name for marker in REJECTED_KERNEL_CASES)
    return operator in REQUIRED_FALLBACKS or (operator in KERNELS and not is_rejected)


def list_float32_cases(cases_by_operator, operators):
    cases = [case for operator in operators for case in cases_by_operator[operator] if is_required(operator, case)]
    return [case for case in cases if to_array(case.data_sets[0][0][0]).dtype == np.float32]


@pytest.mark.filterwarnings("ignore")
def test_each_case_is_correct_or_rejected_and_no_common_operator_is_rejected(cases_by_operator):
    failures = {}
    for operator, cases in cases_by_operator.items():
        for case in cases:
            for output_index, expected in enumerate(get_expected_outputs(case)):
                try:
                    actual = compute_output(case, output_index)
                except Exception as error:  # convert_to_torch() reports any exception as NoGradientError.
                    if is_required(operator, case):
                        failures[case.name] = repr(error)
                    continue
                tolerances = {"rtol": max(case.rtol, 2e-3), "atol": max(case.atol, 1e-5), "equal_nan": True}
                if actual.shape != expected.shape or not np.allclose(actual, expected, **tolerances):
                    failures[case.name] = "incorrect output"
    assert failures == {}
    assert len(cases_by_operator["Resize"]) >= 39
    assert all(cases_by_operator[operator] for operator in REQUIRED_FALLBACKS)


class HostCopyCounter(TorchDispatchMode):
    copy_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.copy_count += operator is torch.ops.aten._to_copy.default and args[0].is_cpu and not result.is_cpu
        return result


def test_a_second_call_transfers_nothing_between_host_and_device(cases_by_operator):
    """A CUDA graph cannot capture a transfer. Range's input is a host value in a classifier."""
    operators = sorted({*KERNELS, *REQUIRED_FALLBACKS} - {"Range", "Shape"})
    with simulate_device() as simulation:
        for case in list_float32_cases(cases_by_operator, operators):
            module, x = build_module(case, device=simulation.device)
            module(x.requires_grad_())
            with HostCopyCounter() as counter:
                output = module(x)
                if output.requires_grad:  # A comparison has no gradient.
                    torch.autograd.grad(output, x, torch.ones_like(output))
            assert (simulation.host_reads, counter.copy_count) == ([], 0), case.name


def test_resize_and_pooling_are_traceable_and_run_in_float16(cases_by_operator):
    for case in list_float32_cases(cases_by_operator, ["Resize", "AveragePool", "MaxPool", "LpPool"]):
        module, x = build_module(case)
        expected = module(x)
        traced = make_fx(module.forward, _error_on_data_dependent_ops=False)(torch.zeros_like(x))
        torch.testing.assert_close(traced(x), expected, msg=case.name)
        if x.ndim < 5:  # torch has no float16 avg_pool3d on a CPU.
            torch.testing.assert_close(module(x.half()).float(), expected, atol=0.02, rtol=0.01, msg=case.name)
