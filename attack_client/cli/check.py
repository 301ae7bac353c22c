"""`attack-client check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attack_client.cli.options import (
    AllowChanceOption,
    DataOption,
    EndpointOption,
    KeyOption,
    LimitOption,
    LocalOption,
    MaskOption,
    ModelOption,
    NormalisedOption,
    OutOption,
)
from zoogate.access import Access
from zoogate.model_options import ModelOptions, expand_model_options


@expand_model_options
def check(
    examples: Annotated[Path, Argument(help="An .npy, an .npz or a directory, with one example for each image.")],
    model: ModelOption,
    data: DataOption,
    out: OutOption,
    name: Annotated[str | None, Option(help="The attack's name in the report. Default: the file name.")] = None,
    access: Annotated[
        Access, Option(case_sensitive=False, help="The access level that the other tool had.")
    ] = Access.GRADIENT,
    limit: LimitOption = None,
    norm: Annotated[str, Option(metavar="linf|l2|l1|l0|patch", help="The norm of the threat model.")] = "linf",
    eps: Annotated[
        str | None, Option(help="The perturbation budget, such as 8/255. Without it, each distance is reported.")
    ] = None,
    normalised: NormalisedOption = False,
    mask: MaskOption = None,
    target: Annotated[
        str | None, Option(metavar="least-likely|file|CLASS", help="The target class. Default: untargeted.")
    ] = None,
    allow_chance: AllowChanceOption = False,
    local: LocalOption = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Verify adversarial examples that another tool made. `report` can then compare them with other runs."""
    from attack_client.api.runs import ModelSource
    from attack_client.cli.single import run_and_print
    from attack_client.jobs.options import RunOptions
    from attack_client.jobs.registry import create_external_examples_job_type

    attack_name = f"{name or examples.resolve().stem} (checked)"
    options = RunOptions(
        attack_name, data, limit, norm, eps, normalised, target=target, allow_chance=allow_chance, mask=mask
    )
    source = ModelSource(model, endpoint, key, local, model_options, Access.SCORES)
    run_and_print(create_external_examples_job_type(examples, access), options, source, out)
