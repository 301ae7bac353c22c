"""Writes `fixtures/` with the code of commit eaab81f, and prints the hashes that `test_hashes.py` pins.

    git worktree add ../released eaab81f
    PYTHONPATH=$PWD/../released:$PWD/../released/proto:$PWD python tests/released/write_fixtures.py

It patches internals of that commit, and refuses any other. Child processes inherit PYTHONPATH. The home's secret and
the keys' tokens are test-only values that protect nothing.
"""

import getpass
import json
import lzma
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import chdir, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from pprint import pprint
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import onnx
import pyarrow.parquet as pq

from attack_client import BudgetSpent, connect, run_attack, wrap
from tests.released import inputs
from tests.support import toys
from tests.support.commands import run_command

COMMIT = "eaab81f"
TEST_ONLY_SECRET = b"test-only secret, never deployed"
OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "fixtures"
KILLED_STATUS = 137
DERIVED_FILES = ("report.html", "report_files", ".*", "lock", "*-shm", "*-wal")


def check_commit():
    for package in ("attack_client", "model_server", "model_training", "zoogate"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
        commit = subprocess.check_output(command, cwd=Path(find_spec(package).origin).parent, text=True).strip()
        if commit != COMMIT:
            sys.exit(f"{package} is imported from commit {commit}. Put a checkout of {COMMIT} first in PYTHONPATH.")


def write_inputs():
    images = toys.make_images(inputs.IMAGE_COUNT)
    labels = toys.compute_logits(images).argmax(axis=1)
    np.savez("data.npz", images=images, labels=labels)
    np.savez("misclassified.npz", images=images[:1], labels=toys.compute_logits(images[:1]).argmin(axis=1))
    np.savez("training.npz", images=np.uint8(toys.make_images(18) * 255), labels=np.arange(18) % 2)
    onnx.save(toys.build_linear_model(), "linear.onnx")
    onnx.save(toys.build_convolutional_model(), "convolutional.onnx")
    Path("suite.toml").write_text(inputs.SUITE)


def write_home():
    """Return the tokens by key name."""
    Path("home").mkdir()
    Path("home/secret").write_bytes(TEST_ONLY_SECRET)
    for name, arguments in inputs.MODELS.items():
        run_command("model-server", "add", name, *arguments, "--expose=gradient")
    budgets = {inputs.MAIN_KEY: 10**6, inputs.SMALL_BUDGET_KEY: 100, "revoked": 5}
    tokens = {
        name: run_command("model-server", "keys", "create", name, f"--budget={budget}", "--access=gradient").stdout
        for name, budget in budgets.items()
    }
    tokens = {name: token.strip() for name, token in tokens.items()}
    run_command("model-server", "keys", "top-up", inputs.MAIN_KEY, 1000)
    run_command("model-server", "keys", "revoke", "revoked")
    Path("test-only-tokens.json").write_text(json.dumps(tokens, indent=1))
    return tokens


@contextmanager
def run_server():
    command = [sys.executable, "-m", "model_server", "serve", "--listen=127.0.0.1:0", "--until-stdin-closes"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        os.environ["ZOOGATE_ENDPOINT"] = server.stdout.readline().strip().partition("Listening on ")[2]
        try:
            yield
        finally:
            server.communicate()


def run_until_killed(row_count, function, *arguments, **options):
    """Call `function` in a child process, which exits without cleanup just before it saves row `row_count` + 1."""
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=call_with_row_limit, args=(row_count, function, arguments, options))
    child.start()
    child.join()
    assert child.exitcode == KILLED_STATUS, child.exitcode


def call_with_row_limit(row_count, function, arguments, options):
    from attack_client.study.recorder import Recorder

    check_commit()
    save_row, saved_rows = Recorder.finished, []

    def save_row_or_exit(*row, **keywords):
        if len(saved_rows) == row_count:
            os._exit(KILLED_STATUS)
        saved_rows.append(save_row(*row, **keywords))

    with patch.object(Recorder, "finished", save_row_or_exit):
        function(*arguments, **options)


def connect_and_attack(key=None, **options):
    with connect(key=key) as gateway:
        return run_attack(gateway, **{"data": "data.npz"} | options)


def write_runs(tokens):
    for name, options in inputs.RUNS.items():
        connect_and_attack(**options, limit=inputs.FINISHED_IMAGE_COUNT, out=f"runs/{name}-finished")
        run_command("attack-client", "reconcile", f"runs/{name}-finished")
        run_until_killed(2, connect_and_attack, **options, batch=2, out=f"runs/{name}-killed")
    with suppress(BudgetSpent):
        connect_and_attack(tokens[inputs.SMALL_BUDGET_KEY], **inputs.RUNS["label"], out="runs/label-budget-spent")
    run_command("attack-client", *inputs.LOCAL_RUN, "--limit=2", "--out=runs/local")
    run_command("attack-client", "bench", "suite.toml", "--out=runs/study-finished")
    # Five cells of three rows come first, so the study stops in the second victim's transfer cell.
    run_until_killed(16, run_command, "attack-client", "bench", "suite.toml", "--out=runs/study-killed")


def write_checkpoint():
    """Interrupt after epoch 1 of 2. Constant initial weights make the 650 KB checkpoint compressible."""
    import torch

    def interrupt_after_first_epoch(message):
        if "epoch 1/2: loss" in message:
            raise KeyboardInterrupt

    with (
        patch("torch.nn.init.kaiming_normal_", lambda weight, **_: torch.nn.init.constant_(weight, 0.01)),
        patch("torch.nn.init.kaiming_uniform_", lambda weight, **_: torch.nn.init.constant_(weight, 0.01)),
        patch("model_training.loop.say", interrupt_after_first_epoch),
    ):
        run_command("model-train", *inputs.TRAINING, "--out=trained.onnx", expected_status=1)


def print_hashes():
    with connect() as gateway:
        pprint({name: gateway.model(name).description.fingerprint for name in inputs.MODELS}, sort_dicts=False)
        for name in inputs.HASHED_RUNS:
            (row,) = run_attack(gateway, **inputs.get_hashed_run_options(name), out=f"hashed/{name}")
            print(f'"{name}": "{row["cell"]}",')
    wrapped = wrap(inputs.predict_brightest_channel, **inputs.WRAP_OPTIONS)
    print("wrapped", run_attack(wrapped, **inputs.WRAPPED_RUN, out="hashed/wrapped")[0]["cell"])
    for path in sorted(Path("runs").rglob("run.json")):
        manifest = json.loads(path.read_text())
        print(path.parent, manifest["cell"], manifest["identity"]["attack"], manifest["identity"]["model"])


def read_uncompressed(path):
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if path.suffix == ".parquet":
        return path.read_bytes() + repr(pq.read_table(path).to_pylist()).encode()
    return path.read_bytes()


def copy_fixtures(directory):
    for database in directory.rglob("*.sqlite"):
        with closing(sqlite3.connect(database)) as connection:
            assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0, database
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    shutil.copytree(directory, OUTPUT_DIRECTORY, ignore=shutil.ignore_patterns(*DERIVED_FILES))
    paths = [directory.parent, Path.home(), sys.prefix, *os.environ["PYTHONPATH"].split(os.pathsep)]
    local_strings = [*(f"{path}/" for path in paths), socket.gethostname(), f"/{getpass.getuser()}"]
    for path in list(filter(Path.is_file, OUTPUT_DIRECTORY.rglob("*"))):
        content = read_uncompressed(path)
        for text in local_strings:
            assert text.encode() not in content, f"{path} contains {text!r}"
        if path.suffix in (".sqlite", ".checkpoint") or path.name == "export.jsonl":
            path.with_name(f"{path.name}.xz").write_bytes(lzma.compress(content))
            path.unlink()


def main():
    check_commit()
    for name in [name for name in os.environ if name.startswith("ZOOGATE_")]:
        del os.environ[name]
    os.environ |= {"ZOOGATE_HOME": "home", "ZOOGATE_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as directory, chdir(directory):
        write_inputs()
        write_checkpoint()
        tokens = write_home()
        os.environ["ZOOGATE_KEY"] = tokens[inputs.MAIN_KEY]
        with run_server():
            write_runs(tokens)
            for _ in range(2):  # The second round leaves replay entries in the ledger.
                inputs.send_fixed_requests(os.environ["ZOOGATE_ENDPOINT"], tokens[inputs.MAIN_KEY])
        Path("export.jsonl").write_text(run_command("model-server", "audit", "export", inputs.MAIN_KEY).stdout)
        Path("usage.json").write_text(run_command("model-server", "audit", "usage", "--json").stdout)
        copy_fixtures(Path(directory))
        with run_server():
            print_hashes()


if __name__ == "__main__":
    main()
