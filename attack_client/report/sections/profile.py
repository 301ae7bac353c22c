"""Each model's robust accuracy under every threat model, and under their union."""

from collections.abc import Iterator
from dataclasses import replace

from attack_client.analysis.result_set import ResultSet
from attack_client.analysis.threat_profile import ThreatProfile, list_threat_profiles
from attack_client.engine.norms import NORMS
from attack_client.report.blocks import Block, Quantity, Table
from attack_client.report.formatting import format_list, format_threat_constraint, quote_name
from attack_client.report.quantities import UNFINISHED, build_count, build_missing_estimate, build_proportion
from attack_client.report.ranking_table import NamedCells, build_clean_accuracy, build_table, format_caveats
from zoogate.formatting import format_count


def build_profile_section(results: ResultSet) -> Iterator[Block]:
    """Yield a table for each model that was attacked under several norms."""
    return map(build_profile_table, list_threat_profiles(results))


def build_profile_table(profile: ThreatProfile) -> Table:
    """Return a row for the clean images, one for each threat model, and one for the union."""
    first_threat, first_case = next(iter(profile.cases.items()))
    rows: list[NamedCells] = []
    for threat, case in profile.cases.items():
        accuracy = build_proportion(case.robust_count, case.image_count)
        rows.append(
            {
                "threat model": format_threat_constraint(threat, case.eps),
                "attacks": ", ".join(dict.fromkeys(run.identity.attack for run in case.runs)),
                "access": str(case.access_level),
                "robust accuracy": accuracy if case.has_result else build_missing_estimate(UNFINISHED),
                "lost only here": build_count(profile.count_sole_failures(threat)) if profile.has_result else "",
                "caveats": format_caveats([case], set()),
            }
        )
    empty_row: NamedCells = dict.fromkeys(rows[0], "")
    if first_case.is_labelled:
        rows.insert(
            0, empty_row | {"threat model": "none (clean)", "robust accuracy": build_clean_accuracy(first_case)}
        )
    union_accuracy = replace(build_union_accuracy(profile), is_emphasized=True)
    for norm in profile.omitted_norms:
        rows.append(empty_row | {"threat model": norm, "robust accuracy": build_missing_estimate("not run")})
    union_name = f"union without {format_omitted_norms(profile)}" if profile.omitted_norms else "union"
    rows.append(empty_row | {"threat model": union_name, "robust accuracy": union_accuracy})
    dataset = f" of {first_threat.dataset_label}" if first_threat.dataset_label else ""
    caption = (
        f"Robust accuracy (95% CI) of {quote_name(profile.model_label)}, untargeted, on "
        f"{format_count(profile.image_count, 'image')}{dataset}. An image is robust in the union if it is in every "
        "row. “Lost only here” counts the images that all other rows leave robust."
    )
    return build_table(caption, rows)


def format_omitted_norms(profile: ThreatProfile) -> str:
    """Return the norms that the suite names but `profile` has no result for, as text such as "l1 and l0"."""
    return format_list(profile.omitted_norms, len(NORMS))


def build_union_accuracy(profile: ThreatProfile) -> Quantity:
    """Return a table cell with the accuracy that is robust under every threat model at once, or "unfinished"."""
    if not profile.has_result:
        return build_missing_estimate(UNFINISHED)
    return build_proportion(profile.union_robust_count, profile.image_count)
