"""`attack-client submit`, and the hidden command that reads the data of `model-server challenge create`."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from attack_client.cli.options import DataOption, EndpointOption, KeyOption, LimitOption
from attack_client.connections import connect
from zoogate.cli import print_table
from zoogate.formatting import format_count

if TYPE_CHECKING:
    from zoogate.v1 import gateway_pb2 as pb


def describe_challenge(challenge: pb.Challenge) -> str:
    """Return a sentence with the rules of `challenge`, in the options that a run needs."""
    threat = f"--norm {challenge.norm}" + (f" --eps {challenge.eps}" if challenge.HasField("eps") else "")
    return (
        f"It is in the challenge {challenge.name!r}: {format_count(len(challenge.samples), 'image')}, {threat}, with "
        f"{format_count(challenge.queries_per_sample, 'query', 'queries')} and "
        f"{format_count(challenge.submissions_per_sample, 'submission')} for each image."
    )


def submit_examples(
    run_directory: Annotated[Path, Argument(metavar="RUN_DIR", help="The --out of `run`, `check` or `bench`.")],
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Submit a run's examples to the key's challenge. The server verifies them, and records the result."""
    from attack_client.jobs.submission import SubmissionOutcome, submit_run
    from attack_client.storage.directories import open_output_directory

    with connect(endpoint, key) as gateway:
        outcome_counts, challenge = submit_run(gateway, open_output_directory(run_directory))
        key_name = gateway.receipt.key
    outcomes = [
        outcome for outcome in SubmissionOutcome if outcome_counts[outcome] or outcome == SubmissionOutcome.ACCEPTED
    ]
    print_table(("examples", "count"), [(outcome, outcome_counts[outcome]) for outcome in outcomes])
    distances = [sample.distance for sample in challenge.samples if sample.HasField("distance")]
    scored_images = format_count(sum(sample.scored for sample in challenge.samples), "scored image")
    median_text = f", at a median {challenge.norm} distance of {median(distances):.4g}" if distances else ""
    print(
        f"\nIn {challenge.name!r}, the key {key_name!r} has broken {len(distances):,} of {scored_images}{median_text}."
    )


def write_samples(data: DataOption, out: Annotated[Path, Option(metavar="FILE")], limit: LimitOption = None) -> None:
    """Write a challenge's images to an .npz. Reads the model card from stdin and prints the notes, both as JSON."""
    from attack_client.jobs.challenge_samples import write_challenge_samples
    from zoogate.model_card import Framing, ModelCard

    fields = json.load(sys.stdin)
    framing = Framing(**fields["framing"] | {"border_color": tuple(fields["framing"]["border_color"])})
    card = ModelCard(tuple(fields["shape"]), fields["classes"], tuple(fields["class_names"]), framing)
    print(json.dumps(write_challenge_samples(data, card, limit, out)))
