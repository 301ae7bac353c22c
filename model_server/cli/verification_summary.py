"""Prints the result of verifying a ledger, for `audit verify`, `backup` and `restore`."""

from typing import TYPE_CHECKING

from zoogate.errors import CheckFailed

if TYPE_CHECKING:
    from model_server.ledger.verification import VerificationResult


def report_verification(result: VerificationResult, receipt_count: int = 0) -> None:
    """Print a summary of `result`, or raise CheckFailed with its problems. The error's `value` lists their codes.

    `receipt_count` is the number of clients' receipts that were checked, for the summary.
    """
    if result.problems:
        raise CheckFailed(
            "\n  ".join(["the ledger failed verification.", *map(str, result.problems)]),
            code="verification_failed",
            value=[problem.code for problem in result.problems],
        )
    counts = {
        "keys": len(result.verified_heads),
        "entries": sum(head.sequence for head in result.verified_heads),
        "queries": sum(head.spent for head in result.verified_heads),
    }
    if receipt_count:
        counts["receipts matched"] = receipt_count
    summary = ", ".join(f"{name}: {count:,}" for name, count in counts.items())
    print(f"The ledger is intact ({summary}).")
