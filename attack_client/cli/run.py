"""`attack-client run`."""

from typing import Annotated

from typer import Argument, Option

from attack_client.cli.options import (
    AllowChanceOption,
    AllowWeakAttackOption,
    BaselineOption,
    DataOption,
    DeviceOption,
    EndpointOption,
    FailUnderOption,
    KeyOption,
    LimitOption,
    LocalOption,
    MaskOption,
    MaxDropOption,
    ModelOption,
    NormalisedOption,
    OutOption,
    SeedOption,
    TargetOption,
)
from zoogate.access import Access
from zoogate.model_options import ModelOptions, expand_model_options
from zoogate.settings import parse_setting_pairs


@expand_model_options
def run(
    attack: Annotated[str, Argument(help="The attack. `attack-client attacks` lists them.")],
    model: ModelOption,
    data: DataOption,
    out: OutOption,
    limit: LimitOption = None,
    norm: Annotated[str | None, Option(metavar="linf|l2|l1|l0|patch", help="Default: the attack's first norm.")] = None,
    eps: Annotated[
        str | None, Option(help="The perturbation budget, such as 8/255. Without it, the minimum norm is searched.")
    ] = None,
    normalised: NormalisedOption = False,
    mask: MaskOption = None,
    queries: Annotated[int | None, Option(metavar="N", help="The attack's query limit for each image.")] = None,
    queries_per_try: Annotated[
        int | None, Option(metavar="N", help="A score attack's query limit at each radius of a minimum-norm search.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The iterations of a gradient attack.")] = None,
    effort: Annotated[
        str | None,
        Option(
            metavar="quick|standard|thorough",
            help="The search effort of the auto and patch attacks. Default: standard.",
        ),
    ] = None,
    target: TargetOption = None,
    surrogate: Annotated[
        list[str] | None, Option(metavar="NAME", help="A model to take gradients from. Repeatable.")
    ] = None,
    kappa: Annotated[str | None, Option(metavar="K", help="The logit margin that an example must reach.")] = None,
    pixels: Annotated[str, Option(metavar="float|uint8", help="uint8: query only 8-bit images.")] = "float",
    check_rounding: Annotated[
        bool, Option("--check-rounding", help="Spend one query to test each example after rounding to 8 bits.")
    ] = False,
    seed: SeedOption = 0,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="K=V", help="A setting of the attack. Repeatable.")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="The EOT samples for each gradient of a stochastic model. Default: 20.")
    ] = None,
    fast: Annotated[
        bool | None,
        Option("--fast/--no-fast", help="Search with reduced-precision gradients. Default: on a GPU, with --eps."),
    ] = None,
    device: DeviceOption = "auto",
    batch: Annotated[int | None, Option(metavar="N", help="The batch size of a request.")] = None,
    fail_under: FailUnderOption = None,
    baseline: BaselineOption = None,
    max_drop: MaxDropOption = None,
    allow_weak_attack: AllowWeakAttackOption = False,
    allow_chance: AllowChanceOption = False,
    local: LocalOption = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Attack a model, and write results.parquet, examples.npy, summary.json and report.html."""
    from attack_client.api.runs import ModelSource
    from attack_client.cli.single import run_and_print
    from attack_client.jobs.options import RunOptions, validate_options
    from attack_client.jobs.registry import ATTACK_JOB_TYPE
    from attack_client.report.release_gate import create_release_gate

    shorthands = {"steps": steps, "kappa": kappa, "effort": effort.lower() if effort else effort}
    shorthand_pairs = [f"{name}={value}" for name, value in shorthands.items() if value is not None]
    options = RunOptions(
        attack=attack.lower(),
        data=data,
        limit=limit,
        norm=norm,
        eps=eps,
        normalised=normalised,
        mask=mask,
        queries=queries,
        queries_per_try=queries_per_try,
        target=target,
        surrogates=surrogate or (),
        seed=seed,
        settings=parse_setting_pairs([*(settings or ()), *shorthand_pairs], attack),
        pixels=pixels.lower(),
        check_rounding=check_rounding,
        draws=draws,
        fast=fast,
        device=device.lower(),
        batch=batch,
        allow_chance=allow_chance,
    )
    is_white_box = validate_options(options).attack.access == Access.GRADIENT and not surrogate
    gate = create_release_gate(fail_under, baseline, max_drop, allow_weak_attack)
    source = ModelSource(model, endpoint, key, local, model_options, Access.GRADIENT if is_white_box else Access.SCORES)
    run_and_print(ATTACK_JOB_TYPE, options, source, out, gate)
