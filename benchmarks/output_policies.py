"""What top-k and rounded scores cost `auto-score`, beside full scores and labels."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from attack_client import run_attack
from attack_client.engine.norms import format_distance, format_norm
from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.peers.jobs import get_cifar10_test_path

_FIRST_INDEX, _IMAGE_COUNT = 1000, 60  # The attacks were tuned on the first 40 test images.
_QUERY_CAP = 2000
_POLICY_OPTIONS = {"full scores": "", "top-5": "--top-k=5", "top-1": "--top-k=1", "2 decimals": "--decimals=2"}


class _Setting(NamedTuple):
    model: str
    norm: str
    eps: float
    target: str | None


_SETTINGS = (
    _Setting("resnet20_natural", "linf", 4 / 255, None),
    _Setting("resnet20_natural", "l2", 0.5, None),
    _Setting("keras_cnn", "linf", 8 / 255, None),
    _Setting("keras_cnn", "linf", 12 / 255, "random"),
    _Setting("keras_cnn", "l2", 1.5, "random"),
    _Setting("resnet2b_pgd_linf2", "linf", 8 / 255, None),
    _Setting("resnet2b_pgd_linf2", "l2", 1.0, None),
    _Setting("resnet2b_pgd_linf2", "linf", 24 / 255, "random"),
)


def measure_output_policies(harness: Harness, row_filter: str) -> None:
    """Print the successes and mean queries under each policy, and check every example on the unrestricted model."""
    print_header("model", "threat model", "goal", "images", *_POLICY_OPTIONS, "labels", "false successes")
    with np.load(get_cifar10_test_path()) as arrays:
        selection = slice(_FIRST_INDEX, _FIRST_INDEX + _IMAGE_COUNT)
        data_path = harness.save_dataset(arrays["images"][selection], arrays["labels"][selection])
    for setting in _SETTINGS:
        if not matches_filter(setting.model, row_filter):
            continue
        base_name = harness.serve_model(setting.model)
        outcomes = [
            _attack_model(harness, "auto-score", _serve_with_policy(harness, base_name, option), setting, data_path)
            for option in _POLICY_OPTIONS.values()
        ]
        outcomes.append(_attack_model(harness, "auto-label", base_name, setting, data_path))
        print_row(
            f"`{setting.model}`",
            f"{format_norm(setting.norm)} {format_distance(setting.eps, setting.norm)}",
            "targeted" if setting.target else "untargeted",
            outcomes[0].image_count,
            *(f"{outcome.success_count} ({outcome.mean_queries:,.0f})" for outcome in outcomes),
            sum(outcome.false_success_count for outcome in outcomes),
        )


class _Outcome(NamedTuple):
    image_count: int  # Of the correctly classified images, which are the ones attacked.
    success_count: int
    mean_queries: float
    false_success_count: int


def _serve_with_policy(harness: Harness, base_name: str, option: str) -> str:
    """Return the served name of `base_name` under the policy `option`, such as --top-k=5. Add it if needed."""
    if not option:
        return base_name
    served_name = base_name + option.replace("=", "-")
    return harness.add_model(served_name, f"zoo:{base_name}", option, "--expose=scores")


def _attack_model(harness: Harness, attack: str, served_name: str, setting: _Setting, data_path: Path) -> _Outcome:
    """Run `attack` on `served_name`, and count its successes and those that the unrestricted model does not confirm."""
    gateway = harness.shared_memory_gateway
    options = {"norm": setting.norm, "eps": setting.eps, "target": setting.target, "queries": _QUERY_CAP}
    with TemporaryDirectory(dir=harness.scratch_directory) as output_directory:
        rows = run_attack(gateway, attack, model=served_name, data=data_path, out=output_directory, **options)
        examples = np.load(Path(output_directory, "examples.npy"))
    predictions = gateway.model(harness.serve_model(setting.model)).scores(np.nan_to_num(examples)).argmax(axis=1)
    attacked_rows = [row for row in rows if row["clean_correct"]]
    successes = [row for row in attacked_rows if row["success"]]
    false_success_count = 0
    for row in successes:
        prediction = predictions[row["sample"]]
        false_success_count += int(prediction != row["target"] if setting.target else prediction == row["label"])
    mean_queries = float(np.mean([row["queries"] for row in attacked_rows]))
    return _Outcome(len(attacked_rows), len(successes), mean_queries, false_success_count)
