"""`python -m benchmarks [TABLE[:ROW]]...` prints the tables of docs/performance.md and docs/benchmarks.md."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the commands do. It must be set before NumPy is imported.

from benchmarks import (
    baselines,
    clever,
    commands,
    detector,
    features,
    in_process,
    large_ledger,
    output_policies,
    robustness,
    scale,
    soak,
    sparse,
    spatial,
    speed,
    strength,
)
from benchmarks.harness import Harness, printed_rows, start_harness, tested_row_names
from benchmarks.targets import (
    attack_time,
    gpu,
    label_baselines,
    label_priors,
    query_efficiency,
    serving,
    step_cost,
    throughput,
)
from zoogate.errors import suggest_choices

# Each function takes the harness and the row filter, which is the text after the colon, or "" for all rows.
TABLES: dict[str, Callable[[Harness, str], None]] = {
    "auto": attack_time.measure_auto,
    "evaluate": in_process.measure_evaluate,
    "pgd": attack_time.measure_pgd,
    "curve": attack_time.measure_minimum_norm,
    "scores": query_efficiency.measure_auto_score,
    "guided": query_efficiency.measure_guided,
    "labels-l2": partial(label_baselines.compare_label_attacks, norm="l2"),
    "labels-linf": partial(label_baselines.compare_label_attacks, norm="linf"),
    "output-policies": output_policies.measure_output_policies,
    "priors-l2": partial(label_priors.measure_label_priors, norm="l2"),
    "priors-linf": partial(label_priors.measure_label_priors, norm="linf"),
    "poor-priors": label_priors.measure_poor_priors,
    "black-box": throughput.measure_black_box,
    "gradients": throughput.measure_gradients,
    "serving": serving.measure_serving,
    "step-cost": step_cost.measure_step_cost,
    "gpu": gpu.measure_gpu,
    "commands": commands.measure_commands,
    "threat-models": features.measure_threat_models,
    "stored-results": features.measure_stored_results,
    "interfaces": speed.measure_interfaces,
    "defense-times": speed.measure_defense_times,
    "overheads": speed.measure_client_overhead,
    "scale": scale.measure_image_scaling,
    "workers": scale.measure_worker_scaling,
    "ledger": large_ledger.measure_ledger,
    "soak": soak.run_soak_test,
    "gradient": baselines.compare_gradient_attacks,
    "transfer": baselines.compare_transfer_attacks,
    "query": baselines.compare_query_attacks,
    "patch": sparse.compare_patch_attacks,
    "published": strength.measure_published_cifar10,
    "published-imagenet": strength.measure_published_imagenet,
    "hard-models": robustness.measure_hard_models,
    "other-norms": robustness.measure_other_norms,
    "autoattack": robustness.measure_autoattack,
    "masking": robustness.measure_masking,
    "evaluate-masking": in_process.measure_evaluate_masking,
    "detector": detector.measure_detector,
    "spatial": spatial.compare_spatial,
    "sparse": sparse.compare_sparse_attacks,
    "sparse-tuning": sparse.print_baseline_tuning,
    "clever": clever.compare_clever,
    "defenses": strength.measure_defenses,
    "imagenet": strength.measure_imagenet,
}


def main(arguments: list[str]) -> None:
    """Print each table in `arguments`, which have the form TABLE[:ROW]; all tables if there are none."""
    parser = ArgumentParser("python -m benchmarks", epilog=f"Tables: {', '.join(sorted(TABLES))}.")
    parser.add_argument("tables", nargs="*", metavar="TABLE[:ROW]", help="A table, or its rows of one name.")
    selections = [argument.partition(":") for argument in parser.parse_args(arguments).tables or TABLES]
    for table, _, _ in selections:
        if table not in TABLES:
            parser.error(f"there is no table {table!r}. {suggest_choices(table, TABLES)}")
    with start_harness() as harness:
        for table, _, row_filter in selections:
            print(f"\n## {table}\n")
            printed_rows.clear()
            tested_row_names.clear()
            TABLES[table](harness, row_filter)
            if row_filter and not printed_rows:
                hint = suggest_choices(row_filter, tested_row_names) if tested_row_names else "Omit it for all rows."
                parser.error(f"the table {table} has no row {row_filter!r}. {hint}")


if __name__ == "__main__":
    main(sys.argv[1:])
