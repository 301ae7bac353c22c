"""Labels the runs of a result set, so that only runs on the same model and the same images are merged."""

from collections.abc import Sequence

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.run_results import RunResults
from zoogate.settings import SettingValue, format_setting_value

_FINGERPRINT_PREFIX_LENGTH = 6

# A model fingerprint and a pixel format. Together they determine how an image file is preprocessed.
type _Preprocessing = tuple[str, str]
# The runs on one set of images: for each preprocessing, the run with the most completed images.
type _DatasetRuns = dict[_Preprocessing, RunResults]


def assign_labels(runs: Sequence[RunResults]) -> None:
    """Extend the `model_label`, `dataset_label` and `attack_label` of `runs`, in place, where they are ambiguous.

    For example, two versions of a model get a fingerprint prefix, and two runs of pgd become "pgd steps=10" and "pgd
    steps=20".
    """
    _assign_model_labels(runs)
    _assign_dataset_labels(runs)
    _assign_attack_labels(runs)


def _assign_model_labels(runs: Sequence[RunResults]) -> None:
    """Append the defenses and a fingerprint prefix to each model name that has several fingerprints."""
    for name, model_runs in group_by(runs, lambda run: run.model_label).items():
        runs_by_fingerprint = group_by(model_runs, lambda run: run.identity.fingerprint)
        if len(runs_by_fingerprint) == 1:
            continue
        for fingerprint, version_runs in runs_by_fingerprint.items():
            # Only some access levels expose the defenses.
            defenses = max((run.manifest.defenses for run in version_runs), key=len)
            details = ", ".join([*defenses, fingerprint[:_FINGERPRINT_PREFIX_LENGTH]])
            for run in version_runs:
                run.model_label = f"{name} ({details})"


def _assign_dataset_labels(runs: Sequence[RunResults]) -> None:
    """Set each run's `dataset_label` to the name of its set of images, numbered if two sets share a name.

    If all `runs` have the same images, the labels stay empty.
    """
    datasets: list[_DatasetRuns] = []
    dataset_indices: dict[RunResults, int] = {}
    for run in sorted(runs, key=lambda run: -count_true(run.rows.completed)):
        matches = (index for index, dataset in enumerate(datasets) if _has_same_images(run, dataset))
        index = next(matches, len(datasets))
        if index == len(datasets):
            datasets.append({})
        datasets[index].setdefault(_get_preprocessing(run), run)
        dataset_indices[run] = index
    if len(datasets) == 1:
        return
    names = [next(iter(dataset.values())).manifest.data_name for dataset in datasets]
    for run, index in dataset_indices.items():
        name = names[index]
        run.dataset_label = name if names.count(name) == 1 else f"{name} ({index + 1})"


def _get_preprocessing(run: RunResults) -> _Preprocessing:
    """Return the model's fingerprint and the pixel format, which together determine how an image is preprocessed."""
    return run.identity.fingerprint, run.identity.pixels


def _has_same_images(run: RunResults, dataset: _DatasetRuns) -> bool:
    """Return whether `run` has the images of `dataset`, by labels, source indices and pixel digests.

    Only the samples that both have are compared, so `--limit` may differ. Two models may preprocess one file
    differently. Their digests then differ, and the dataset's name decides.
    """
    preprocessing = _get_preprocessing(run)
    reference = dataset.get(preprocessing) or next(iter(dataset.values()))
    if run.manifest.is_labelled != reference.manifest.is_labelled:
        return False
    common = slice(min(run.image_count, reference.image_count))
    if run.manifest.is_labelled and (run.rows.label[common] != reference.rows.label[common]).any():
        return False
    both_completed = run.rows.completed[common] & reference.rows.completed[common]
    if (run.rows.source_index[common] != reference.rows.source_index[common])[both_completed].any():
        return False
    if both_completed.any():
        if (run.rows.digest[common] == reference.rows.digest[common])[both_completed].all():
            return True
        if preprocessing in dataset:
            return False
    return run.manifest.data_name == reference.manifest.data_name


def _assign_attack_labels(runs: Sequence[RunResults]) -> None:
    """Append to each attack's name the options that distinguish its runs."""
    groups = group_by(runs, lambda run: (run.attack_label, run.threat, run.eps is None, run.is_transfer))
    for attack_runs in groups.values():
        varying_names = _find_varying_options(attack_runs)
        for run in attack_runs:
            assignments = [
                f"{name}={format_setting_value(value)}"
                for name, value in _get_options(run).items()
                if name in varying_names and value is not None
            ]
            run.attack_label = " ".join([run.attack_label, *assignments])


def _find_varying_options(runs: Sequence[RunResults]) -> set[str]:
    """Return the names of the options that differ between runs with the same model, surrogates and eps.

    "revision" is included if any two runs differ in it, and "queries" only where nothing else differs.
    """
    varying_names = set()
    if len({run.revision for run in runs}) > 1:
        varying_names.add("revision")
    for similar_runs in group_by(runs, lambda run: (run.model_label, run.surrogate_label, run.eps)).values():
        reference_options = _get_options(similar_runs[0])
        differing_names = {
            name
            for run in similar_runs
            for name, value in _get_options(run).items()
            if value != reference_options.get(name)
        }
        if len(differing_names) > 1:
            differing_names.discard("queries")  # The default cap is derived from other settings, such as steps.
        varying_names |= differing_names
    return varying_names


def _get_options(run: RunResults) -> dict[str, SettingValue | None]:
    """Return the settings and options, by display name, that can distinguish two runs of one attack."""
    identity = run.identity
    return {
        **identity.settings,
        "κ": identity.kappa if run.is_transfer else 0,
        "draws": identity.draws,
        "queries": identity.max_queries,
        "queries_per_try": identity.max_queries_per_radius,
        "fast": identity.fast,
        "seed": identity.seed,
        "revision": run.revision,
    }
