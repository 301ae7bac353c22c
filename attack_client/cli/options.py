"""The options that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from attack_client.remote.tokens import read_token
from zoogate.errors import InvalidInput
from zoogate.model_options import ModelOptions

EndpointOption = Annotated[
    str | None,
    Option(
        envvar="ZOOGATE_ENDPOINT",
        help="A gateway as HOST:PORT or unix:PATH, with commas between replicas; or an external model as "
        "oip://HOST:PORT, kserve+http://HOST:PORT, tfserving+http://HOST:PORT, api:FILE.toml or "
        "python:MODULE?size=N. Default: 127.0.0.1:50051.",
    ),
]
KeyOption = Annotated[
    str | None,
    Option(
        "--key-file",
        metavar="FILE",
        callback=read_token,
        help="The file that holds the key's token. Default: ZOOGATE_KEY_FILE, or the token in ZOOGATE_KEY.",
    ),
]
MaskOption = Annotated[
    Path | None, Option(metavar="FILE.png", help="Change only the pixels that are white or opaque in this image.")
]
NormalisedOption = Annotated[bool, Option("--normalised", help="Read --eps as an L2 distance divided by sqrt(C*H*W).")]
DataOption = Annotated[
    Path,
    Option(help="An .npz, .parquet, CIFAR .bin or MNIST idx file, or a directory of those or of image files."),
]
LimitOption = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="Use N images: stratified if grouped by class, evenly spread if unlabelled, otherwise the first.",
    ),
]
OutOption = Annotated[Path, Option(metavar="DIR", help="The output directory: a new one, or that of a run to resume.")]
ModelOption = Annotated[
    str, Option(metavar="NAME", help="A served model or, with --local, a source such as FILE.onnx or timm:ID.")
]
TargetOption = Annotated[
    str | None, Option(metavar="random|least-likely|file|CLASS", help="The target class. Default: untargeted.")
]
SeedOption = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]
LocalOption = Annotated[
    bool,
    Option(
        "--local", help="Start a local server, and keep its ledger in DIR. Takes the options of `model-server add`."
    ),
]
AllowChanceOption = Annotated[
    bool, Option("--allow-chance", help="Continue even if a model's clean accuracy is at chance level.")
]
AllowWeakAttackOption = Annotated[
    bool,
    Option("--allow-weak-attack", help="Let the gate accept an attack that is weak, or weaker than the baseline's."),
]
FailUnderOption = Annotated[
    str | None,
    Option(metavar="ACCURACY", help="Exit with status 1 if the robust accuracy is below this, such as 0.45 or 45%."),
]
BASELINE_HELP = "An earlier run or study on the same images. Exit with status 1 if the robust accuracy has dropped."
BaselineOption = Annotated[Path | None, Option(metavar="DIR", help=BASELINE_HELP)]
MaxDropOption = Annotated[
    str | None,
    Option(metavar="POINTS", help="The largest drop from --baseline that passes, such as 0.02 or 2%. Default: 2%."),
]
DeviceOption = Annotated[
    str,
    Option(metavar="auto|cpu|cuda[:N]", help="The device of a gradient attack's steps. auto: a GPU, if there is one."),
]


def check_local_options(options: ModelOptions, *, local: bool) -> None:
    """Reject options of `model-server add` that are given without --local."""
    names = [f"--{name}" for name in options.get_explicit_values()]
    if names and not local:
        raise InvalidInput(
            f"{', '.join(names)} can only be used with --local.",
            code="option_requires_local",
            parameter=names[0],
            hint="A served model gets these options from `model-server add`.",
        )
