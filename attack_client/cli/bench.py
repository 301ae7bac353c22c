"""`attack-client bench`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from attack_client.cli.options import (
    AllowChanceOption,
    AllowWeakAttackOption,
    BaselineOption,
    DeviceOption,
    EndpointOption,
    FailUnderOption,
    KeyOption,
    LimitOption,
    LocalOption,
    MaxDropOption,
    check_local_options,
)
from attack_client.suite.overrides import ConnectionOptions, SuiteOverrides
from zoogate.cli import print_table
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_options import ModelOptions, expand_model_options

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from attack_client.api.studies import StudyResult
    from attack_client.jobs.base import Job
    from attack_client.jobs.progress import Progress
    from attack_client.suite.planner import StudyPlan
    from attack_client.suite.runner import ProgressCallback
    from attack_client.suite.study_estimate import GatewayEstimate, StudyEstimate

_SUITE_HELP = "A TOML file, or a built-in suite: demo, quick, broad, dong-cifar10, dong-imagenet or su-imagenet."
_EFFORT_HELP = "The effort of the attacks auto, auto-score and auto-label. Overrides the suite's `effort`."
_MODEL_HELP = "Run only this model. Repeatable. For a suite without models: a served name, or with --local a source."
_WEIGHTS_HELP = "With --local: the directory of the suite's model files, or the checkpoint of --model."


@expand_model_options
def bench(
    suite: Annotated[str, Argument(help=_SUITE_HELP)],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new output directory, or that of a study to resume.")
    ] = None,
    plan: Annotated[
        bool, Option("--plan", help="Print the cells and their maximum query cost, and attack nothing.")
    ] = False,
    data: Annotated[Path | None, Option(help="Overrides the suite's `data`.")] = None,
    limit: LimitOption = None,
    effort: Annotated[str | None, Option(metavar="quick|standard|thorough", help=_EFFORT_HELP)] = None,
    model: Annotated[list[str] | None, Option(metavar="NAME", help=_MODEL_HELP)] = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this attack. Repeatable.")] = None,
    weights: Annotated[Path | None, Option(metavar="PATH", help=_WEIGHTS_HELP)] = None,
    no_examples: Annotated[
        bool, Option("--no-examples", help="Do not keep the adversarial examples for `attack-client export`.")
    ] = False,
    workers: Annotated[int, Option(min=1, max=256, metavar="N", help="The number of processes that run cells.")] = 1,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the cells on the Ray cluster at HOST:PORT, or `auto`.")
    ] = None,
    device: DeviceOption = "auto",
    fail_under: FailUnderOption = None,
    baseline: BaselineOption = None,
    max_drop: MaxDropOption = None,
    allow_weak_attack: AllowWeakAttackOption = False,
    allow_chance: AllowChanceOption = False,
    local: LocalOption = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Run a suite's attacks on its models, and write results.parquet, summary.json and report.html."""
    from attack_client.api.studies import dry_run_study, execute_study, open_suite
    from attack_client.cli.progress import handle_interrupts
    from attack_client.report.release_gate import create_release_gate
    from attack_client.storage.directories import StudyDirectory

    gate = create_release_gate(fail_under, baseline, max_drop, allow_weak_attack)
    if weights and weights.is_file():
        model_options = replace(model_options, weights=weights)
        weights = None
    check_local_options(model_options, local=local)
    _validate_weights_directory(weights, local)
    if ray and workers > 1:
        raise InvalidInput(
            "--workers and --ray are mutually exclusive.",
            code="conflicting_options",
            parameter="--workers",
            value=workers,
            hint="Remove --workers: with Ray, each CPU of the cluster is a worker.",
        )
    overrides = SuiteOverrides(
        data=data,
        limit=limit,
        effort=None if effort is None else effort.lower(),
        models=model or (),
        attacks=attack or (),
        connection=ConnectionOptions(local, endpoint, key, weights),
        device=device.lower(),
        model_options=model_options,
        keep_examples=not no_examples,
    )
    with open_suite(suite, overrides, gate=gate) as validated_suite:
        if plan:
            _print_estimate(dry_run_study(validated_suite, out, gate))
            return
        if out is None:
            raise InvalidInput(
                "--out is required to run a study.",
                code="out_required",
                parameter="--out",
                hint="Pass an output directory, or --plan to print the cost.",
            )
        directory = StudyDirectory(out)
        with handle_interrupts(directory):
            result = execute_study(
                validated_suite,
                directory,
                start_study_progress,
                worker_count=workers,
                ray_address=ray,
                allow_chance=allow_chance,
                gate=gate,
            )
    _print_result(result, directory.report_path)
    result.final_results.require_reconciled()
    if result.budget_error:
        raise result.budget_error
    if result.final_results.gate_result:
        result.final_results.gate_result.require_passed()


