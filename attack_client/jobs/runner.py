"""Initializes a job's run directory, and runs the samples that have no result yet."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np

from attack_client.engine.norms import format_distance
from attack_client.jobs.base import Job, ModelHandle, format_current_time
from attack_client.jobs.progress import Progress
from attack_client.jobs.recorder import Recorder
from attack_client.remote.backends.external import create_cap_error
from attack_client.remote.gateway import Gateway
from attack_client.storage.directories import OutputDirectory, RunDirectory
from attack_client.storage.examples import initialize_examples_file
from attack_client.storage.manifest import GatewayReference, RunManifest
from zoogate.arrays import Bools
from zoogate.endpoints import DEFAULT_KEY_VARIABLE
from zoogate.errors import BudgetSpent, InvalidInput
from zoogate.formatting import format_count
from zoogate.version import get_version


def initialize_directory(job: Job, directory: RunDirectory) -> None:
    """Write the manifest and, if the job keeps one, examples.npy. It spends no query, and the caller holds the lock.

    A resumed run keeps its rows, and never has fewer images than before. Raise InvalidInput if `directory` has an
    attempt with other data, settings or gateway, or of another revision of the attack.
    """
    stored = directory.read_manifest() if directory.has_started() else None
    if stored and directory.has_attempts():
        manifest = _build_manifest(job, directory, stored, max(job.image_count, stored.image_count))
        _require_compatible(job, directory, stored, manifest)
        if job.traits.revision is not None:
            traits = job.traits.model_copy(update={"revision": directory.read_revision()})
            manifest = manifest.model_copy(update={"traits": traits})
    else:
        manifest = _build_manifest(job, directory, stored, job.image_count)
    if job.keeps_examples:
        initialize_examples_file(directory, job.data, manifest.image_count)
    directory.write_manifest(manifest)


def get_class_names(job: Job) -> dict[int, str]:
    """Return the victim's class names by index: its own, or else those that the data gives it."""
    return dict(enumerate(job.models[0].metadata.card.class_names or job.data.class_names))


def _build_manifest(job: Job, directory: RunDirectory, stored: RunManifest | None, image_count: int) -> RunManifest:
    """Return the job's manifest, with the start time and the attempt state of the `stored` one if there is one."""
    victim = job.models[0]
    gateways = []
    if victim.gateway.has_ledger and not victim.is_local:
        gateways.append(GatewayReference(endpoint=victim.gateway.endpoint, token_variable=DEFAULT_KEY_VARIABLE))
    labels = None if job.data.labels is None else job.data.labels[:image_count].tolist()
    class_names = get_class_names(job)
    named_labels = {label for label in class_names if str(label) == job.identity.target}.union(labels or ())
    return RunManifest(
        tag=directory.read_tag(),
        kind=job.kind,
        cell=job.cell,
        identity=job.identity,
        in_progress=stored.in_progress if stored else False,
        attempt_count=stored.attempt_count if stored else 0,
        started=stored.started if stored else format_current_time(),
        version=get_version(),
        gateways=tuple(gateways),
        public_key=victim.gateway.public_key,
        source=victim.source
        or victim.metadata.source
        or ("" if victim.gateway.has_ledger else victim.gateway.endpoint),
        unaudited_surrogates=tuple(
            index for index, model in enumerate(job.models) if index and not model.gateway.has_ledger
        ),
        shape=victim.metadata.card.shape,
        class_count=victim.metadata.card.classes,
        class_names={label: class_names[label] for label in sorted(class_names.keys() & named_labels)},
        is_stochastic=victim.metadata.random,
        defenses=victim.metadata.defenses,
        stand_ins=victim.metadata.stand_ins,
        masking_operators=victim.metadata.masking_operators,
        output_policy=str(victim.metadata.output_policy),
        parameter_count=victim.metadata.parameters,
        training=victim.metadata.training,
        data_name=job.data_name,
        order=job.data.order,
        image_count=image_count,
        notes=job.data.notes,
        traits=job.traits,
        labels=labels,
    )


def _require_compatible(job: Job, directory: RunDirectory, stored: RunManifest, requested: RunManifest) -> None:
    """Raise InvalidInput if the stored run differs from the job in data, revision, gateway or settings."""
    if stored.image_count > len(job.data):
        raise InvalidInput(
            f"{directory.path} contains a run on {format_count(stored.image_count, 'image')}, "
            f"and --data has only {len(job.data):,}.",
            code="data_smaller_than_run",
            parameter="--data",
            value=job.data_name,
            hint="Give a new --out.",
        )
    if would_mix_revisions(job, directory):
        stored_revision = directory.read_revision()
        raise InvalidInput(
            f"{directory.path} contains results of revision {stored_revision} of {job.identity.attack}, "
            f"so rows of revision {job.traits.revision} cannot be added.",
            code="attack_revision_mismatch",
            parameter="--out",
            value=stored_revision,
            hint=f"Give a new --out. `attack-client report {directory.path}` still reports the stored results.",
        )
    difference = next(_list_differences(job, directory, stored, requested), None)
    if difference:
        raise InvalidInput(
            f"{directory.path} contains a run with different settings ({difference}).",
            code="run_settings_mismatch",
            parameter="--out",
            value=difference,
            hint="Give a new --out.",
        )


