"""The Dockerfile: its commands in a clean environment, and its image if a Docker engine is available."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import docker
import pytest
import torch
from PIL import Image

from tests.support import toys
from tests.support.certificates import write_certificates
from tests.support.cuda_libraries import find_unresolved_libraries
from tests.support.deployment import read_results, wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]

REPOSITORY_ROOT = Path(__file__).parents[2]


def read_instructions(stage, keyword):
    """Return the arguments of each `keyword` instruction in `stage`, preceded by those of its base stages."""
    dockerfile = (REPOSITORY_ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    stage_pattern = rf"^FROM (?P<base>\S+) AS {stage}\n(?P<body>.*?)(?=^FROM |\Z)"
    match = re.search(stage_pattern, dockerfile, re.MULTILINE | re.DOTALL)
    if match is None:
        return []
    return read_instructions(match["base"], keyword) + re.findall(rf"^{keyword} (.*)", match["body"], re.MULTILINE)


class SimulatedImage:
    """Runs a Dockerfile target's instructions with the directory `root` as the image's root, as the current user."""

    def __init__(self, target, root):
        self.target = target
        self.root = root
        self.environment = self._build_environment()
        source_directory = root / "src"
        self._copy_build_context(source_directory)
        _create_user_command, *install_commands = read_instructions(f"{target}-build", "RUN")
        for command in map(self._relocate_paths, install_commands):
            subprocess.run(command, shell=True, cwd=source_directory, env=self.environment, check=True)
        shutil.rmtree(source_directory)

    def start_entrypoint(self, *arguments):
        """Start the ENTRYPOINT with `arguments`, or with the CMD if there are none."""
        command = self._read_exec_form("ENTRYPOINT") + (list(map(str, arguments)) or self._read_exec_form("CMD"))
        return subprocess.Popen(command, cwd=self.root, env=self.environment, stdout=subprocess.PIPE, text=True)

    def run_entrypoint(self, *arguments):
        """Return the stdout of a command, which must succeed."""
        process = self.start_entrypoint(*arguments)
        stdout, _ = process.communicate()
        assert process.returncode == 0
        return stdout

    def _build_environment(self):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("ZOOGATE", "PYTHON"))}
        environment["PATH"] = f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"
        for assignment in " ".join(read_instructions(self.target, "ENV")).split():
            name, _, value = self._relocate_paths(assignment).partition("=")
            environment[name] = value.replace("$PATH", environment["PATH"])
        return environment

    def _copy_build_context(self, destination):
        for included_path in re.findall(r"^!(.*)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE):
            (destination / included_path).parent.mkdir(parents=True, exist_ok=True)
            copy_path = shutil.copytree if (REPOSITORY_ROOT / included_path).is_dir() else shutil.copy
            copy_path(REPOSITORY_ROOT / included_path, destination / included_path)

    def _read_exec_form(self, keyword):
        (instruction,) = read_instructions(self.target, keyword)
        return json.loads(self._relocate_paths(instruction))

    def _relocate_paths(self, text):
        """Move the absolute paths in `text` under `root`, and its listening addresses to free loopback ports."""
        text = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", text)
        return re.sub(r"/(opt/|var/lib/|run/)", rf"{self.root}/\1", text)


def write_tls_directory(directory):
    """Write the files that the server's image expects in /run/tls, and their authority's ca.pem."""
    write_certificates(directory)
    shutil.copy(directory / "server.pem", directory / "tls.crt")
    shutil.copy(directory / "server.key", directory / "tls.key")
    return directory


@pytest.mark.parametrize("target", ["cpu", "cuda", "client"])
def test_target_does_not_run_as_root(target):
    assert read_instructions(target, "USER") == ["10001"]


def test_installed_client_attacks_the_installed_server(isolated_server, write_toy_data, tmp_path):
    server = SimulatedImage("cpu", tmp_path / "server")
    client = SimulatedImage("client", tmp_path / "client")
    assert not list(client.root.glob("opt/zoogate/lib/*/site-packages/torch"))
    tls_directory = write_tls_directory(server.root / "run/tls")
    isolated_server.add_model("imagenet", toys.build_linear_model(1000))
    server.run_entrypoint("add", "linear", isolated_server.directory / "linear.onnx", "--expose=gradient")
    server.run_entrypoint("add", "imagenet", isolated_server.directory / "imagenet.onnx")
    token = server.run_entrypoint("keys", "create", "k", "--budget=100000", "--access=scores").strip()
    with server.start_entrypoint() as server_process:
        try:
            port = server_process.stdout.readline().rpartition(":")[2].strip()
            client.environment["ZOOGATE_ENDPOINT"] = f"localhost:{port}"
            client.environment["ZOOGATE_KEY"] = token
            client.environment["ZOOGATE_TLS_CA"] = str(tls_directory / "ca.pem")
            check_client_target(client, write_toy_data(toys.make_images(3)))
        finally:
            server_process.terminate()
    assert server_process.returncode == 0
    check_cuda_target(server.root)
    shutil.rmtree(server.root / "opt")


def check_client_target(client, data_path):
    """Check a run, a study, ImageNet class names and the list of attacks, none of which may need torch."""
    options = ["--model=linear", f"--data={data_path}"]
    assert "all explained" in client.run_entrypoint("run", "auto-score", *options, "--eps=0.1", "--out=out")
    assert [row["success"] for row in read_results(client.root / "out")] == [True] * 3

    (client.root / "suite.toml").write_text('threats = "linf"\nattacks = [{name = "auto-label", queries = 50}]')
    assert "all explained" in client.run_entrypoint("bench", "suite.toml", *options, "--out=study")

    for class_name in ("golf ball", "n01443537"):
        (client.root / "by_class" / class_name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(client.root / "by_class" / class_name / "a.png")
    client.run_entrypoint("run", "auto-label", "--model=imagenet", "--data=by_class", "--out=named", "--queries=50")
    assert sorted(row["label"] for row in read_results(client.root / "named")) == [1, 574]

    assert "hopskipjump: " in client.run_entrypoint("attacks")


def check_cuda_target(root):
    """Install over the cpu target in `root`, which has the same packages. Without a GPU, the server must not start."""
    with SimulatedImage("cuda", root).start_entrypoint() as server_process:
        is_listening = server_process.stdout.readline().startswith("Listening on")
        if is_listening:
            server_process.terminate()
    assert (is_listening, server_process.returncode) == ((True, 0) if torch.cuda.is_available() else (False, 2))
    if platform.machine() == "x86_64":
        assert find_unresolved_libraries(next(root.glob("opt/zoogate/lib/*/site-packages"))) == {"libcuda.so.1"}


def test_container_is_built_and_attacked(isolated_server, write_toy_data, tmp_path):
    try:
        engine = docker.from_env()
        engine.ping()
    except docker.errors.DockerException:
        pytest.skip("no Docker engine is available")
    image, _ = engine.images.build(path=str(REPOSITORY_ROOT), dockerfile="deploy/Dockerfile", target="cpu", rm=True)
    tls_directory = write_tls_directory(tmp_path / "tls")
    shutil.copy(isolated_server.directory / "linear.onnx", tls_directory)
    for name in ("tls.crt", "tls.key", "linear.onnx"):
        (tls_directory / name).chmod(0o644)
    container = engine.containers.run(
        image, detach=True, ports={50051: ("127.0.0.1", None)}, volumes=[f"{tls_directory}:/run/tls:ro"]
    )
    try:
        wait_until(lambda: b"Listening on" in container.logs())
        assert container.exec_run("id -u").output == b"10001\n"
        assert container.exec_run("model-server add linear /run/tls/linear.onnx --expose=scores").exit_code == 0
        token = container.exec_run("model-server keys create k --budget=9999 --access=scores", stderr=False).output
        container.reload()
        isolated_server.endpoint = f"localhost:{container.ports['50051/tcp'][0]['HostPort']}"
        isolated_server.environment = {"ZOOGATE_TLS_CA": str(tls_directory / "ca.pem")}
        options = ["--model=linear", f"--data={write_toy_data(toys.make_images(3))}", "--eps=0.1", "--out=out"]
        result = isolated_server.run_client_cli("run", "square", *options, key=token.decode().strip())
        assert "all explained" in result.stdout
    finally:
        container.remove(force=True, v=True)
