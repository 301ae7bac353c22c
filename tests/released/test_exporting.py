"""Exporting the examples of the runs that commit eaab81f wrote."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.commands import run_command


def list_broken_samples(directory):
    return [
        row["sample"] for row in pq.read_table(f"{directory}/results.parquet").to_pylist() if row["status"] == "broken"
    ]


def test_run_exports_its_examples_as_npz(released_files):
    run_command("attack-client", "export", "runs/label-finished", "--format=npz", "--out=out")
    expected = np.load("runs/label-finished/examples.npy")[list_broken_samples("runs/label-finished")]
    assert len(expected) and np.array_equal(np.load("out/examples.npz")["images"], expected)


@pytest.mark.usefixtures("server_environment")
def test_run_exports_png_files_given_its_data():
    arguments = ["attack-client", "export", "runs/label-finished", "--out=out"]
    assert run_command(*arguments, expected_status=2).error.code == "data_required"
    np.save("other.npy", np.load("data.npz")["images"][::-1])
    assert run_command(*arguments, "--data=other.npy", expected_status=2).error.code == "data_mismatch"
    run_command(*arguments, "--data=data.npz")
    records = list(csv.DictReader(Path("out/labels.csv").read_text().splitlines()))
    pixels = np.stack([np.asarray(Image.open(f"out/{record['file']}")) for record in records])
    session = onnxruntime.InferenceSession("linear.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: pixels.transpose(0, 3, 1, 2) / np.float32(255)})
    assert (logits.argmax(axis=1) != [int(record["label"]) for record in records]).all()
    assert len(records) == len(list_broken_samples("runs/label-finished"))
