"""The models, settings and versions that are needed to reproduce the results."""

from collections.abc import Iterator, Sequence

from attack_client.analysis.columns import count_true, group_by
from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.run_results import RunResults
from attack_client.engine.verification import STOCHASTIC_DRAW_COUNT
from attack_client.report.blocks import Block, Cell, Paragraph, ParagraphStyle, Table
from attack_client.report.formatting import format_attack, format_run_threat
from attack_client.report.quantities import build_count
from attack_client.report.summary.setup import format_model_source, select_fullest_manifest
from attack_client.storage.manifest import JobKind
from zoogate.settings import format_setting_pairs


def build_method_section(results: ResultSet) -> Iterator[Block]:
    """Yield the tables of models and of runs, the skipped combinations, and the start times and versions."""
    runs_by_model = group_by(results.runs, lambda run: run.model_label)
    model_rows = [_build_model_row(label, runs) for label, runs in runs_by_model.items()]
    yield Table("Models.", ["model", "source", "input", "defenses and gradients", "data", "fingerprint"], model_rows)
    if results.unavailable_models:
        models = "; ".join(f"{name} ({reason})" for name, reason in results.unavailable_models.items())
        yield Paragraph(f"{models}.", label="Unavailable:")

    run_rows = [_build_run_row(run) for run in results.runs if run.manifest.kind != JobKind.CLEAN]
    if run_rows:
        yield Table(
            "Runs.", ["model", "attack", "threat model", "settings", "ledger tag", "images", "finished"], run_rows
        )

    for study in results.studies:
        if study.skip_reasons:
            yield Paragraph("; ".join(study.skip_reasons) + ".", ParagraphStyle.NOTE, "Skipped combinations:")
        versions = ", ".join(f"{name} {version}" for name, version in study.versions.items())
        yield Paragraph(f"{study.title} started at {study.started}, with {versions}.", ParagraphStyle.NOTE)
    if not results.studies:
        manifest = min((run.manifest for run in results.runs), key=lambda manifest: manifest.started)
        yield Paragraph(f"Started at {manifest.started}, with zoogate {manifest.version}.", ParagraphStyle.NOTE)


def _build_model_row(model_label: str, runs: Sequence[RunResults]) -> list[str]:
    """Return the cells of one model: its name, source, input shape, defenses, data and fingerprint."""
    manifest = select_fullest_manifest(runs)
    properties = [" ".join(manifest.defenses)] if manifest.defenses else []
    properties += [f"BPDA approximation of {defense}" for defense in manifest.stand_ins]
    masking_operators = dict.fromkeys(operator for run in runs for operator in run.manifest.masking_operators)
    if masking_operators:
        properties.append(f"automatic BPDA (backward pass only) replaces {', '.join(masking_operators)}")
    policies = dict.fromkeys(run.manifest.output_policy for run in runs)
    properties += [f"scores limited to {policy}" for policy in policies if policy]
    if manifest.training:
        properties.append(f"trained by {manifest.training.replace(',', ', ')}")
    if manifest.is_stochastic:
        properties.append(f"stochastic, so each verification is a majority vote of {STOCHASTIC_DRAW_COUNT} queries")
    data_descriptions = dict.fromkeys(text for run in runs for text in (run.manifest.data_name, *run.manifest.notes))
    shape = "×".join(map(str, manifest.shape))
    descriptions = [format_model_source(manifest), shape, "; ".join(properties), "; ".join(data_descriptions)]
    return [model_label, *descriptions, manifest.identity.fingerprint]


def _build_run_row(run: RunResults) -> list[Cell]:
    """Return the cells of one run: its model, attack, threat model, settings, ledger tag and image counts."""
    identity = run.identity
    options = dict(identity.settings)
    limits = {
        "queries": identity.max_queries,
        "queries_per_try": identity.max_queries_per_radius,
        "fast": identity.fast,
    }
    options |= {name: value for name, value in limits.items() if value}
    if identity.draws > 1:
        options["draws"] = identity.draws
    if run.manifest.kind == JobKind.ATTACK and not run.is_external:
        options["revision"] = run.revision
    options["seed"] = identity.seed
    settings = format_setting_pairs(options).replace(",", ", ")

    counts = build_count(run.image_count), build_count(count_true(run.rows.completed))
    return [run.model_label, format_attack(run), format_run_threat(run), settings, run.manifest.tag, *counts]
