"""The files in deploy/, checked by the tools for their formats."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.deploy

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def find_command(*alternatives):
    """Return the first of `alternatives` that is installed, as an argument list, or skip the test."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for program, *arguments in map(str.split, alternatives):
        executable = shutil.which(program, path=search_path)
        if executable:
            return [executable, *arguments]
    assert "ZOOGATE_TEST_ALL" not in os.environ, f"{alternatives[0]} is not installed"
    pytest.skip(f"{alternatives[0]} is not installed")


def test_dockerfile_passes_hadolint():
    # DL3013 requires pinned versions, and does not recognize that --constraint pins them.
    options = ["--ignore=DL3013", "--failure-threshold=warning"]
    result = subprocess.run([*find_command("hadolint"), *options, DEPLOY_DIRECTORY / "Dockerfile"], capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_compose_exposes_only_the_gateway_beyond_loopback():
    arguments = ["--file", DEPLOY_DIRECTORY / "compose.yaml", "config", "--format=json"]
    environment = os.environ | {"LEDGER_PASSWORD": "x", "TLS_DIR": "/tls"}
    output = subprocess.check_output([*find_command("docker-compose", "docker compose"), *arguments], env=environment)
    published_ports = [
        (name, port.get("host_ip"), port["target"])
        for name, service in json.loads(output)["services"].items()
        for port in service.get("ports", ())
    ]
    assert published_ports == [("gateway", None, 50051), ("prometheus", "127.0.0.1", 9090)]


@pytest.mark.parametrize(
    ("overlay", "image_tag", "gpu_limit"), [("base", "cpu", None), ("gpu", "cuda", "1"), ("client", "client", None)]
)
def test_overlay_matches_the_kubernetes_schema(overlay, image_tag, gpu_limit):
    from kubernetes_validate import utils

    command = [*find_command("kustomize build", "kubectl kustomize"), DEPLOY_DIRECTORY / "kubernetes" / overlay]
    resources = list(yaml.safe_load_all(subprocess.check_output(command)))
    for resource in resources:
        utils.validate(resource, "1.33", strict=True)
    (pod,) = (resource["spec"]["template"]["spec"] for resource in resources if "template" in resource["spec"])
    (container,) = pod["containers"]
    assert container["image"] == f"zoogate:{image_tag}"
    assert container["resources"]["limits"].get("nvidia.com/gpu") == gpu_limit
    assert pod["securityContext"]["runAsNonRoot"]
