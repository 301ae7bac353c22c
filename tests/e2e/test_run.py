"""`attack-client run` as a real process: its files, signals, a lost server, `--local`, terminals and plugins."""

import json
import os
import pty
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from attack_client.attacks import ATTACKS
from tests.support import toys
from tests.support.client_commands import run_client, run_client_without_report
from tests.support.deployment import read_results, wait_until
from tests.support.stored_runs import read_outcomes

REQUIRED_COLUMNS = {
    *("sample", "status", "success", "distance", "queries", "check_queries"),
    *("model", "attack", "norm", "eps", "label", "target", "cell", "clean_correct"),
}
SQUARE = ["square", "--model=linear", "--eps=0.01", "--queries=60", "--batch=4"]


def start_run(deployment, key, output_directory, *arguments):
    """Return a process that has finished some images, and has others in flight."""
    process = deployment.spawn_program("attack-client", "run", *arguments, f"--out={output_directory}", key=key)
    rows_path = output_directory / "rows.jsonl"

    def has_five_rows():
        assert process.poll() is None, process.communicate()
        return rows_path.exists() and len(rows_path.read_bytes().splitlines()) >= 5

    wait_until(has_five_rows)
    return process


@pytest.mark.new_interpreter
def test_black_box_run_writes_its_files_without_importing_torch(shared_server, write_toy_data, tmp_path, monkeypatch):
    images, key, directory = toys.make_images(6), shared_server.create_key(access="scores"), tmp_path / "out"
    options = ["--model=linear", f"--data={write_toy_data(images)}", f"--out={directory}", "--eps=3/255"]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPROFILEIMPORTTIME", "1")
        process = shared_server.spawn_program(
            "attack-client", "run", "square", *options, "--queries=300", "--check-rounding", key=key
        )
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert " numpy\n" in stderr
    assert " torch\n" not in stderr
    rows, examples = read_results(directory), np.load(directory / "examples.npy")
    broken_mask = np.array([row["success"] for row in rows])
    assert rows[0].keys() >= REQUIRED_COLUMNS
    assert 0 < broken_mask.sum() < 6
    assert examples.dtype == np.float32
    assert np.array_equal(examples[~broken_mask], images[~broken_mask])
    rounded_predictions = toys.compute_logits(np.rint(examples * 255) / 255).argmax(axis=1)
    survives_rounding = rounded_predictions != toys.compute_logits(images).argmax(axis=1)
    assert [row["survives_rounding"] for row in rows] == np.where(broken_mask, survives_rounding, None).tolist()
    assert f"{6 - broken_mask.sum()} of 6" in stdout
    assert f"{shared_server.get_spent_queries(key):,.0f} charged, all explained" in stdout
    assert not any(key.encode() in path.read_bytes() for path in directory.rglob("*.*"))
    run_client(shared_server, "reconcile", directory, key=key)
    shared_server.run_server_cli("audit", "verify", "--receipts", directory, in_process=True)


@pytest.mark.parametrize(
    "attack", [SQUARE, ["apgd", "--model=linear", "--eps=0.003", "--batch=2"]], ids=["black-box", "gradient"]
)
def test_counts_stay_exact_when_another_client_spends_the_key(shared_server, write_toy_data, tmp_path, attack):
    key, directory = shared_server.create_key(budget=20_000), tmp_path / "out"
    process = start_run(shared_server, key, directory, *attack, f"--data={write_toy_data(toys.make_images(100))}")
    process.send_signal(signal.SIGSTOP)
    time.sleep(0.2)  # Lets the server finish the requests in flight.
    with shared_server.connect(key) as gateway:
        gateway.model("linear").labels(np.zeros((gateway.usage().remaining - 5, *toys.SHAPE), np.uint8))
    process.send_signal(signal.SIGCONT)
    output = process.communicate()
    assert process.returncode == 3, output
    run_client(shared_server, "reconcile", directory, key=key)
    survivor_stops = {row["stop"] for row in read_results(directory) if row["status"] == "survived"}
    assert survivor_stops <= {"query cap", "attack ended"}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_killed_run_reconciles_and_resumes_to_the_same_results(shared_server, write_toy_data, tmp_path, signal_number):
    key, options = shared_server.create_key(), [*SQUARE, f"--data={write_toy_data(toys.make_images(40))}"]
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    process = start_run(shared_server, key, resumed, *options)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    run_client(shared_server, "reconcile", resumed, key=key)
    run_client_without_report(shared_server, "run", *options, f"--out={resumed}", key=key)
    counts = json.loads((resumed / "account.json").read_text())["account"]
    assert counts["interrupted"] > 0
    assert counts["client"] + counts["interrupted"] == counts["server"] == shared_server.get_spent_queries(key)
    run_client_without_report(shared_server, "run", *options, f"--out={uninterrupted}", key=key)
    assert read_outcomes(resumed) == read_outcomes(uninterrupted)
    assert np.array_equal(np.load(resumed / "examples.npy"), np.load(uninterrupted / "examples.npy"))


