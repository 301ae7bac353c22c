"""What `evaluate` and `evaluate_suite` return."""

import os
import shutil
import weakref
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from attack_client.analysis.columns import count_true, is_within_eps, round_eps
from attack_client.analysis.corruption_accuracy import compute_corruption_accuracy
from attack_client.analysis.intervals import compute_proportion_interval
from attack_client.api.finalization import FinalResults
from attack_client.engine.norms import NORMS
from attack_client.evaluation.data import EvaluationData
from attack_client.report import terminal
from attack_client.report.comparison_text import format_comparison
from attack_client.report.formatting import format_threat_constraint
from zoogate.cli import print_stderr
from zoogate.errors import InvalidInput


class ResultDirectory:
    """The output directory `out`. Without one it is temporary, and lasts as long as this object."""

    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        """Use the directory `out`, or with None a temporary one, which is removed when this object is collected."""
        self.path = Path(mkdtemp(prefix="zoogate-") if out is None else out).absolute()
        if out is None:
            weakref.finalize(self, _remove_directory, self.path, os.getpid())


def _remove_directory(path: Path, owner_pid: int) -> None:
    """Delete `path` with its contents, but only in the process `owner_pid`."""
    if os.getpid() == owner_pid:  # A forked DataLoader worker also runs finalizers.
        shutil.rmtree(path, ignore_errors=True)


class Result:
    """The stored results of a run or a study.

    Attributes:
        rows: A pyarrow table with the columns of results.parquet, which docs/results.md lists.
        gate_result: The release gate's decision, with the comparisons with `baseline`. None without a gate.
        directory: The output directory. Without `out` it is temporary, and lasts as long as this object.
    """

    def __init__(self, directory: ResultDirectory, final_results: FinalResults) -> None:
        """Read the rows of results.parquet, and keep `directory` alive for as long as this object."""
        self._directory, self._results = directory, final_results.results
        self.gate_result = final_results.gate_result
        self.directory = directory.path
        self.rows: pa.Table = pq.read_table(self._results.directories[0].results_path)

    @cached_property
    def warnings(self) -> list[str]:
        """What limits these results, such as gradient masking or a weak attack, each with its remedy."""
        return [*terminal.list_diagnostic_warnings(self._results), *self._list_notes()]

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Write the HTML report to `path`, and its figures and tables to the directory STEM_files. Return `path`.

        Raise InvalidInput if `path` is a directory.
        """
        from attack_client.report.page import write_report  # It imports matplotlib.

        path = Path(path)
        if path.is_dir():
            message = f"the report's path {path} is a directory."
            raise InvalidInput(message, code="report_path_is_directory", parameter="path", hint="Name an .html file.")
        write_report(self._results, path)
        return path

    def print_warnings(self) -> None:
        """Print `warnings` to stderr."""
        for warning in self.warnings:
            print_stderr(f"warning: {warning}")

    def _list_notes(self) -> list[str]:
        """Return the runs' own warnings, such as of a weak attack or unfinished images, without the diagnostics."""
        return terminal.list_study_notes(self._results)

    def _format_tables(self) -> list[str]:
        """Return the lines of the result tables, as aligned text."""
        lines = []
        for table in terminal.format_ranking_tables(self._results):
            lines += [table.caption, *_align_columns([table.columns, *table.rows])]
        return lines

    def __repr__(self) -> str:
        """Return the result tables, the release gate's decision and the warnings, as text."""
        lines = self._format_tables()
        if self.gate_result:
            lines += map(format_comparison, self.gate_result.comparisons)
            lines.append(f"Release gate: {'passed' if self.gate_result.passed else 'failed'}.")
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        """Return the table and the curve, for a notebook."""
        from attack_client.report.fragment import render_html_fragment

        return render_html_fragment(self._results)


