"""`--baseline`: loads the baseline, refuses results that are not comparable with it, and notes what differs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from attack_client.analysis.baseline_matching import (
    BaselineCase,
    CasePair,
    Mismatch,
    MismatchReason,
    get_largest_run,
    list_baseline_cases,
    pair_cases,
)
from attack_client.analysis.columns import count_true
from attack_client.analysis.image_matching import ImageDifference, UnmatchedImage
from attack_client.analysis.result_set import ResultSet, load_results
from attack_client.analysis.run_results import RunResults
from attack_client.analysis.threat_cases import list_threat_cases
from attack_client.data import Dataset
from attack_client.report.formatting import format_objective, replace_unprintable
from attack_client.storage.directories import open_output_directory
from attack_client.storage.manifest import JobKind
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.settings import format_setting_value

_MAX_LISTED_ITEMS = 5
_IMAGE_HINTS = {
    ImageDifference.PIXELS: "Use the baseline's --data, and a model with the same input size and crop.",
    ImageDifference.LABEL: "Use the baseline's labels.",
    ImageDifference.TARGET: "Use the baseline's targets, and for random targets its --seed.",
}


def load_baseline(path: Path) -> ResultSet:
    """Load the run or study in `path` as a baseline.

    Raise InvalidInput if it is unreadable, has no attack, has unfinished images, or has a case whose attacks were all
    inconclusive. The last two would hide a regression.
    """
    try:
        baseline = load_results([open_output_directory(path)])
    except InvalidInput as error:
        raise _create_error(path, error.code, f"cannot be read: {error.message}", error.hint) from None
    if not all(run.is_complete for run in baseline.attack_runs):
        hint = "Repeat the baseline's command to finish it. If a detector stopped it, run it without the detector."
        raise _create_error(path, "baseline_unfinished", "has unfinished images, which would hide a regression.", hint)
    cases = list_baseline_cases(baseline)
    if not cases:
        hint = "Pass the --out directory of `attack-client run` or `bench`."
        raise _create_error(path, "baseline_without_attacks", "has no attack results.", hint)
    for baseline_case in cases:
        if baseline_case.case.inconclusive_mask.any() and not baseline_case.case.tested_mask.any():
            problem = f"has no conclusive result for {_format_case(baseline_case)}."
            raise _create_error(path, "baseline_inconclusive", problem, "Its report gives the cause.")
    return baseline


def require_comparable(
    baseline: ResultSet, candidate: ResultSet, allow_weak_attack: bool, datasets: Mapping[str, Dataset]
) -> list[CasePair]:
    """Return a pair for every case of `baseline`. `datasets` is as for `pair_cases`.

    Raise InvalidInput if `candidate` lacks a case's model, threat model, access level or images, or if its attack is
    weaker than the baseline's and `allow_weak_attack` is not set.
    """
    path = baseline.directories[0].path
    pairs = []
    for outcome in pair_cases(baseline, candidate, datasets):
        if isinstance(outcome, Mismatch):
            raise _create_error(path, outcome.reason, *_describe_mismatch(outcome, candidate))
        pairs.append(outcome)
    for pair in pairs:
        if pair.stronger_runs and not allow_weak_attack:
            problem = f"has a stronger attack on {_format_case(pair.baseline)}: {_format_weaker_attack(pair)}."
            hint = "Use the baseline's attacks and settings, or pass --allow-weak-attack."
            raise _create_error(path, "attack_weaker_than_baseline", problem, hint)
    return pairs


def _create_error(path: Path, code: str, problem: str, hint: str | None) -> InvalidInput:
    """Return an InvalidInput with `code`, `hint` and the message "--baseline `path` `problem`"."""
    message = replace_unprintable(f"--baseline {path} {problem}")
    return InvalidInput(message, code=str(code), parameter="--baseline", value=str(path), hint=hint)


def _describe_mismatch(mismatch: Mismatch, candidate: ResultSet) -> tuple[str, str]:
    """Return the `problem` and the `hint` for `_create_error`, such as "has the model 'a', which …"."""
    baseline_case = mismatch.baseline
    if mismatch.image:
        return _describe_unmatched_image(mismatch.image, baseline_case)
    if mismatch.reason == MismatchReason.DIFFERENT_CORRUPTIONS:
        return (
            f"has other corruption files than the new results, for {_format_case(baseline_case)}.",
            "Pass the baseline's directory as `--set files=DIRECTORY`, or run the baseline again on these files.",
        )
    if mismatch.reason == MismatchReason.MISSING_MODEL:
        names = _format_list([repr(run.model_label) for run in candidate.attack_runs])
        return (
            f"has the model {baseline_case.case.model_label!r}, which the new results lack. They have: {names}.",
            "Evaluate every model of the baseline under the same name, or use one of its cells/ as the baseline.",
        )
    if mismatch.reason == MismatchReason.MISSING_THREAT_MODEL:
        threats = _format_list([format_objective(run.threat, run.eps) for run in candidate.attack_runs])
        return (
            f"has {_format_case(baseline_case)}, which the new results lack. Their threat models are: {threats}.",
            "Evaluate every model under the baseline's threat models.",
        )
    return (
        f"has {_format_case(baseline_case)}, and the new results have no attack at that access level.",
        f"Add the baseline's attack: {_format_list([run.identity.attack for run in baseline_case.case.runs])}.",
    )


def _describe_unmatched_image(image: UnmatchedImage, baseline_case: BaselineCase) -> tuple[str, str]:
    """Return the problem and the hint for a baseline's image that the new results lack."""
    run = get_largest_run(baseline_case.case)
    if image.difference == ImageDifference.COUNT:
        return (
            f"has {format_count(run.image_count, 'image')} for {_format_case(baseline_case)}, "
            f"and the new results have only {image.sample:,}.",
            f"Use the baseline's --data, with --limit {run.image_count}.",
        )
    return (
        f"has different images: its sample {image.sample} of {run.manifest.data_name} differs in its "
        f"{image.difference}, for {_format_case(baseline_case)}.",
        _IMAGE_HINTS[image.difference],
    )


