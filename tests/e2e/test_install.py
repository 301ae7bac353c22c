"""The built wheel and the repository's URL give working commands outside the checkout, and CUDA's libraries resolve."""

import os
import site
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from tests.support import toys
from tests.support.cuda_libraries import find_unresolved_libraries
from tests.support.deployment import read_results

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF dependencies")
def test_the_cuda_provider_needs_only_installed_packages_and_the_driver():
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this build of ONNX Runtime has no CUDA provider")
    assert find_unresolved_libraries(Path(onnxruntime.__file__).parents[1]) == {"libcuda.so.1"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_an_attack(isolated_server, write_toy_data, tmp_path, source):
    def run_command(*command):
        subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"PYTHONPATH": ""})

    run_command(sys.executable, "-m", "venv", "venv")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir=dist", ROOT)
        package = next((tmp_path / "dist").glob("*.whl"))
    run_command("venv/bin/pip", "install", "--no-deps", package)
    # Reuse this environment's dependencies. A path in a .pth file does not activate the editable install.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    data = write_toy_data(toys.make_images(2))
    options = ["--local", "--model=linear.onnx", f"--data={data}", "--eps=0.2", "--out=out"]
    run_command("venv/bin/attack-client", "run", "pgd", *options)
    run_command("venv/bin/model-server", "audit", "verify", "--home=out/gateway", "--receipts=out")
    assert all(row["success"] for row in read_results(tmp_path / "out"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/zoogate/v1/gateway.proto"))
