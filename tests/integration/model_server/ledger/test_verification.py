"""Verification detects each kind of tampering, in SQLite and in PostgreSQL."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from model_server.backups import create_backup, restore_backup
from model_server.ledger import schema
from model_server.ledger.verification import verify_ledger
from tests.support.gateway import run_server_command, write_charge
from zoogate.errors import CheckFailed
from zoogate.exports import LedgerExport
from zoogate.receipts import save_receipts

pytestmark = pytest.mark.both_databases

PROBLEM_CODES_BY_STATEMENT = {
    "UPDATE entries SET count = 1 WHERE key = ? AND sequence = 3": "entry_edited",
    "DELETE FROM entries WHERE key = ? AND sequence = 3": "entry_deleted",
    "DELETE FROM entries WHERE key = ? AND sequence > 4": "chain_truncated",
    "DELETE FROM entries WHERE key = ?": "chain_truncated",
    "DELETE FROM keys WHERE key = ?": "key_deleted",
    "UPDATE keys SET spent = 0 WHERE key = ?": "invalid_signature",
    "UPDATE keys SET budget = 1000 WHERE key = ?": "invalid_signature",
    "UPDATE keys SET access = 'scores' WHERE key = ?": "key_edited",
    "UPDATE keys SET expires = 1 WHERE key = ?": "key_edited",
    "UPDATE keys SET rate = 5 WHERE key = ?": "key_edited",
    "UPDATE totals SET count = 0 WHERE key = ?": "totals_edited",
    "DELETE FROM totals WHERE key = ?": "totals_edited",
}


def write_charges(deployment, token, request_ids):
    """Charge 10 queries for each request, and save the last receipt in the deployment's directory, as a run does."""
    for request_id in request_ids:
        result = write_charge(deployment.ledger, token, request_id, 10, run="run", samples='{"0":10}')
    save_receipts(deployment.directory, {deployment.ledger.public_key: [result.receipt]})


def create_charged_key(deployment):
    """Return the token of a key whose chain has a grant and five charges."""
    token = deployment.create_key(budget=100)
    write_charges(deployment, token, "abcde")
    return token


def test_unmodified_ledger_passes(deployment):
    create_charged_key(deployment)
    stdout = run_server_command(deployment, "audit", "verify", "--receipts", deployment.directory).stdout
    assert "keys: 1, entries: 6, queries: 50, receipts matched: 1" in stdout


def test_each_kind_of_tampering_is_identified(deployment):
    intact_key = create_charged_key(deployment)
    statements_by_key_name = {create_charged_key(deployment).name: sql for sql in PROBLEM_CODES_BY_STATEMENT}
    for key_name, statement in statements_by_key_name.items():
        deployment.execute_sql(statement, key_name)
    result = verify_ledger(deployment.ledger)
    assert [head.key for head in result.verified_heads] == [intact_key.name]
    for key_name, statement in statements_by_key_name.items():
        codes = [problem.code for problem in result.problems if key_name in problem.message]
        assert codes == [PROBLEM_CODES_BY_STATEMENT[statement]], statement


def test_export_is_verified_without_the_ledger(deployment, tmp_path):
    token = create_charged_key(deployment)
    header, *entries = run_server_command(deployment, "audit", "export", token.name).stdout.splitlines()
    export_path = tmp_path / "export.jsonl"
    truncated = entries[:-1]
    with_gap = entries[:2] + entries[3:]
    edited = [entry.replace('"count": 10,', '"count": 1,') for entry in entries]
    for tampered_entries in (truncated, with_gap, edited):
        export_path.write_text("\n".join([header, *tampered_entries]))
        with pytest.raises(CheckFailed):
            LedgerExport.from_file(export_path).verify_chain()
    export_path.write_text("\n".join([header, *entries]))
    options = [f"--export={export_path}", f"--receipts={tmp_path}", f"--home={tmp_path}/absent", "--ledger=absent"]
    assert "queries: 50, receipts matched: 1" in run_server_command(deployment, "audit", "verify", *options).stdout


def test_only_a_receipt_detects_a_restored_backup(deployment, tmp_path):
    def get_problem_codes():
        return run_server_command(deployment, "audit", "verify", "--receipts", tmp_path, expected_status=1).error.value

    token = deployment.create_key(budget=100)
    write_charges(deployment, token, "abc")
    create_backup(deployment.home, tmp_path / "backup")
    write_charges(deployment, token, "de")
    for table in ("keys", "entries", "totals"):
        deployment.execute_sql(f"DELETE FROM {table}")
    assert not restore_backup(tmp_path / "backup", deployment.home).problems
    assert get_problem_codes() == ["chain_truncated"]
    for request_id in "xyz":
        write_charge(deployment.ledger, token, request_id, 10)
    assert not verify_ledger(deployment.ledger).problems
    assert get_problem_codes() == ["chain_rewritten"]


def test_server_does_not_extend_a_tampered_chain(deployment):
    token = create_charged_key(deployment)
    deployment.execute_sql("UPDATE keys SET spent = 0")
    with pytest.raises(CheckFailed):
        write_charge(deployment.ledger, token, "after tampering")


def test_migrations_produce_the_current_schema(deployment):
    with deployment.ledger.database.backend.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_ledger_from_a_later_release_is_rejected(deployment):
    deployment.execute_sql("UPDATE alembic_version SET version_num = '99'")
    assert run_server_command(deployment, "keys", "list", expected_status=2).error.code == "format_too_new"
