"""The typed model of summary.json. Field names are stored keys, which docs/results.md documents."""

import json
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from attack_client.storage.directories import OutputDirectory
from attack_client.storage.manifest import StoredModel
from attack_client.storage.parquet import escape_undecodable_bytes
from zoogate.errors import CheckFailed
from zoogate.files import read_versioned_json, write_atomically

# It increases only if a key is removed or changes its meaning.
SUMMARY_FORMAT_VERSION = 1

# Text that may derive from a file name, which need not be valid Unicode.
FileText = Annotated[str, AfterValidator(escape_undecodable_bytes)]


class SummaryModel(StoredModel):
    """A record of summary.json. It rejects NaN and infinity."""

    model_config = ConfigDict(allow_inf_nan=False)

    def format_json(self) -> str:
        """Return this record as indented JSON."""
        return json.dumps(self.model_dump(mode="json"), indent=2, allow_nan=False)


class ThreatModelSummary(SummaryModel):
    norm: str
    eps: float | None  # Divided by sqrt(C × H × W) if `normalised`.
    normalised: bool
    target: str | None
    kappa: float
    pixels: str
    variant: str = ""
    mask: str = ""
    target_name: FileText = ""  # Of the class whose index is `target`, if it is known.


class DetectorSummary(SummaryModel):
    """The rejections of a query detector, pooled over some runs. An image counts once for each run."""

    query_count: int
    rejected_query_count: int
    success_count: int
    stopped_count: int
    median_success_queries: float | None
    median_success_rejections: float | None


class ResultSummary(SummaryModel):
    """One model's worst case at one access level, under one threat model."""

    model: str
    fingerprint: str
    access: str
    threat_model: ThreatModelSummary
    attacks: list[FileText]
    image_count: int
    clean_accuracy: float | None
    robust_accuracy: float | None
    robust_accuracy_interval: tuple[float, float] | None
    median_distance: float | None
    unfinished_count: int
    inconclusive_count: int
    weak_attack: bool
    diagnostics: list[str]
    detector: DetectorSummary | None = None  # None if no query was rejected.


class CorruptionSummary(SummaryModel):
    """One finished run of `corruptions`."""

    model: str
    source: str  # "generated", or the layout of the files.
    image_count: int
    mean_accuracy: float
    mean_accuracy_interval: tuple[float, float]
    accuracy: dict[str, list[float]]  # For each kind, by severity from 1.


class UnionSummary(SummaryModel):
    """One model's per-image worst case over several threat models."""

    model: str
    threat_models: list[ThreatModelSummary]
    omitted_norms: list[str] = Field(default_factory=list)  # Named by the suite, and not among `threat_models`.
    image_count: int
    robust_accuracy: float | None
    robust_accuracy_interval: tuple[float, float] | None
    weak_attack: bool


class LossCause(StrEnum):
    MISCLASSIFIED = "misclassified"
    BROKEN = "broken"
    INCONCLUSIVE = "inconclusive"
    UNFINISHED = "unfinished"


class LostImage(SummaryModel):
    """An image that is robust in the baseline only. The fields are those of the candidate."""

    sample: int
    source_index: int | None  # None if no attempt reached the image.
    file: FileText
    label: int | None
    class_name: FileText = ""  # Of `label`, if it is known.
    cause: LossCause
    distance: float | None  # Of the adversarial example, in the unit of eps.


class AccuracyChange(SummaryModel):
    baseline_accuracy: float
    accuracy: float
    difference: float
    difference_interval: tuple[float, float]
    p_value: float
    lost_count: int
    gained_count: int


class Verdict(StrEnum):
    PASSED = "passed"
    REGRESSED = "regressed"
    UNFINISHED = "unfinished"


class Comparison(SummaryModel):
    """One result of the baseline against that of the candidate, on the same images."""

    model: str
    baseline_model: str
    access: str
    baseline_access: str
    threat_model: ThreatModelSummary
    image_count: int
    verdict: Verdict
    robust: AccuracyChange
    clean: AccuracyChange | None  # None if the data is unlabelled or an image is unfinished.
    lost_images: list[LostImage]


class GateFailure(SummaryModel):
    code: str
    parameter: str
    message: FileText


class GateResult(SummaryModel):
    """The decision of `--fail-under`, a suite's `fail_under` and `--baseline` together."""

    passed: bool
    failures: list[GateFailure]
    baseline: FileText | None  # The directory, as the user gave it.
    max_drop: float | None
    comparisons: list[Comparison]
    notes: list[FileText]  # What limits the comparisons.

    def require_passed(self) -> None:
        """Raise CheckFailed with every failure's message, and the code of the first."""
        if self.failures:
            first_failure = self.failures[0]
            message = "\n".join(failure.message for failure in self.failures)
            raise CheckFailed(message, code=first_failure.code, parameter=first_failure.parameter)


class Summary(SummaryModel):
    format: int = SUMMARY_FORMAT_VERSION
    version: str  # Of zoogate.
    kind: Literal["run", "study"]
    started: str
    data: FileText
    complete: bool
    results: list[ResultSummary]
    corruptions: list[CorruptionSummary] = Field(default_factory=list)
    unions: list[UnionSummary] = Field(default_factory=list)
    unavailable_models: list[str]
    gate: GateResult | None  # None without a threshold or a baseline.


def save_summary(directory: OutputDirectory, summary: Summary) -> None:
    """Write `summary` to summary.json in `directory`, atomically."""
    with write_atomically(directory.summary_path) as temporary_path:
        temporary_path.write_text(f"{summary.format_json()}\n")


def load_summary(directory: OutputDirectory) -> Summary | None:
    """Return the summary.json of `directory`, or None if it has none, as while a run is in progress."""
    if not directory.summary_path.exists():
        return None
    hint = "Delete it; `attack-client report` writes a new one."
    with read_versioned_json(directory.summary_path, hint, version=SUMMARY_FORMAT_VERSION) as fields:
        return Summary.model_validate(fields)
