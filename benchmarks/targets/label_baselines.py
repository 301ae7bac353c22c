"""The queries with which `auto-label` reaches the median distance of the best published label attack."""

from dataclasses import replace

import numpy as np

from attack_client.engine.norms import format_distance
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.peers.jobs import PeerJob
from benchmarks.targets.query_factors import compute_distance_curves, estimate_query_factor, format_query_factor
from benchmarks.targets.verdicts import format_model_name

_WORKLOADS = {  # The image count for each norm, and the baselines' query counts.
    "keras_cnn": ({"linf": 100, "l2": 60}, (1000, 4000)),
    "convex_small_linf2": ({"linf": 300, "l2": 60}, (1000,)),
    "resnet20_pgd_linf8": ({"linf": 160, "l2": 20}, (1000,)),
    "resnet20_natural": ({"linf": 160, "l2": 60}, (1000,)),
    "mobilenetv3": ({"linf": 10, "l2": 10}, (1000,)),
}
_RECIPES = {
    "linf": {"RayS": "original_rays", "ADBA": "original_adba"},
    "l2": {
        "HopSkipJump (Foolbox)": "hopskipjump",
        "HopSkipJump (ART)": "art_hopskipjump",
        "CGBA": "original_cgba",
        "TtBA": "original_ttba",
    },
}
_TARGET_FACTOR = 2


def compare_label_attacks(harness: Harness, row_filter: str, norm: str) -> None:
    """Print each baseline's median distance, and the factor by which `auto-label` needs fewer queries than the best."""
    baseline_names = [*_RECIPES[norm], *(["`rays`"] if norm == "linf" else [])]
    columns = "`auto-label` with half", "factor (95% interval)", f"≥ {_TARGET_FACTOR}×"
    print_header("model", "images", "queries", *baseline_names, *columns)
    for model, (image_counts, checkpoints) in _WORKLOADS.items():
        if not matches_filter(model, row_filter):
            continue
        image_count, max_queries = image_counts[norm], checkpoints[-1]
        job = PeerJob("", model, norm, image_count, max_queries=max_queries, query_checkpoints=checkpoints)
        peer_results = [harness.run_peer(replace(job, recipe=recipe)) for recipe in _RECIPES[norm].values()]
        data = harness.save_dataset(peer_results[0].images, peer_results[0].labels)
        curves = {}
        for attack in ("auto-label", "rays") if norm == "linf" else ("auto-label",):
            rows = harness.run_attack(attack, model, data, norm=norm, queries=max_queries)
            curves[attack] = compute_distance_curves(sorted(rows, key=lambda row: row["source_index"]), max_queries)
        baselines = [result.checkpoint_distances for result in peer_results]
        if norm == "linf":
            baselines.append(curves["rays"][:, checkpoints])
        for index, checkpoint in enumerate(checkpoints):
            distances = np.stack([baseline[:, index] for baseline in baselines], axis=1)
            factor = estimate_query_factor(curves["auto-label"], distances, checkpoint)
            medians = *np.median(distances, axis=0), np.median(curves["auto-label"][:, checkpoint // _TARGET_FACTOR])
            print_row(
                format_model_name(model),
                image_count,
                f"{checkpoint:,}",
                *(format_distance(float(median), norm) for median in medians),
                format_query_factor(factor, checkpoint, max_queries),
                factor.format_verdict(_TARGET_FACTOR),
            )
