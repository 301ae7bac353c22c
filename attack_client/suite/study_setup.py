"""Initializes a study directory: a run directory for each job, and a manifest that merges any previous one."""

import tomllib
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path
from platform import python_version

from attack_client.jobs.base import Job, format_current_time
from attack_client.jobs.runner import initialize_directory
from attack_client.remote.backends.schemes import is_external_endpoint
from attack_client.storage.directories import RunDirectory
from attack_client.storage.manifest import GatewayReference, JobKind
from attack_client.storage.study_examples import enable_cell_examples, store_clean_images
from attack_client.storage.study_manifest import StudyCell, StudyManifest, StudyModel
from attack_client.suite.planner import StudyPlan
from zoogate.errors import InvalidInput
from zoogate.receipts import encode_canonical_json

_RECORDED_PACKAGES = ("zoogate", "numpy", "torch", "scipy", "pillow", "grpcio")
_CELL_LOCK_TIMEOUT_SECONDS = 5  # The workers of a killed command exit shortly after it.


def initialize_study(plan: StudyPlan) -> list[str]:
    """Write the study's manifest and initialize each job's run directory. The caller holds the study's lock.

    Return notes for the user on previous results, such as cells that restart or are no longer reported.
    """
    directory = plan.job_factory.directory
    previous = directory.read_manifest() if directory.has_started() else None
    models = _describe_models(plan)
    for job in plan.jobs:
        _initialize_cell(plan, job)
    _initialize_examples(plan)
    manifest = _create_manifest(plan, models, directory.read_tag())
    notes = []
    if previous is not None:
        changed_models = _find_changed_models(models, previous)
        manifest = _merge_manifests(manifest, previous, _select_retained_cells(plan, previous, changed_models))
        notes += [f"the model {name!r} has changed, so its cells restart." for name in changed_models]
        notes += [
            f"the stored results of {name} are from another revision of the attack, so its cells restart."
            for name in _find_revised_attacks(plan, previous)
        ]
    directory.write_manifest(manifest)

    listed_cells = {cell.cell for cell in manifest.cells}
    if any(run.path.name not in listed_cells for run in directory.list_charged_runs()):
        notes.append("the output directory has cells that are not in this suite; they are kept, but not reported.")
    if any(plan.job_factory.get_cell_directory(job).read_manifest().image_count > job.image_count for job in plan.jobs):
        notes.append("some cells already have more images than the limit; their results include all of those images.")
    return notes


def preview_study(plan: StudyPlan, temporary_path: Path) -> tuple[StudyManifest, list[RunDirectory]]:
    """Return the manifest and the runs that `initialize_study` would leave, without changing the study directory.

    The runs that it would create or extend are initialized under `temporary_path` instead.
    """
    directory = plan.job_factory.directory
    models = _describe_models(plan)
    manifest = _create_manifest(plan, models, tag="")
    if directory.has_started():
        previous = directory.read_manifest()
        retained_cells = _select_retained_cells(plan, previous, _find_changed_models(models, previous))
        manifest = _merge_manifests(manifest, previous, retained_cells)
    runs = {cell.cell: directory.get_cell_directory(cell.cell) for cell in manifest.cells}
    for job in plan.jobs:
        stored_run = runs[job.cell]
        if not stored_run.has_attempts() or stored_run.read_manifest().image_count < job.image_count:
            runs[job.cell] = RunDirectory(temporary_path / job.cell)
            with runs[job.cell].lock_directory():
                initialize_directory(job, runs[job.cell])
    return manifest, list(runs.values())


def _find_changed_models(models: dict[str, StudyModel], previous: StudyManifest) -> list[str]:
    """Return the names of the `models` whose fingerprint differs from that in the `previous` manifest."""
    return [
        name
        for name, model in models.items()
        if name in previous.models and previous.models[name].fingerprint != model.fingerprint
    ]


def _initialize_cell(plan: StudyPlan, job: Job) -> None:
    """Lock and initialize the run directory of `job`. Raise InvalidInput if it holds results of other settings."""
    cell_directory = plan.job_factory.get_cell_directory(job)
    with cell_directory.lock_directory(lock_timeout=_CELL_LOCK_TIMEOUT_SECONDS):
        try:
            initialize_directory(job, cell_directory)
        except InvalidInput as error:
            if error.code != "run_settings_mismatch":
                raise
            raise InvalidInput(
                f"{plan.job_factory.directory.path} contains a study with different settings ({error.value}).",
                code="study_settings_mismatch",
                parameter="--out",
                value=error.value,
                hint="Use a new --out.",
            ) from None


def _initialize_examples(plan: StudyPlan) -> None:
    """Create each attack cell's examples.sqlite if examples are kept, and store the clean images that they need.

    A cell that has begun to keep its examples continues to.
    """
    keeps_examples = plan.source.suite.keep_examples and plan.source.overrides.keep_examples
    largest_jobs: dict[tuple[str, str], Job] = {}  # By what determines a job's clean images.
    for job in sorted(plan.jobs, key=lambda job: job.image_count):
        cell_directory = plan.job_factory.get_cell_directory(job)
        if job.kind == JobKind.ATTACK and keeps_examples:
            enable_cell_examples(cell_directory)
        if cell_directory.compact_examples_path.exists():
            largest_jobs[job.identity.model, job.identity.pixels] = job
    if largest_jobs:
        store_clean_images(plan.job_factory.directory, [(job.data, job.image_count) for job in largest_jobs.values()])


