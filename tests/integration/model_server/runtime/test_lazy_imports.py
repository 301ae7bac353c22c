"""An ordinary model answers label queries, and is screened for gradient masking, without torch."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path
from tests.support import toys
from tests.support.runtime import GraphStore, get_seeds

runner = GraphStore(Path(sys.argv[1])).create_runner(toys.build_linear_model())
runner.compute_labels(toys.make_images(2), get_seeds)
print(runner.find_masking_operators(), "torch" in sys.modules)
"""


def test_screening_an_ordinary_model_does_not_import_torch(tmp_path, pytestconfig):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True) == "() False\n"
