"""The release gate: minimum accuracies and a baseline, checked before the first query and decided after the last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from attack_client.analysis.comparison import compare_cases
from attack_client.analysis.min_accuracy import ThreatMinimum
from attack_client.analysis.result_set import ResultSet, load_results
from attack_client.data.dataset import DEFAULT_SAMPLE_ORDER, SampleOrder
from attack_client.jobs.base import Job
from attack_client.jobs.options import RunOptions, get_default_eps
from attack_client.jobs.thresholds import DEFAULT_MAX_DROP, create_eps_required_error, parse_accuracy, parse_max_drop
from attack_client.report.baseline import list_comparison_notes, load_baseline, require_comparable
from attack_client.report.comparison_text import format_failed_comparison
from attack_client.report.formatting import replace_unprintable
from attack_client.report.min_accuracy import find_accuracy_failures, list_threat_minimums, require_threat_results
from attack_client.storage.directories import OutputDirectory, open_output_directory
from attack_client.storage.summary_file import Comparison, GateFailure, GateResult, Verdict
from zoogate.errors import InvalidInput

if TYPE_CHECKING:
    from attack_client.suite.planner import StudyPlan
    from attack_client.suite.validation import ValidatedSuite


@dataclass(frozen=True)
class ReleaseGate:
    """The conditions of `--fail-under`, `--baseline` and a suite's `fail_under`. The default gate has none.

    The `validate_*` methods need no attack results, so they can run before the first query.
    """

    min_accuracy: float | None = None
    baseline: ResultSet | None = None
    max_drop: float = DEFAULT_MAX_DROP
    allow_weak_attack: bool = False
    threat_minimums: Sequence[ThreatMinimum] = ()

    @property
    def has_min_accuracy(self) -> bool:
        """Whether a minimum accuracy is set, for all threat models or for a single one."""
        return self.min_accuracy is not None or bool(self.threat_minimums)

    @property
    def has_conditions(self) -> bool:
        """Whether the gate has anything to check: a minimum accuracy or a baseline."""
        return self.has_min_accuracy or self.baseline is not None

    @property
    def sample_order(self) -> SampleOrder:
        """The order of the images for a new run: the baseline's if there is one, so that `--limit` selects the same."""
        return self.baseline.runs[0].manifest.order if self.baseline else DEFAULT_SAMPLE_ORDER

    def validate_run(self, options: RunOptions, directory: OutputDirectory) -> None:
        """Raise InvalidInput if the gate needs an eps that `options` lacks, or if `directory` is the baseline."""
        if self.min_accuracy is not None and options.eps is None and not get_default_eps(options.attack):
            raise create_eps_required_error("--eps", "Add --eps.")
        self.validate_output_path(directory.path)

    def validate_suite(self, suite: ValidatedSuite) -> None:
        """Raise InvalidInput if no job of `suite` has an eps, and the gate needs one."""
        norms_with_eps = {epsilon.norm for epsilon in suite.epsilons}
        if self.min_accuracy is not None and not any(spec.options.norm in norms_with_eps for spec in suite.job_specs):
            raise create_eps_required_error("--fail-under", "Set `eps` on a threat of the suite.")

    def validate_output_path(self, path: Path) -> None:
        """Raise InvalidInput if `path` overlaps the baseline, which would then be compared with itself."""
        if self.baseline is None:
            return
        baseline_path = self.baseline.directories[0].path
        is_own_cell = baseline_path.resolve().parent == path.resolve() / "cells"
        if is_own_cell or path.resolve().is_relative_to(baseline_path.resolve()):
            raise InvalidInput(
                f"--baseline {baseline_path} overlaps {path}, so results would be compared with themselves.",
                code="baseline_is_output",
                parameter="--baseline",
                value=str(baseline_path),
                hint="Keep the baseline in a separate directory.",
            )

    def add_suite_thresholds(self, plan: StudyPlan) -> ReleaseGate:
        """Return a copy of this gate with the suite's `fail_under` values as its `threat_minimums`.

        Raise InvalidInput if there is a minimum accuracy, and an API key's access level is too low for an attack of
        `plan`.
        """
        gate = replace(self, threat_minimums=list_threat_minimums(plan))
        if gate.has_min_accuracy and plan.access_denied_reasons:
            raise InvalidInput(
                f"--fail-under requires every attack of the suite, but {plan.access_denied_reasons[0]}.",
                code="attack_access_denied",
                parameter="--fail-under",
                hint="Use a key with a higher access level, or select the attacks with --attack.",
            )
        return gate

    def validate_jobs(self, directory: OutputDirectory, jobs: Sequence[Job]) -> None:
        """Raise InvalidInput if the gate could not decide after `jobs` have run in the initialized `directory`.

        That is, if a suite's threshold has no attack, or the jobs are not comparable with the baseline.
        """
        if self.baseline or self.threat_minimums:
            self._validate_pending_results(load_results([directory]), jobs)

    def validate_plan(self, plan: StudyPlan, temporary_path: Path) -> None:
        """Raise InvalidInput if the gate could not decide after the jobs of `plan`, before its study exists.

        It previews the study under `temporary_path`, and only if there is a baseline or a threat model's minimum.
        """
        from attack_client.suite.study_setup import preview_study  # A run starts without the suite package.

        if self.baseline or self.threat_minimums:
            manifest, runs = preview_study(plan, temporary_path)
            self._validate_pending_results(replace(load_results(runs), studies=[manifest]), plan.jobs)

    def _validate_pending_results(self, results: ResultSet, jobs: Sequence[Job]) -> None:
        """Raise InvalidInput if `results`, before `jobs` run, lack a threshold's attack or mismatch the baseline."""
        require_threat_results(results, self.threat_minimums)
        if self.baseline:
            require_comparable(self.baseline, results, self.allow_weak_attack, {job.cell: job.data for job in jobs})

    def evaluate_directory(self, path: Path) -> GateResult:
        """Load the run or study in `path`, and return `evaluate_results` of it.

        Raise InvalidInput if `path` overlaps the baseline.
        """
        self.validate_output_path(path)
        return self.evaluate_results(load_results([open_output_directory(path)]))

    def evaluate_results(self, results: ResultSet) -> GateResult:
        """Return whether `results` pass, with the failures and the comparisons with the baseline.

        A failed condition raises nothing. Raise InvalidInput if `results` are not comparable with the baseline.
        """
        failures = find_accuracy_failures(results, self.min_accuracy, self.threat_minimums, self.allow_weak_attack)
        comparisons: list[Comparison] = []
        notes: list[str] = []
        if self.baseline:
            pairs = require_comparable(self.baseline, results, self.allow_weak_attack, {})
            comparisons = [compare_cases(pair, self.max_drop) for pair in pairs]
            notes = list_comparison_notes(self.baseline, results, pairs)
            failures += _find_comparison_failures(comparisons, self.max_drop)
        return GateResult(
            passed=not failures,
            failures=failures,
            baseline=str(self.baseline.directories[0].path) if self.baseline else None,
            max_drop=self.max_drop if self.baseline else None,
            comparisons=comparisons,
            notes=notes,
        )


