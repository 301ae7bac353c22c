"""Reads and edits the output directories of runs, and simulates attacks of other revisions."""

import json
from dataclasses import replace

from attack_client.attacks import ATTACKS
from tests.support.deployment import read_results

_get_member = type(ATTACKS).__getitem__


def remove_manifest_keys(directory, *keys):
    """Delete `keys` from every run and study manifest under `directory`."""
    for path in (*directory.rglob("run.json"), *directory.glob("study.json")):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps({key: value for key, value in manifest.items() if key not in keys}))


def convert_to_revision_zero(directory):
    """That revision is recognized by its manifest, which records none, and by its 24-character request ids."""
    remove_manifest_keys(directory, "revision")
    for path in directory.rglob("journal.jsonl"):
        first_entry, *entries = map(json.loads, path.read_text().splitlines())
        path.write_text("".join(f"{json.dumps(entry)}\n" for entry in (first_entry | {"id": "0" * 24}, *entries)))


def set_attack_revision(monkeypatch, revision):
    """Make every attack report `revision`."""

    def get_revised_attack(registry, name):
        member = _get_member(registry, name)
        return replace(member, revision=revision) if registry is ATTACKS else member

    monkeypatch.setattr(type(ATTACKS), "__getitem__", get_revised_attack)


def read_outcomes(directory):
    """Return the columns that must be equal in two runs of one command on a deterministic model."""
    columns = ("sample", "status", "success", "distance", "queries", "check_queries")
    return [[row[column] for column in columns] for row in read_results(directory)]
