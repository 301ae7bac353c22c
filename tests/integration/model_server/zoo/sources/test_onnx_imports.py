"""Importing an ONNX file loads only the libraries that it needs."""

import subprocess
import sys

import onnx

from tests.support import toys

SCRIPT = """import sys
from model_server.zoo.import_options import ImportOptions
assert not {"numpy", "onnx"} & set(sys.modules)
from model_server.zoo.sources import import_model
import_model(sys.argv[1], ImportOptions())
assert "torch" not in sys.modules"""


def test_an_onnx_file_is_imported_without_output_and_without_torch(tmp_path):
    onnx.save(toys.build_linear_model(), tmp_path / "model.onnx")
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