def list_comparison_notes(baseline: ResultSet, candidate: ResultSet, pairs: Sequence[CasePair]) -> list[str]:
    """Return how the two sides differ apart from their models, and what was not compared."""
    notes = [note for pair in pairs for note in _generate_pair_notes(pair)]
    compared_runs = {(pair.candidate.eps, get_largest_run(pair.candidate)) for pair in pairs}
    compared_runs |= {(None, run) for _, run in compared_runs}
    uncompared_cases = [
        f"{case.model_label!r} at {format_objective(threat, eps)}, {case.access_level} access"
        for threat, eps, cases in list_threat_cases(candidate)
        for case in cases
        if (eps, get_largest_run(case)) not in compared_runs
    ]
    if uncompared_cases:
        notes.append(f"not compared, because the baseline lacks them: {_format_list(uncompared_cases)}.")
    if baseline.select_runs(JobKind.CLEVER) or baseline.select_runs(JobKind.CERTIFY):
        notes.append("CLEVER scores and certified radii are not compared.")
    return list(dict.fromkeys(map(replace_unprintable, notes)))


def _generate_pair_notes(pair: CasePair) -> Iterator[str]:
    """Yield a sentence for each way in which the two sides of `pair` differ: in name, attacks or images."""
    baseline, candidate = pair.baseline.case, pair.candidate
    subject = _format_case(pair.baseline)
    if baseline.model_label != candidate.model_label:
        yield f"{candidate.model_label!r} is compared with the baseline's {baseline.model_label!r}."
    if pair.baseline.has_derived_eps:
        yield "a threat model without an eps is compared at the baseline's median distance."
    if pair.stronger_runs:
        yield f"a weaker attack may hide a regression of {subject}: {_format_weaker_attack(pair)}."
    elif set(map(_format_attack, candidate.runs)) - set(map(_format_attack, baseline.runs)):
        yield f"the attacks on {subject} differ from the baseline's, so a drop may be due to a stronger attack."
    if baseline.inconclusive_mask.any():
        images = format_count(count_true(baseline.inconclusive_mask), "image")
        yield f"{subject}: the comparison excludes {images} on which the baseline is inconclusive."
    baseline_count, candidate_count = get_largest_run(baseline).image_count, get_largest_run(candidate).image_count
    if candidate_count > baseline_count:
        yield f"the comparison covers the {baseline_count:,} of {candidate_count:,} images that the baseline has."


def _format_case(baseline_case: BaselineCase) -> str:
    """Return text such as "'resnet' at L∞ ≤ 8/255, untargeted, gradient access"."""
    case = baseline_case.case
    threat = format_objective(baseline_case.threat, None if baseline_case.has_derived_eps else case.eps)
    return f"{case.model_label!r} at {threat}, {case.access_level} access"


def _format_weaker_attack(pair: CasePair) -> str:
    """Return a clause that lists the baseline's stronger attacks, and then the attacks of the new results."""

    def format_runs(runs: Sequence[RunResults]) -> str:
        """List each run's attack, with its settings and its number of images."""
        return _format_list([f"{_format_attack(run)} on {format_count(run.image_count, 'image')}" for run in runs])

    return (
        f"the baseline has {format_runs(pair.stronger_runs)}; the new results have {format_runs(pair.candidate.runs)}"
    )


def _format_attack(run: RunResults) -> str:
    """Return the attack's name with everything that determines its strength, such as "pgd (steps=20, queries=100)"."""
    identity = run.identity
    options = {
        **identity.settings,
        "queries": identity.max_queries,
        "queries_per_try": identity.max_queries_per_radius,
        "draws": identity.draws if identity.draws > 1 else None,
        "surrogates": run.surrogate_label,
        "revision": None if run.revision == 1 else run.revision,
    }
    details = [f"{name}={format_setting_value(value)}" for name, value in options.items() if value is not None]
    if run.eps is None:
        details.append("minimum-norm")
    if run.manifest.output_policy:
        details.append(run.manifest.output_policy)
    if run.manifest.is_stochastic:
        details.append("stochastic model")
    return f"{identity.attack} ({', '.join(details)})"


def _format_list(items: Sequence[str]) -> str:
    """Join the first 5 distinct `items` with semicolons, and append "and N more"; "none" if there are no items."""
    unique_items = list(dict.fromkeys(items))
    text = "; ".join(unique_items[:_MAX_LISTED_ITEMS]) or "none"
    omitted_count = len(unique_items) - _MAX_LISTED_ITEMS
    return f"{text}; and {omitted_count:,} more" if omitted_count > 0 else text
