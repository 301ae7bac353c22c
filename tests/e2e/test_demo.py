"""Runs examples/demo.py as `make demo` does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO_PATH = Path(__file__).parents[2] / "examples/demo.py"


@pytest.mark.slow
@pytest.mark.hub
def test_the_demo_finds_crossing_curves_and_passes_the_audit(tmp_path):
    result = subprocess.run([sys.executable, DEMO_PATH, tmp_path], stdout=subprocess.PIPE, text=True, check=True)
    print(result.stdout)
    text = " ".join(result.stdout.split())

    intervals = [(float(low), float(high)) for low, high in re.findall(r"\[([\d.]+)%, ([\d.]+)%\]", text)]
    standard_clean, robust_clean, standard_attacked, robust_attacked = intervals
    assert standard_clean[0] > robust_clean[1]
    assert robust_attacked[0] > standard_attacked[1]
    assert "the curves cross" in text
    assert "and as 'guacamole'" in text

    for model in ("standard", "robust"):
        for access in ("gradient", "scores", "label"):
            assert re.search(rf"demo {model} {access} [1-9]", text)
    assert "The ledger is intact" in text
    report_paths = re.findall(r"^Report: (/.*)$", result.stdout, re.MULTILINE)
    assert [Path(path).is_file() for path in report_paths] == [True, True]
