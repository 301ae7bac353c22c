"""The result of one sample."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    MISCLASSIFIED = "misclassified"
    BROKEN = "broken"
    SURVIVED = "survived"
    UNFINISHED = "unfinished"
    MEASURED = "measured"  # By a clean pass, CLEVER or a certification, which attack nothing.


class StopReason(StrEnum):
    """Why the attack ended. An attack that gives up names a reason of its own."""

    MISCLASSIFIED = "misclassified"
    IS_TARGET = "label is the target"
    EXAMPLE = "example found"
    CAP = "query cap"
    END = "attack ended"
    NO_START = "no starting point"
    ZERO_GRADIENT = "zero gradient"
    MASKED = "masked gradient"
    SURROGATE_HELD = "no example on the surrogate"
    SURROGATE_CAP = "surrogate cap"
    BUDGET = "budget spent"
    SAMPLE_BUDGET = "image budget spent"
    NOT_RUN = "not run"
    REFUSED = "refused by a detector"
    OUTSIDE = "example outside the ball"
    UNUSABLE = "unusable answers"
    FLAT_SCORES = "flat scores"


class Diagnosis(StrEnum):
    """What `auto`, `auto-score` or `auto-label` found in an image's answers, and so changed its search for."""

    # The model's own gradient was zero. Automatic BPDA follows if the server offers it, or else black-box attacks.
    ZERO_GRADIENT = "zero gradient"
    # Gradients did not predict the loss change of their own steps. Smoothed gradients and random search follow.
    UNRELIABLE_GRADIENT = "unreliable gradient"
    # The loss was still rising at the end of a run. The run is continued.
    NOT_CONVERGED = "not converged"
    # Runs from different starting points ended at different losses. More restarts follow.
    RESTARTS_DISAGREE = "restarts disagree"
    # The server's automatic BPDA, or the undefended base, raised the loss more than the model's own gradient did.
    BPDA_STRONGER = "bpda stronger"
    UNDEFENDED_STRONGER = "undefended base stronger"
    # A search without gradients raised the loss as far as gradients did. It gets a full budget.
    BLACK_BOX_STRONGER = "black box stronger"
    # The scores were too coarse to guide a search. It moves to the decision boundary, or a label attack takes over.
    COARSE_SCORES = "coarse scores"
    # The top score looked reshaped to mislead. Objectives that do not use it are followed too.
    MANIPULATED_SCORES = "manipulated scores"
    # The margin stays large up to the label's boundary, so the scores do not lead there. A label attack takes over.
    MARGIN_JUMP = "margin jump"
    # The search stopped improving. `auto-score` hands over to `auto-label`, and `auto-label` restarts.
    STALLED = "stalled"
    # A detector rejected a query. A search with spaced queries takes over.
    REJECTED_QUERIES = "rejected queries"


# The attack ended without testing the image, so its row is `unfinished`.
INCONCLUSIVE_STOPS = (
    StopReason.UNUSABLE,
    StopReason.FLAT_SCORES,
    StopReason.NO_START,
    StopReason.ZERO_GRADIENT,
    StopReason.SURROGATE_HELD,
    StopReason.OUTSIDE,
    StopReason.SAMPLE_BUDGET,
)


def is_final(status: str, stop: str) -> bool:
    """Return whether a resumed run skips the row. A refused or inconclusive row is unfinished, but would not change."""
    return status != Status.UNFINISHED or stop == StopReason.REFUSED or stop in INCONCLUSIVE_STOPS


@dataclass(frozen=True)
class SampleResult:
    """docs/results.md explains each field."""

    sample: int
    status: str = Status.UNFINISHED
    stop: str = StopReason.NOT_RUN
    label: int | None = None
    target: int | None = None
    clean_correct: bool = False
    success: bool = False
    distance: float | None = None
    queries: int = 0
    check_queries: int = 0
    gradient_queries: int = 0
    surrogate_queries: int = 0
    refused_queries: int = 0
    stage: str | None = None
    survives_rounding: bool | None = None
    clean_prediction: int | None = None
    example_prediction: int | None = None
    clean_share: float | None = None
    success_share: float | None = None
    clean_margin: float | None = None
    target_rank: int | None = None
    zero_gradient: bool = False
    diagnostics: tuple[str, ...] = ()
    transform: str | None = None
    corruption_errors: tuple[str, ...] | None = None
    trace_queries: tuple[int, ...] = ()
    trace_distances: tuple[float, ...] = ()