def create_release_gate(
    fail_under: float | str | None = None,
    baseline: str | Path | None = None,
    max_drop: float | str | None = None,
    allow_weak_attack: bool = False,
) -> ReleaseGate:
    """Return the gate for these options, with the run or study in the directory `baseline` loaded.

    `fail_under` and `max_drop` are fractions or percentages, such as 0.02 or "2%". Raise InvalidInput for an invalid
    value, an unusable baseline, or `max_drop` without `baseline`.
    """
    if max_drop is not None and baseline is None:
        raise InvalidInput(
            "--max-drop requires --baseline.",
            code="baseline_required",
            parameter="--max-drop",
            value=max_drop,
            hint="Pass the output directory of an earlier run or study as --baseline.",
        )
    return ReleaseGate(
        min_accuracy=None if fail_under is None else parse_accuracy(fail_under),
        max_drop=DEFAULT_MAX_DROP if max_drop is None else parse_max_drop(max_drop),
        baseline=None if baseline is None else load_baseline(Path(baseline)),
        allow_weak_attack=allow_weak_attack,
    )


def _find_comparison_failures(comparisons: Sequence[Comparison], max_drop: float) -> list[GateFailure]:
    """Return one failure that lists the regressed comparisons, and one for the unfinished ones, where there are any."""
    failure_kinds = (
        (Verdict.REGRESSED, "robust_accuracy_regressed", f"--max-drop {100 * max_drop:.4g}% is exceeded:"),
        (Verdict.UNFINISHED, "comparison_unfinished", "the comparison with --baseline is incomplete:"),
    )
    failures = []
    for verdict, code, title in failure_kinds:
        lines = [format_failed_comparison(comparison) for comparison in comparisons if comparison.verdict == verdict]
        if lines:
            message = "\n  ".join([title, *map(replace_unprintable, lines)])
            failures.append(GateFailure(code=code, parameter="--baseline", message=message))
    return failures
