"""`attack-client clever` and `certify`."""

from typing import Annotated

from typer import Option

from attack_client.cli.options import (
    DataOption,
    EndpointOption,
    KeyOption,
    LimitOption,
    LocalOption,
    ModelOption,
    OutOption,
    SeedOption,
    TargetOption,
)
from zoogate.model_options import ModelOptions, expand_model_options
from zoogate.settings import parse_setting_pairs

_CLEVER_HELP = "Settings: batches=50, samples=100 (per batch), radius (3 for L2, 0.1 for L∞, 30 for L1), rivals=9."
_CERTIFY_HELP = "Settings: draws=10000 (noisy copies of an image), alpha=0.001 (probability of a wrong certificate)."


@expand_model_options
def clever(
    model: ModelOption,
    data: DataOption,
    out: OutOption,
    limit: LimitOption = None,
    norm: Annotated[str, Option(metavar="l2|linf|l1", help="The norm of the bound.")] = "l2",
    target: TargetOption = None,
    seed: SeedOption = 0,
    settings: Annotated[list[str] | None, Option("--set", metavar="K=V", help=_CLEVER_HELP)] = None,
    local: LocalOption = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Estimate a lower bound on each image's minimum adversarial distance, from sampled gradients."""
    from attack_client.api.runs import ModelSource
    from attack_client.cli.single import run_and_print
    from attack_client.jobs.options import RunOptions
    from attack_client.jobs.registry import get_job_type

    setting_values = parse_setting_pairs(settings or (), "clever")
    options = RunOptions("clever", data, limit, norm, target=target, seed=seed, settings=setting_values)
    run_and_print(get_job_type("clever"), options, ModelSource(model, endpoint, key, local, model_options), out)


@expand_model_options
def certify(
    model: ModelOption,
    data: DataOption,
    out: OutOption,
    limit: LimitOption = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="K=V", help=_CERTIFY_HELP)] = None,
    local: LocalOption = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Certify an L2 radius around each image, for a model with the `smooth` defense."""
    from attack_client.api.runs import ModelSource
    from attack_client.cli.single import run_and_print
    from attack_client.jobs.options import RunOptions
    from attack_client.jobs.registry import get_job_type

    options = RunOptions("certify", data, limit, settings=parse_setting_pairs(settings or (), "certify"))
    run_and_print(get_job_type("certify"), options, ModelSource(model, endpoint, key, local, model_options), out)