class EvaluationResult(Result):
    """The result of `evaluate`. `print(result)` gives a summary, and a notebook shows its table and curve.

    Attributes:
        clean_accuracy: The fraction of the images that the model classifies correctly. None without labels.
        robust_accuracy: The fraction that is classified correctly and survived the attack. None without `eps`.
        robust_accuracy_interval: The exact 95% confidence interval of `robust_accuracy`.
        corruption_accuracy: For the attack "corruptions", each kind's accuracies by severity. Otherwise None.
        mean_corruption_accuracy: Their mean, which leaderboards report.
        rows: A pyarrow table with the columns of results.parquet: one row for each evaluated image, in input order.
        gate_result: The release gate's decision, with the comparisons with `baseline`. None without a gate.
        directory: The output directory. Without `out` it is temporary, and lasts as long as this object.
    """

    def __init__(self, directory: ResultDirectory, final_results: FinalResults, data: EvaluationData) -> None:
        """Sort the rows into the order of `data`, and compute the clean, robust and corruption accuracies.

        An accuracy that does not apply to the run is None.
        """
        super().__init__(directory, final_results)
        (self._run,) = self._results.runs
        self._data = data
        self._source_indices = self.rows["source_index"].to_numpy()
        self.rows = self.rows.sort_by("source_index")
        run = self._run
        self.clean_accuracy = float(run.rows.clean_correct.mean()) if run.manifest.is_labelled else None
        corruptions = compute_corruption_accuracy(run)
        self.corruption_accuracy = corruptions.get_kind_accuracies() if corruptions else None
        self.mean_corruption_accuracy = corruptions.mean if corruptions else None
        self.robust_accuracy: float | None = None
        self.robust_accuracy_interval: tuple[float, float] | None = None
        robust_count, image_count = count_true(run.survived_mask), count_true(run.evaluated_mask)
        if run.eps is not None and image_count:
            self.robust_accuracy = robust_count / image_count
            self.robust_accuracy_interval = compute_proportion_interval(robust_count, image_count)

    @cached_property
    def adversarial_examples(self) -> Any:
        """For each of `rows`, its verified adversarial example, or the clean image if there is none.

        For a tensor or an array of images, it has their type, layout and device. Otherwise it is an N×C×H×W array.
        Pixels are floats in [0,1], of at least 32 bits, because a narrower dtype would round the verified values.
        """
        examples = np.load(self._run.directory.examples_path, mmap_mode="r")[: len(self._source_indices)]
        return self._data.restore_examples(np.asarray(examples), self._source_indices)

    def compute_robust_accuracy(self, eps: float | str) -> float:
        """Return the fraction of the evaluated images that are robust at `eps`, which is a number or text like "8/255".

        After a minimum-norm evaluation any `eps` is valid, and otherwise only the evaluation's own. Raise InvalidInput
        for another `eps`, or if a detector stopped the attack or every label is the target.
        """
        run = self._run
        radius = 0.0 if eps == 0 and run.eps is None else NORMS[run.norm].parse_eps(eps)
        if not run.evaluated_mask.any():
            cause = "a detector stopped the attack" if run.rejected_mask.any() else "every label is the target"
            raise InvalidInput(
                f"this evaluation has no robust accuracy, because {cause}.",
                code="robust_accuracy_unknown",
                hint="The columns `status` and `stop` of `rows` have each image's result.",
            )
        if not run.applies_at(round_eps(radius)):
            alternative = "" if run.uses_transforms else ", or without `eps` for a result at every eps"
            raise InvalidInput(
                f"this evaluation gives the robust accuracy only at {format_threat_constraint(run.threat, run.eps)}.",
                code="minimum_norm_required",
                parameter="eps",
                value=eps,
                hint=f"Call `evaluate` with eps={eps!r}{alternative}.",
            )
        robust_mask = run.conclusive_mask & ~is_within_eps(run.distances, radius)
        return count_true(robust_mask) / count_true(run.evaluated_mask)

    def _list_notes(self) -> list[str]:
        return terminal.list_run_notes(self._run)

    def _format_tables(self) -> list[str]:
        header, rows = terminal.format_run_summary(self._run)
        return _align_columns([header, *rows])


def _align_columns(rows: list[Any]) -> list[str]:
    """Return one line for each of `rows`, with the cells left-aligned in columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def get_result_path(result: Result | str | os.PathLike[str]) -> Path:
    """Return the output directory of `result`, which may be that path already."""
    return result.directory if isinstance(result, Result) else Path(result)