def test_run_continues_after_the_server_is_killed_and_restarted(isolated_server, write_toy_data, tmp_path):
    key, directory = isolated_server.start().create_key(), tmp_path / "out"
    process = start_run(isolated_server, key, directory, *SQUARE, f"--data={write_toy_data(toys.make_images(40))}")
    isolated_server.stop(signal.SIGKILL)
    isolated_server.start()
    output = process.communicate()
    assert process.returncode == 0, output
    query_count = sum(row["queries"] + row["check_queries"] for row in read_results(directory))
    assert query_count == isolated_server.get_spent_queries(key)


def test_local_run_needs_no_server_and_leaves_a_valid_ledger(isolated_server, shared_server, write_toy_data, tmp_path):
    models = [f"--model={shared_server.directory}/linear.onnx", f"--surrogate={shared_server.directory}/saturated.onnx"]
    directory = tmp_path / "out"
    options = ["--defense=jpeg", "--eps=0.3", f"--data={write_toy_data(toys.make_images(5))}", f"--out={directory}"]
    run_client_without_report(isolated_server, "run", "mim", "--local", *models, *options)
    assert any(row["success"] and row["surrogate_queries"] == 20 for row in read_results(directory))
    run_client(isolated_server, "reconcile", directory)
    isolated_server.run_server_cli(
        "audit", "verify", f"--home={directory}/gateway", f"--receipts={directory}", in_process=True
    )


def test_terminal_shows_a_progress_bar(shared_server, write_toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    controller, terminal = pty.openpty()
    options = [*SQUARE, f"--data={write_toy_data(toys.make_images(3))}", f"--out={tmp_path}/out"]
    key = shared_server.create_key(budget=9000)
    process = shared_server.spawn_program("attack-client", "run", *options, key=key, stderr=terminal)
    os.close(terminal)
    output = b""
    with suppress(OSError), os.fdopen(controller, "rb", buffering=0) as stream:  # EIO marks the end of the output.
        while chunk := stream.read(4096):
            output += chunk
    process.communicate()
    assert process.returncode == 0
    statuses = [row["status"] for row in read_results(tmp_path / "out")]
    counts_text = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    for expected_text in ("━", f"3/3 images, {counts_text}, ", "queries", "budget left 8,"):
        assert expected_text in output.decode()


def test_documented_attack_plugin_is_listed_and_runs(shared_server, install_plugin, write_toy_data, tmp_path):
    environment, key = install_plugin(Path("docs/attacks.md")), shared_server.create_key()

    def run_with_plugin(*arguments):
        process = shared_server.spawn_program("attack-client", *arguments, key=key, environment=environment)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout

    listing = run_with_plugin("attacks")
    for name in [*ATTACKS.list_names(), "pixel-climb"]:
        assert f"{name}: " in listing
    options = ["--model=linear", f"--data={write_toy_data(toys.make_images(3))}", f"--out={tmp_path}/out"]
    run_with_plugin("run", "pixel-climb", *options, "--eps=0.1", "--set=pixels=4")
    assert [row["success"] for row in read_results(tmp_path / "out")] == [True] * 3


def test_a_run_stays_within_its_mask_and_check_rejects_it_under_a_smaller_one(shared_server, write_toy_data, tmp_path):
    images, key, region = toys.make_images(3), shared_server.create_key(access="label"), np.tri(8, dtype=bool)
    Image.fromarray(region.repeat(4, axis=0).repeat(4, axis=1)).convert("RGB").save(tmp_path / "large.png")
    Image.fromarray(region & (np.arange(8) > 0)).save(tmp_path / "smaller.png")
    options = ["--model=linear", f"--data={write_toy_data(images)}", "--eps=0.3"]

    def run_command(*arguments, mask):
        directory = tmp_path / arguments[0] / mask
        mask_options = [f"--mask={tmp_path / mask}.png", f"--out={directory}"]
        assert "within mask" in run_client(shared_server, *arguments, *options, *mask_options, key=key).stdout
        return [row["stop"] for row in read_results(directory)]

    assert run_command("run", "auto-label", mask="large") == ["example found"] * 3
    examples_path = tmp_path / "run" / "large" / "examples.npy"
    assert np.array_equal(np.load(examples_path)[:, :, ~region], images[:, :, ~region])
    assert run_command("check", str(examples_path), mask="smaller") == ["example outside the ball"] * 3
