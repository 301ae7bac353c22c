"""`attack-client models`, `attacks` and `accuracy`."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option

from attack_client.cli.challenges import describe_challenge
from attack_client.cli.options import (
    DataOption,
    EndpointOption,
    KeyOption,
    LimitOption,
    ModelOption,
    check_local_options,
)
from attack_client.cli.output import print_notes
from attack_client.connections import connect
from zoogate.access import Access
from zoogate.cli import print_registry_entry, print_table
from zoogate.errors import ZoogateError
from zoogate.formatting import format_count
from zoogate.model_options import ModelOptions, expand_model_options

if TYPE_CHECKING:
    from attack_client.engine.contract import Attack


def list_models(endpoint: EndpointOption = None, key: KeyOption = None) -> None:
    """List the models that the key may use, and its budget."""
    with connect(endpoint, key) as gateway:
        rows = []
        models = gateway.list_models()
        for model in models:
            shape = "x".join(map(str, model.card.shape))
            devices = f"{model.device}, gradients {model.gradient_device}" if model.gradient_device else model.device
            defenses = " ".join(model.defenses)
            is_stochastic = "yes" if model.random else "no"
            access = model.access if model.output_policy.is_default else f"{model.access} ({model.output_policy})"
            rows.append((model.name, access, shape, model.card.classes, is_stochastic, devices, defenses))
        print_table(("model", "access", "input", "classes", "random", "device", "defenses"), rows)
        receipt = gateway.receipt
        budget = format_count(receipt.budget, "query", "queries")
        print(f"\nThe key {receipt.key!r} has {receipt.remaining:,} of {budget} left.")
        if any(model.challenge for model in models):
            print(describe_challenge(gateway.receipts.fetch_challenge()))
        if gateway.receipts.rate:
            print(f"Its rate limit, in queries per second, is {gateway.receipts.rate:g}.")
        if gateway.receipts.expires:
            expiry = datetime.fromtimestamp(gateway.receipts.expires / 1e6, UTC)
            print(f"It expires at {expiry:%Y-%m-%d %H:%M} UTC.")


def list_attacks() -> None:
    """List the attacks, with their access levels, norms and settings."""
    from attack_client.attacks import ATTACKS

    for name in ATTACKS.list_names():
        try:
            attack = ATTACKS[name]
        except ZoogateError as error:
            print_notes([str(error)])
        else:
            print_registry_entry(name, _describe_attack(attack), attack.search)


def _describe_attack(attack: Attack) -> str:
    """Return the attack's line in the listing: its access level, its norms, and any surrogate or target limit."""
    takes_surrogates = attack.surrogates != "never"
    access = f"{attack.access} access"
    if takes_surrogates and attack.access == "gradient":
        access = "transfer" if attack.surrogates == "required" else "gradient access, or transfer"
    traits = [access, ", ".join(attack.norms)]
    if takes_surrogates:
        traits.append(f"--surrogate is {attack.surrogates}")
    if not attack.targeted:
        traits.append("untargeted only")
    return "; ".join(traits)


@expand_model_options
def print_accuracy(
    model: ModelOption,
    data: DataOption,
    limit: LimitOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    local: Annotated[
        bool, Option("--local", help="Start a temporary server. Takes the options of `model-server add`.")
    ] = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Measure a model's clean accuracy, at one query for each image."""
    from attack_client.jobs.accuracy import measure_accuracy

    check_local_options(model_options, local=local)
    if local:
        from attack_client.api.runs import ModelSource, measure_local_accuracy

        source = ModelSource(model, is_local=True, model_options=model_options, access=Access.LABEL)
        result = measure_local_accuracy(source, data, limit)
    else:
        with connect(endpoint, key) as gateway:
            result = measure_accuracy(gateway, model, data, limit)
    if as_json:
        counts = {"accuracy": result.accuracy, "correct": result.correct_count, "images": result.image_count}
        print(json.dumps(counts | {"notes": result.notes}))
    else:
        print(f"Clean accuracy: {result.accuracy:.2%} ({result.correct_count:,} of {result.image_count:,}).")
        print_notes(result.notes)
