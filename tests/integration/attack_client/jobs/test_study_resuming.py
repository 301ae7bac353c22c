"""Attack revisions, the sample order and the check of clean predictions, across the attempts at a study."""

import numpy as np
import pytest

from attack_client.data.dataset import SampleOrder
from tests.support import toys
from tests.support.client_commands import run_client_without_report
from tests.support.deployment import read_results
from tests.support.stored_runs import convert_to_revision_zero, remove_manifest_keys, set_attack_revision

BOUNDARY_SUITE = 'models = "linear"\nthreats = "l2"\nattacks = [{name = "boundary", queries = 5}]'


@pytest.fixture
def run_study(shared_server, tmp_path):
    """A function that runs `bench`, and returns the rows and the command's result."""
    key = shared_server.create_key()

    def run_study(arguments, limit, expected_status=0):
        result = run_client_without_report(
            shared_server, *arguments, f"--limit={limit}", key=key, expected_status=expected_status
        )
        return read_results(tmp_path / "out"), result

    return run_study


def test_study_restarts_a_cell_of_revision_zero(write_suite, run_study, tmp_path, monkeypatch):
    set_attack_revision(monkeypatch, 1)
    arguments = write_suite(BOUNDARY_SUITE)
    (old_row,), _ = run_study(arguments, 1)
    convert_to_revision_zero(tmp_path / "out/cells" / old_row["cell"])
    rows, result = run_study(arguments, 2, expected_status=1)
    assert result.error.code == "ledger_mismatch"  # The edited request id is not in the ledger.
    assert "revision" in result.stderr
    assert [row["attempt"] for row in rows] == [1, 1]
    later_rows, _ = run_study(arguments, 1, expected_status=1)
    assert old_row["cell"] != rows[0]["cell"] == later_rows[0]["cell"]


def test_study_does_not_reuse_transfer_examples_of_another_revision(write_suite, run_study, monkeypatch):
    arguments = write_suite("""models = ["linear", {name = "convolutional", attacked = false}]
        threats = [{norm = "linf", eps = 0.01}]\nattacks = [{name = "fgsm", surrogates = "convolutional"}]""")
    set_attack_revision(monkeypatch, 1)
    (old_row,), _ = run_study(arguments, 1)
    set_attack_revision(monkeypatch, 2)
    (new_row,), _ = run_study(arguments, 1)
    assert new_row["cell"] != old_row["cell"]
    assert new_row["surrogate_queries"] == old_row["surrogate_queries"] > 0


@pytest.mark.parametrize(("began_in_stored_order", "expected_indices"), [(False, [0, 4, 1, 5]), (True, [0, 1, 2, 3])])
def test_larger_limit_extends_the_order_that_the_study_began_with(
    write_suite, run_study, write_toy_data, tmp_path, monkeypatch, began_in_stored_order, expected_indices
):
    arguments = write_suite(BOUNDARY_SUITE)
    write_toy_data(toys.make_images(8), np.repeat([0, 1], 4))
    with monkeypatch.context() as patch:
        if began_in_stored_order:
            patch.setattr("attack_client.report.release_gate.DEFAULT_SAMPLE_ORDER", SampleOrder.STORED)
        run_study(arguments, 2)
    if began_in_stored_order:
        remove_manifest_keys(tmp_path / "out", "order")
    rows, _ = run_study(arguments, 4)
    assert [row["source_index"] for row in rows] == expected_indices
    assert [row["attempt"] for row in rows] == [1, 1, 2, 2]


def test_one_class_for_all_unlabelled_images_stops_a_study(write_suite, run_study, tmp_path):
    arguments = write_suite('models = "constant"\nthreats = "l2"\nattacks = "boundary"')
    np.savez(tmp_path / "data.npz", images=toys.make_images(12))
    _, result = run_study(arguments, 12, expected_status=2)
    assert result.error.code == "constant_predictions"