def _list_differences(job: Job, directory: RunDirectory, stored: RunManifest, requested: RunManifest) -> Iterator[str]:
    """Yield a clause for each difference in gateway, settings or data. The cheap comparisons come first."""
    if stored.public_key != requested.public_key:
        yield "it ran on another gateway"
    stored_options, requested_options = stored.list_identity_options(), requested.list_identity_options()
    for name in requested_options | stored_options:
        if stored_options.get(name) != requested_options.get(name):
            stored_value = _format_option(name, stored_options.get(name), stored.identity.norm)
            requested_value = _format_option(name, requested_options.get(name), requested.identity.norm)
            yield f"{name} was {stored_value}, is {requested_value}"
    if stored.labels != (requested.labels[: stored.image_count] if requested.labels else None):
        yield "the data's labels differ"
    targets = job.data.targets if requested.identity.target == "file" else None
    for row in directory.read_final_rows():
        if row.digest != job.data.get_digest(row.sample):
            yield f"the image of sample {row.sample} differs"
        if targets is not None and row.target != targets[row.sample]:
            yield "the data's targets differ"


def _format_option(name: str, value: Any, norm: str | None) -> str:
    """Return the option's `value` for a message: "not set" for None, and an eps in the notation of `norm`."""
    if value is None:
        return "not set"
    return format_distance(value, norm) if name == "eps" and value and norm else str(value)


def would_mix_revisions(job: Job, directory: RunDirectory) -> bool:
    """Return whether `directory` has an attempt of the job's attack at another revision of its algorithm.

    A stored revision 0 has the cell hash of revision 1, and conflicts with it only if the job would add rows.
    """
    if job.traits.revision is None or not directory.has_attempts():
        return False
    if directory.read_manifest().identity.attack != job.identity.attack:
        return False
    stored_revision = directory.read_revision()
    if (stored_revision, job.traits.revision) == (0, 1):
        return bool(get_pending_mask(job, directory).any())
    return stored_revision != job.traits.revision


def get_pending_mask(job: Job, directory: RunDirectory, progress: Progress | None = None) -> Bools:
    """Return, for each of the job's samples, whether it still has to run, because `directory` has no final row for it.

    It also adds the final rows to `progress`, and sets `progress.image_count`.
    """
    progress = progress or Progress()
    progress.image_count = job.image_count
    pending_mask = np.ones(job.image_count, bool)
    for row in directory.read_final_rows():
        if row.sample < job.image_count:
            pending_mask[row.sample] = False
            progress.add_result(row)
    return pending_mask


def run_job(job: Job, directory: RunDirectory, progress: Progress) -> bool:
    """Run the pending samples in an initialized directory. Return False if the budget ran out first.

    With pending samples, it increments the manifest's attempt count. It updates `progress` throughout.
    """
    progress.remaining_budget = job.models[0].gateway.remaining_budget
    pending_samples = np.flatnonzero(get_pending_mask(job, directory, progress)).tolist()
    if pending_samples:
        manifest = directory.read_manifest()
        directory.write_manifest(manifest.model_copy(update={"attempt_count": manifest.attempt_count + 1}))
        with closing(Recorder(job, directory, progress)) as recorder:
            job.run_samples(pending_samples, recorder)
            recorder.record_completion()
    return progress.finished_count == job.image_count


def track_requests(gateway: Gateway, directory: OutputDirectory) -> AbstractContextManager[None]:
    """Return a context in which an HTTP endpoint's request counts continue from, and are stored in, `directory`.

    Its query cap therefore spans resumed runs. It does nothing for other connections, or if `directory` has no
    manifest.
    """
    if not directory.manifest_path.exists():
        return nullcontext()
    return gateway.track_requests(directory.path, is_study=not isinstance(directory, RunDirectory))


def create_budget_error(models: Sequence[ModelHandle]) -> BudgetSpent:
    """Return the error of an unfinished job, which names the key or the endpoint with the smallest remaining budget."""
    gateway = min((handle.gateway for handle in models), key=lambda gateway: gateway.usage().remaining)
    if not gateway.has_ledger:
        return create_cap_error(gateway.usage().budget)
    key = gateway.receipt.key
    if any(handle.metadata.challenge for handle in models):
        return BudgetSpent(
            f"the key {key!r} has spent its budget, or that of some of the challenge's images. The rest is saved.",
            code="challenge_budget_spent",
            value=key,
            hint="`attack-client submit` submits the examples found. A top-up does not raise an image's budget.",
        )
    return BudgetSpent(
        f"the budget of the key {key!r} is spent. Finished images are saved.",
        code="budget_spent",
        value=key,
        hint=f"After `model-server keys top-up {key} N`, the same command resumes the run.",
    )
