"""What was evaluated: the models and their sources, the data, and the threat models."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from urllib.parse import urlsplit

import numpy as np

from attack_client.analysis.columns import group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults, ThreatKey
from attack_client.engine.norms import format_distance
from attack_client.report.blocks import BulletList, Table
from attack_client.report.formatting import format_list, format_threat
from attack_client.report.quantities import build_count
from attack_client.report.ranking_table import NamedCells, build_table
from attack_client.storage.manifest import RunManifest
from zoogate.formatting import format_count

_FINGERPRINT_PREFIX_LENGTH = 12
_MAX_LISTED_DATASETS = 3
_MAX_LISTED_EPSILONS = 6


def build_model_table(results: ResultSet, model_labels: Sequence[str]) -> Table:
    """Return a table of each model's source, training, defenses, score limits, parameter count and fingerprint.

    `model_labels` selects the rows, and may be only some of the models in `results`.
    """
    runs_by_model = group_by(results.runs, lambda run: run.model_label)
    rows: list[NamedCells] = []
    for label in model_labels:
        manifest = select_fullest_manifest(runs_by_model[label])
        properties = [*manifest.defenses, *(["stochastic"] if manifest.is_stochastic else [])]
        policies = dict.fromkeys(run.manifest.output_policy for run in runs_by_model[label])
        rows.append(
            {
                "model": label,
                "source": format_model_source(manifest),
                "training": manifest.training.replace(",", ", "),
                "defenses": "; ".join(properties).replace(",", ", "),
                "scores": "; ".join(filter(None, policies)),
                "parameters": build_count(manifest.parameter_count) if manifest.parameter_count else "",
                "fingerprint": manifest.identity.fingerprint[:_FINGERPRINT_PREFIX_LENGTH],
            }
        )
    if len(model_labels) < len(runs_by_model):
        return build_table(f"{len(model_labels)} of the {len(runs_by_model)} models. All are under Method.", rows)
    return build_table("The model." if len(rows) == 1 else "The models.", rows)


def select_fullest_manifest(model_runs: Sequence[RunResults]) -> RunManifest:
    """Return the manifest of one model's runs that has its parameter count and its source, if any has them.

    A key without gradient access sees less of a model.
    """
    return max((run.manifest for run in model_runs), key=lambda manifest: (manifest.parameter_count, manifest.source))


def format_model_source(manifest: RunManifest) -> str:
    """Return where the model came from, without local directories or a URL's credentials.

    Without a recorded source, name its gateway, or else return "not recorded".
    """
    source = manifest.source
    if "://" in source:
        url = urlsplit(source)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    if source:
        has_scheme = re.match(r"[a-z]{2,}:[^/]", source)
        return source if has_scheme else PurePath(source).name
    if manifest.gateways:
        endpoint = manifest.gateways[0].endpoint
        return "a local gateway" if endpoint.startswith("unix:") else f"the gateway {endpoint}"
    return "not recorded"


def build_setup_list(results: ResultSet, max_threat_count: int) -> BulletList:
    """Describe each dataset, and the first `max_threat_count` threat models with their attacks."""
    runs_by_dataset = group_by(results.attack_runs or results.runs, lambda run: run.dataset_label)
    datasets = [_describe_dataset(runs) for runs in runs_by_dataset.values()]
    items = [("Data:", f"{format_list(datasets, _MAX_LISTED_DATASETS)}.")]
    runs_by_threat = results.group_attacks_by_threat()
    for threat, runs in list(runs_by_threat.items())[:max_threat_count]:
        items.append(("Threat model:", " ".join(_generate_threat_sentences(threat, runs, results))))
    if len(runs_by_threat) > max_threat_count > 0:
        other_threats = [format_threat(threat) for threat in runs_by_threat][max_threat_count:]
        omitted = f" and {len(other_threats) - 2:,} more" if len(other_threats) > 2 else ""
        items.append(("Other threat models:", f"{'; '.join(other_threats[:2])}{omitted}."))
    return BulletList(items)


def _describe_dataset(runs: Sequence[RunResults]) -> str:
    """Return text such as "100 labelled images from test.npz, as 3×32×32, in 10 classes", for the largest run."""
    largest_run = max(runs, key=lambda run: run.image_count)
    manifest = largest_run.manifest
    images = format_count(largest_run.image_count, "labelled image" if manifest.is_labelled else "unlabelled image")
    shapes = format_list(list(dict.fromkeys("×".join(map(str, run.manifest.shape)) for run in runs)))
    text = f"{images} from {largest_run.dataset_label or manifest.data_name}, as {shapes}"
    if manifest.is_labelled:
        class_count = len(np.unique(largest_run.rows.label))
        subset = "" if class_count == manifest.class_count else f"{class_count:,} of the "
        text += f", in {subset}{format_count(manifest.class_count, 'class', 'classes')}"
    return text


def _generate_threat_sentences(threat: ThreatKey, runs: Sequence[RunResults], results: ResultSet) -> Iterator[str]:
    """Yield a sentence with `threat` and its eps values, and one with the attacks of `runs` by access level."""
    epsilons = [format_distance(eps, threat.norm) for eps in results.list_epsilons(threat, runs)]
    budgets = [f"ε = {format_list(epsilons, _MAX_LISTED_EPSILONS)}"] if epsilons else []
    if any(run.eps is None for run in runs):
        budgets.append("a search for each image's smallest perturbation")
    yield f"{format_threat(threat)}; {', and '.join(budgets)}; pixels in [0,1]."
    sorted_runs = sorted(runs, key=lambda run: run.access_level.position)
    attacks = [
        f"{format_list(list(dict.fromkeys(run.identity.attack for run in level_runs)))} ({level})"
        for level, level_runs in group_by(sorted_runs, lambda run: run.access_level).items()
    ]
    yield f"Attacks, by access: {'; '.join(attacks)}."
