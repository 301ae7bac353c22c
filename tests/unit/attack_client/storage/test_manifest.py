"""The typed manifests, against the files that version 0.1.0 wrote."""

import json
from pathlib import Path

import pytest

from attack_client.storage.directories import RunDirectory, StudyDirectory, open_output_directory
from attack_client.storage.manifest import compute_cell_hash, compute_transfer_hash
from tests.support.input_errors import raises_error

RELEASED_RUNS = Path(__file__).parents[3] / "released/fixtures/runs"
MANIFEST_PATHS = sorted([*RELEASED_RUNS.rglob("run.json"), *RELEASED_RUNS.rglob("study.json")])


def test_manifests_are_written_back_byte_for_byte(tmp_path):
    assert len(MANIFEST_PATHS) > 20
    for path in MANIFEST_PATHS:
        directory = open_output_directory(path.parent)
        copy = type(directory)(tmp_path)
        copy.write_manifest(directory.read_manifest())
        assert copy.manifest_path.read_bytes() == path.read_bytes(), path


def test_identities_of_every_kind_hash_to_their_stored_cell():
    manifests = [RunDirectory(path.parent).read_manifest() for path in RELEASED_RUNS.rglob("run.json")]
    assert {manifest.kind for manifest in manifests} == {"attack", "clean", "clever", "certify"}
    for manifest in manifests:
        assert compute_cell_hash(manifest.kind, manifest.identity) == manifest.cell


def test_victims_of_a_transfer_attack_hash_to_their_stored_cache():
    manifests = [run.read_manifest() for run in StudyDirectory(RELEASED_RUNS / "study-finished").list_runs()]
    hashes = [compute_transfer_hash(manifest.identity) for manifest in manifests if manifest.traits.is_transfer]
    assert hashes == ["d471e716e463a582"] * 2


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [({"images": "many"}, "images"), ({"identity": {}}, "identity.model"), ({"format": 2}, "format 2")],
)
def test_invalid_manifest_is_reported_with_its_key(tmp_path, changes, expected_text):
    fields = json.loads((RELEASED_RUNS / "local/run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(fields | changes))
    with pytest.raises(ValueError, match=rf"run\.json.*{expected_text}") as error_info:
        open_output_directory(tmp_path)
    assert error_info.value.exit_status == 2


def test_directory_that_was_only_locked_has_not_started(tmp_path):
    with RunDirectory(tmp_path).lock_directory():
        assert not RunDirectory(tmp_path).has_started()
    with raises_error("not_started"):
        open_output_directory(tmp_path)


def test_lock_is_reentrant_and_excludes_other_writers(tmp_path):
    directory = RunDirectory(tmp_path)
    with directory.lock_directory():
        with directory.lock_directory():
            tag = directory.read_tag()
        with raises_error("output_locked"), RunDirectory(tmp_path).lock_directory():
            pass
    with RunDirectory(tmp_path).lock_directory():
        assert directory.read_tag() == tag


@pytest.mark.parametrize(("name", "code"), [(".", "output_not_empty"), ("notes.txt", "output_not_a_directory")])
def test_unrelated_files_are_left_unchanged(tmp_path, name, code):
    (tmp_path / "notes.txt").write_text("notes")
    with raises_error(code), RunDirectory(tmp_path / name).lock_directory():
        pass
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "notes")]
