"""`summarize_error` edits other libraries' messages, so it is tested on those of the installed ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

from model_server.runtime.backends.onnxruntime import open_session
from model_server.zoo.canonical.errors import summarize_error


def test_summary_keeps_the_cause_and_drops_the_status_prefix_and_source_location():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        "reshape (float[N] x) => (float[3] y) <int64[1] shape = {3}> { y = Reshape(x, shape) }"
    )
    session = open_session(model.SerializeToString())
    with pytest.raises(Exception, match=r"ONNXRuntimeError.*\.h:\d+") as raised:
        session.run(None, {"x": np.zeros(2, np.float32)})
    summary = summarize_error(raised.value)
    assert "cannot be reshaped" in summary
    assert not any(detail in summary for detail in ("ONNXRuntimeError", ".h:", "was false", "\n"))


def test_summary_of_an_error_without_a_message_is_its_type():
    assert summarize_error(KeyError()) == "KeyError"
