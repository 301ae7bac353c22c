"""Measures a staged model's clean accuracy end to end, with the real client and a temporary gateway."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from model_server.data_directory import DataDirectory
from model_server.gateway.listen_config import ListenConfig
from model_server.gateway.server import RuntimeConfig, run_server
from model_server.ledger.keys import MAX_BUDGET, create_key
from model_server.ledger.store import Ledger
from model_server.runtime.devices import find_devices
from model_server.zoo.registration import StagedModel
from model_server.zoo.store import Zoo
from zoogate.access import Access
from zoogate.endpoints import remove_gateway_variables
from zoogate.errors import JSON_ERRORS_VARIABLE, InvalidInput, split_json_error


@dataclass(frozen=True)
class CleanAccuracy:
    accuracy: float
    correct_count: int
    image_count: int
    notes: list[str]


def measure_clean_accuracy(staged: StagedModel, data_path: Path, limit: int | None) -> CleanAccuracy:
    """Return the accuracy of `staged`, a model not yet in the zoo, on at most `limit` images at `data_path`.

    It runs `attack-client accuracy` against a temporary gateway, so the real ledger is not charged. Raise InvalidInput
    if the client fails.
    """
    command = [sys.executable, "-P", "-m", "attack_client", "accuracy", "--json"]
    command += [f"--model={staged.entry.name}", f"--data={data_path}"]
    if limit:
        command.append(f"--limit={limit}")
    with TemporaryDirectory(prefix="zoogate-") as temporary_directory:
        home = DataDirectory(Path(temporary_directory))
        Zoo(home).add_entry(staged.entry, staged.graph_files.values())
        token = create_key(Ledger(home), "check", MAX_BUDGET, Access.LABEL, "*")
        with run_server(home, ListenConfig("127.0.0.1:0"), RuntimeConfig(find_devices("auto")[:1])) as addresses:
            environment = remove_gateway_variables(os.environ)
            environment |= {"ZOOGATE_ENDPOINT": addresses.grpc, "ZOOGATE_KEY": token, JSON_ERRORS_VARIABLE: "1"}
            client = subprocess.run(command, env=environment, capture_output=True, text=True)
    if client.returncode:
        stderr, error = split_json_error(client.stderr)
        raise InvalidInput(
            f"--check failed, so the model was not added: {error.message if error else stderr.strip()}",
            code="accuracy_check_failed",
            parameter="--check",
            value=data_path,
            hint=error.hint if error else None,
        )
    result = json.loads(client.stdout)
    return CleanAccuracy(result["accuracy"], result["correct"], result["images"], result["notes"])
