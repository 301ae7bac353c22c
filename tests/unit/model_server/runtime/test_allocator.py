"""`is_out_of_memory` matches error text, so it is tested on the errors that the installed libraries raise."""

import numpy as np
import onnx.parser
import pytest
import torch

from model_server.runtime.allocator import is_out_of_memory
from model_server.runtime.backends.onnxruntime import open_session

EXABYTE = 2**60  # Beyond any address space, so the allocation fails at once.


def allocate_in_onnx_runtime(byte_count):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} fill (int64[1] shape) => (float[N] y) {{ y = ConstantOfShape(shape) }}")
    return open_session(model.SerializeToString()).run(None, {"shape": np.array([byte_count // 4])})


@pytest.mark.parametrize(
    "allocate_bytes",
    [
        pytest.param(lambda count: np.empty(count, np.uint8), id="numpy"),
        pytest.param(lambda count: torch.empty(count, dtype=torch.uint8), id="torch"),
        pytest.param(allocate_in_onnx_runtime, id="onnxruntime"),
    ],
)
@pytest.mark.parametrize(("byte_count", "expected"), [(EXABYTE, True), (-4, False)])
def test_only_a_failed_allocation_is_out_of_memory(allocate_bytes, byte_count, expected):
    with pytest.raises(Exception) as raised:
        allocate_bytes(byte_count)
    assert is_out_of_memory(raised.value) == expected, raised.value


def test_torchs_own_error_type_is_out_of_memory_whatever_its_message():
    assert is_out_of_memory(torch.OutOfMemoryError("Tried to reserve 2.00 GiB."))