def _create_manifest(plan: StudyPlan, models: dict[str, StudyModel], tag: str) -> StudyManifest:
    """Return the manifest of `plan` for a directory that has no previous results."""
    source = plan.source
    first_job = plan.jobs[0]
    package_versions = {name: package.version for name in _RECORDED_PACKAGES for package in distributions(name=name)}
    gateways = [
        GatewayReference(endpoint=address.endpoint, token_variable=address.token_variable)
        for address in plan.job_factory.config.addresses.values()
        if address.token_variable and not is_external_endpoint(address.endpoint)
    ]
    return StudyManifest(
        tag=tag,
        title=source.suite.title or Path(source.file.name).stem,
        started=format_current_time(),
        in_progress=True,
        versions={"python": python_version()} | package_versions,
        seed=source.suite.seed,
        data_name=first_job.data_name,
        order=first_job.data.order,
        models=models,
        unavailable_models=plan.unavailable_models,
        skip_reasons=plan.skip_reasons,
        epsilons=source.epsilons,
        gateways=list(dict.fromkeys(gateways)),
        cells=[StudyCell.from_identity(job.kind, job.identity) for job in plan.jobs],
        suite_text=source.file.text,
    )


def _merge_manifests(
    manifest: StudyManifest, previous: StudyManifest, retained_cells: list[StudyCell]
) -> StudyManifest:
    """Return `manifest` with `retained_cells` added, and with the start time and other gateways of `previous`.

    The entries of the retained cells' victims are kept too. Clean passes are listed first.
    """
    cells = {cell.cell: cell for cell in manifest.cells}
    unavailable_models = manifest.unavailable_models
    if retained_cells:
        # Cells keep their previous order, so that a filter does not reorder the results.
        listed_hashes = cells.keys() | {cell.cell for cell in retained_cells}
        cells = {cell.cell: cell for cell in previous.cells if cell.cell in listed_hashes} | cells
        unavailable_models = previous.unavailable_models | unavailable_models
    victim_names = {cell.model for cell in cells.values()}
    previous_models = {name: model for name, model in previous.models.items() if name in victim_names}
    token_variables = {gateway.token_variable for gateway in manifest.gateways}
    previous_gateways = [gateway for gateway in previous.gateways if gateway.token_variable not in token_variables]
    return manifest.model_copy(
        update={
            "started": previous.started,
            "models": previous_models | manifest.models,
            "unavailable_models": unavailable_models,
            "gateways": [*manifest.gateways, *previous_gateways],
            "cells": sorted(cells.values(), key=lambda cell: not cell.is_clean),
        }
    )


def _select_retained_cells(plan: StudyPlan, previous: StudyManifest, changed_models: list[str]) -> list[StudyCell]:
    """Return the previous cells that only --model or --attack excludes, with the clean passes that they need.

    They stay in the results, unless they use one of `changed_models`. There are none if the suite was edited, or
    defines no models.
    """
    source = plan.source
    is_same_suite = tomllib.loads(previous.suite_text) == tomllib.loads(source.file.text)  # Comments may differ.
    if not is_same_suite or not source.defines_models:
        return []
    valid_cells = [cell for cell in previous.cells if set(changed_models).isdisjoint(cell.model_names)]
    attack_cells = [
        cell for cell in valid_cells if not cell.is_clean and not source.overrides.is_selected(cell.model, cell.attack)
    ]
    unplanned_models = {cell.model for cell in attack_cells} - {job.identity.model for job in plan.clean_jobs}
    clean_cells = [cell for cell in valid_cells if cell.is_clean and cell.model in unplanned_models]
    return attack_cells + clean_cells


def _find_revised_attacks(plan: StudyPlan, previous: StudyManifest) -> list[str]:
    """Return the attacks that have a previous cell which a cell of another revision replaces."""
    revisions = {
        (job.identity.attack, job.identity.norm): job.traits.revision for job in plan.jobs if job.kind == JobKind.ATTACK
    }
    planned_hashes = {job.cell for job in plan.jobs}
    revised_attacks = set()
    for cell in previous.cells:
        is_replaced = cell.cell not in planned_hashes and plan.source.overrides.is_selected(cell.model, cell.attack)
        if is_replaced and (cell.attack, cell.norm) in revisions:
            run = plan.job_factory.directory.get_cell_directory(cell.cell)
            if run.has_attempts() and run.read_revision() != revisions[cell.attack, cell.norm]:
                revised_attacks.add(cell.attack)
    return sorted(revised_attacks)


def _describe_models(plan: StudyPlan) -> dict[str, StudyModel]:
    """Return the manifest entry of each victim and surrogate, in the suite's order."""
    largest_jobs = {job.identity.model: job for job in sorted(plan.jobs, key=lambda job: job.image_count)}
    metadata = {handle.name: handle.metadata for job in plan.jobs for handle in job.models}
    return {
        model.name: StudyModel(
            fingerprint=metadata[model.name].fingerprint,
            access=metadata[model.name].access,
            family=model.family,
            data_hash=_compute_data_hash(largest_jobs[model.name]) if model.name in largest_jobs else None,
        )
        for model in plan.source.suite.models
        if model.name in metadata
    }


def _compute_data_hash(job: Job) -> str:
    """Hash the job's images and labels. Reading every image also detects a corrupt file before the first query."""
    digest = sha256()
    for sample in range(job.image_count):
        digest.update(encode_canonical_json([job.data.get_digest(sample), job.data.get_label(sample)]))
    return digest.hexdigest()[:32]