def _validate_weights_directory(directory: Path | None, local: bool) -> None:
    """Raise InvalidInput if --weights is set, and is not a directory or lacks --local."""
    if directory and not directory.is_dir():
        raise InvalidInput(
            f"--weights {directory} does not exist.",
            code="weights_not_found",
            parameter="--weights",
            value=str(directory),
            hint="Pass the directory of the suite's model files, or a checkpoint.",
        )
    if directory and not local:
        raise InvalidInput(
            "--weights requires --local.", code="option_requires_local", parameter="--weights", hint="Add --local."
        )


def start_study_progress(plan: StudyPlan, notes: list[str]) -> ProgressCallback:
    """Print `notes`, and return a callback that shows the progress of each job of `plan`."""
    from attack_client.cli.output import print_notes
    from attack_client.cli.progress import show_progress

    print_notes(notes)
    job_numbers = {job.cell: number for number, job in enumerate(plan.jobs, 1)}

    def show_job_progress(job: Job, progress: Progress) -> AbstractContextManager[None]:
        """Return the context that shows the progress of `job`, titled with its number and description."""
        description = ", ".join(part for part in _describe_job(job) if part)
        return show_progress(progress, f"[{job_numbers[job.cell]}/{len(job_numbers)}] {description}: ")

    return show_job_progress


def _print_result(result: StudyResult, report_path: Path) -> None:
    """Print a study's ranking tables, ledger status, report path, notes, warnings and gate decision."""
    from attack_client.cli.output import (
        format_ledger_status,
        list_http_usage_rows,
        print_gate_result,
        print_notes,
        print_warnings,
    )
    from attack_client.report.terminal import format_ranking_tables, list_adaptive_attack_summaries, list_study_notes

    results = result.final_results.results
    for table in format_ranking_tables(results):
        print(table.caption)
        print_table(table.columns, table.rows)
        print()
    for summary in list_adaptive_attack_summaries(results):
        print(summary)
    print(f"Ledger: {format_ledger_status(result.final_results)}.")
    for name, text in list_http_usage_rows(report_path.parent):
        print(f"{name}: {text}.")
    print(f"Report: {report_path}")
    print_notes(list_study_notes(results))
    print_warnings(results)
    print_gate_result(result.final_results.gate_result)


def _print_estimate(estimate: StudyEstimate) -> None:
    """Print the output of --plan: each job's maximum cost, and each gateway's total against its budget."""
    from attack_client.cli.output import print_notes

    print_notes(estimate.notes)
    rows = [
        [*_describe_job(cost.job), cost.job.image_count, cost.pending_image_count, cost.max_queries]
        for cost in estimate.jobs
    ]
    print_table(("model", "attack", "threat model", "images", "pending", "max queries"), rows)
    cells = format_count(len(estimate.jobs) - estimate.clean_job_count, "cell")
    clean_passes = format_count(estimate.clean_job_count, "clean pass", "clean passes")
    sent_queries = f"Only {estimate.probe_query_count:,} probe" if estimate.probe_query_count else "No"
    print(f"\n{cells} and {clean_passes}. {sent_queries} queries were sent.")
    for gateway in estimate.gateways:
        print(_format_gateway_estimate(gateway))


def _format_gateway_estimate(estimate: GatewayEstimate) -> str:
    """Return the sentences that give a gateway's maximum cost in queries, and whether any key's budget covers that."""
    max_cost = f"at most {format_count(estimate.max_queries, 'query', 'queries')}"
    if estimate.remaining_budget is None:
        return f"{'The local server' if estimate.is_local else estimate.endpoint} receives {max_cost}."
    shortfall = estimate.max_queries - estimate.remaining_budget
    sufficiency = f"may be insufficient by up to {shortfall:,}" if shortfall > 0 else "is sufficient"
    return (
        f"The key {estimate.key_name!r} at {estimate.endpoint} is charged {max_cost}. "
        f"Its remaining budget of {estimate.remaining_budget:,} {sufficiency}."
    )


def _describe_job(job: Job) -> tuple[str, str, str]:
    """Return the model, the attack and the threat model of a job as text. A clean pass has no threat model."""
    from attack_client.analysis.run_results import attach_target_name
    from attack_client.jobs.runner import get_class_names
    from attack_client.report.formatting import format_threat_model

    identity = job.identity
    attack = identity.attack
    if identity.steps:
        attack += f" ({format_count(identity.steps, 'step')})"
    if identity.effort not in (None, "standard"):
        attack += f" ({identity.effort} effort)"
    if identity.surrogates:
        attack += f" from {' and '.join(identity.surrogate_names)}"
    if identity.norm is None:
        return identity.model, attack, ""
    target = attach_target_name(identity.target, get_class_names(job))
    threat = format_threat_model(identity.norm, identity.eps, target, identity.kappa, identity.mask)
    return identity.model, attack, threat
