"""Connects a validated suite to its models, and selects the jobs that can run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from attack_client.data.dataset import DEFAULT_SAMPLE_ORDER, SampleOrder
from attack_client.jobs.base import Job
from attack_client.jobs.options import UnsupportedCombinationError
from attack_client.storage.manifest import JobKind
from attack_client.suite.defense_check import verify_defenses, verify_output_policy
from attack_client.suite.expansion import JobSpec, format_skip_reason
from attack_client.suite.job_factory import JobFactory, WorkerConfig
from attack_client.suite.model_resolver import resolve_models
from attack_client.suite.schema import ModelEntry
from attack_client.suite.validation import ValidatedSuite
from zoogate.errors import AccessDenied, InvalidInput, NotFound


class PlannedCell(NamedTuple):
    spec: JobSpec
    job: Job


@dataclass(frozen=True)
class StudyPlan:
    """The jobs of a study, on open connections, and the reasons for what it omits."""

    source: ValidatedSuite
    job_factory: JobFactory
    clean_jobs: list[Job]  # One for each attacked model. Attacks read the clean predictions from it.
    cells: list[PlannedCell]
    unavailable_models: dict[str, str]  # The reason for each optional model that could not be loaded.
    skip_reasons: list[str]  # Why some combinations have no cell.
    access_denied_reasons: list[str]  # The skip reasons that are due to a key's access level.
    unverified_models: list[str]  # The served models whose defenses the key's access level hides.

    @property
    def jobs(self) -> list[Job]:
        """The clean-accuracy jobs, followed by the job of each cell."""
        return [*self.clean_jobs, *(cell.job for cell in self.cells)]

    def list_notes(self) -> list[str]:
        """Return the assumptions about the data, and what the plan omits or could not verify."""
        notes = list(dict.fromkeys(note for job in self.jobs for note in job.data.notes))
        notes += [f"the model {name!r} is unavailable: {reason}." for name, reason in self.unavailable_models.items()]
        notes += [
            f"the defenses of {name!r} cannot be verified without gradient access." for name in self.unverified_models
        ]
        notes += [f"skipped: {reason}." for reason in self.skip_reasons]
        return notes


@contextmanager
def plan_study(
    source: ValidatedSuite,
    output_directory: Path,
    local_server_home: Path,
    default_sample_order: SampleOrder = DEFAULT_SAMPLE_ORDER,
) -> Iterator[StudyPlan]:
    """Yield the jobs of the suite `source`, with their connections and any local server open until the exit.

    It writes only to `local_server_home`, and its only queries are an external model's probes. Raise InvalidInput if no
    combination can run.
    """
    models = _select_required_models(source)
    with ExitStack() as stack:
        resolved_models = stack.enter_context(
            resolve_models(source.file, models, source.overrides.connection, local_server_home)
        )
        config = WorkerConfig(
            resolved_models.addresses,
            source.data_path,
            source.suite.crop_fraction,
            output_directory,
            default_sample_order,
        )
        factory = JobFactory(config, stack, source.overrides.connection.open_models, source.overrides.create_dataset)
        unavailable_models = dict(resolved_models.unavailable_models)
        unverified_models = []
        for index, model in models.items():
            if model.name in unavailable_models:
                continue
            with source.file.locate_errors("models", index, search_term=model.served_name):
                if not _is_served(model, factory):
                    unavailable_models[model.name] = "its server does not offer it to this key"
                    continue
                verify_output_policy(model, factory.get_model(model.name))
                if not verify_defenses(model, factory.get_model(model.name)):
                    unverified_models.append(model.name)

        cells, access_denied_reasons, other_reasons = _plan_cells(source, factory, unavailable_models)
        skip_reasons = list(dict.fromkeys([*access_denied_reasons, *source.skip_reasons, *other_reasons]))
        if not cells:
            reasons = [f"{name!r} is unavailable: {reason}" for name, reason in unavailable_models.items()]
            if not reasons and not skip_reasons:
                reasons = ["no threat with an attack applies to the models' input sizes"]
            raise InvalidInput(
                f"{source.file.name} has no combination that can run: {'; '.join([*reasons, *skip_reasons])}.",
                code="no_runnable_cells",
                hint="Change the suite, or use a key with a higher access level.",
            )
        yield StudyPlan(
            source=source,
            job_factory=factory,
            clean_jobs=_create_clean_jobs(cells, factory),
            cells=cells,
            unavailable_models=unavailable_models,
            skip_reasons=[*skip_reasons, *_describe_omitted_norms(source, cells)],
            access_denied_reasons=access_denied_reasons,
            unverified_models=unverified_models,
        )


def _select_required_models(source: ValidatedSuite) -> dict[int, ModelEntry]:
    """Return the victims and surrogates by index in the suite, with their base models if they are served locally."""
    names = {name for spec in source.job_specs for name in (spec.model, *spec.options.surrogates)}
    if source.overrides.connection.local:
        for model in reversed(source.suite.models):  # A base precedes the models that use it.
            if model.name in names:
                names.update(model.base_names)
    return {index: model for index, model in enumerate(source.suite.models) if model.name in names}


def _is_served(model: ModelEntry, factory: JobFactory) -> bool:
    """Connect to `model` and return True, or return False if it is optional and its server does not offer it.

    Raise NotFound for a missing model that is not optional.
    """
    try:
        factory.get_model(model.name)
    except NotFound as error:
        if model.optional:
            return False
        if not model.source:
            raise
        hint = f"{error.hint or ''} To serve it from its source, pass --local.".lstrip()
        raise NotFound(error.message, code=error.code, value=model.served_name, hint=hint) from None
    return True


def _plan_cells(
    source: ValidatedSuite, factory: JobFactory, unavailable_models: dict[str, str]
) -> tuple[list[PlannedCell], list[str], list[str]]:
    """Return the cells, the skip reasons that are due to a key's access level, and the other skip reasons.

    No reason is given for an unavailable victim, a threat for another input size, or an unneeded `fallback` attack. Of
    two specifications with the same cell hash, the one with more images is used.
    """
    cells: dict[str, PlannedCell] = {}
    access_denied_reasons = []
    other_reasons = []
    first_attack_indices: dict[tuple[str, int], int] = {}  # Of those with a cell, by model and threat index.
    for spec in source.job_specs:
        if spec.model in unavailable_models:
            continue
        if not source.suite.threats[spec.threat_index].applies_to(factory.get_model(spec.model).metadata.card.shape):
            continue
        first_attack_index = first_attack_indices.get((spec.model, spec.threat_index), spec.attack_index)
        if source.suite.attacks[spec.attack_index].fallback and first_attack_index < spec.attack_index:
            continue
        unavailable_surrogates = unavailable_models.keys() & set(spec.options.surrogates)
        if unavailable_surrogates:
            other_reasons.append(f"the surrogate {min(unavailable_surrogates)!r} is unavailable")
            continue
        factory.get_dataset(spec.model)  # An error in the data must not be attributed to the attack's entry.
        try:
            job = factory.create_job(spec)
        except AccessDenied as error:
            access_denied_reasons.append(format_skip_reason(error))
        except UnsupportedCombinationError as error:
            other_reasons.append(format_skip_reason(error))
        except InvalidInput as error:
            is_target_error = error.parameter == "--target"
            key_path = ("threats", spec.threat_index, "target") if is_target_error else ("attacks", spec.attack_index)
            with source.file.locate_errors(*key_path):
                raise
        else:
            first_attack_indices.setdefault((spec.model, spec.threat_index), spec.attack_index)
            if job.cell not in cells or job.image_count > cells[job.cell].job.image_count:
                cells[job.cell] = PlannedCell(spec, job)
    return list(cells.values()), access_denied_reasons, other_reasons


def _describe_omitted_norms(source: ValidatedSuite, cells: list[PlannedCell]) -> Iterator[str]:
    """Yield a skip reason for each model that has attack cells, but none in some norm of the suite that applies to it.

    Under a filter of attacks it yields none, since the study may have the other attacks' cells from an earlier call.
    """
    attack_cells = [] if source.overrides.attacks else [cell for cell in cells if cell.job.kind == JobKind.ATTACK]
    for model in dict.fromkeys(cell.spec.model for cell in attack_cells):
        jobs = [cell.job for cell in attack_cells if cell.spec.model == model]
        shape = jobs[0].models[0].metadata.card.shape
        suite_norms = dict.fromkeys(threat.norm for threat in source.suite.threats if threat.applies_to(shape))
        planned_norms = {job.identity.norm for job in jobs}
        names = ", ".join(norm for norm in suite_norms if norm not in planned_norms)
        if names:
            yield f"no attack runs on {model!r} under {names}, which its results and their union therefore omit"


def _create_clean_jobs(cells: list[PlannedCell], factory: JobFactory) -> list[Job]:
    """Return a clean job for each attacked model, covering as many images as its largest attack."""
    image_counts: dict[str, int] = {}
    for spec, job in cells:
        if job.kind == JobKind.ATTACK:
            image_counts[spec.model] = max(job.image_count, image_counts.get(spec.model, 0))
    return [factory.create_clean_job(name, image_count) for name, image_count in image_counts.items()]
