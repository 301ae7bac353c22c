"""The options that describe a model's source, for `model-server add` and for every client command with --local."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Option

from zoogate.output_policy import DECIMALS_HELP, TOP_K_HELP

WATCH_HELP = "Count near-duplicate queries for `audit suspects` (flag), or also reject them (refuse)."


@dataclass(frozen=True)
class ModelOptions:
    """The values as they were typed; the server validates them. None means that the option was not given."""

    defense: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A defense, such as jpeg:quality=75. Repeat to stack several.")
    ] = None
    watch: Annotated[str | None, Option(metavar="off|flag|refuse", help=WATCH_HELP)] = None
    precision: Annotated[
        str | None, Option(metavar="float32|tf32|float16", help="Inference precision on a GPU. Default: float32.")
    ] = None
    top_k: Annotated[int | None, Option(metavar="K", help=TOP_K_HELP)] = None
    decimals: Annotated[int | None, Option(metavar="D", help=DECIMALS_HELP)] = None
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Normalisation mean, for pixels in [0,1].")] = None
    std: Annotated[str | None, Option(metavar="R,G,B", help="Normalisation standard deviation.")] = None
    size: Annotated[str | None, Option(metavar="H[xW]", help="Input size, if the model has a dynamic size.")] = None
    channels: Annotated[int | None, Option(help="1 or 3, if the model has a dynamic channel axis.")] = None
    layout: Annotated[str | None, Option(metavar="nchw|nhwc", help="Input layout, if it cannot be inferred.")] = None
    pixel_max: Annotated[
        float | None, Option(metavar="1|255", help="The maximum pixel value that the model expects.")
    ] = None
    bgr: Annotated[bool | None, Option("--bgr/--no-bgr", help="Whether the model expects BGR channel order.")] = None
    background: Annotated[bool | None, Option(help="Whether class 0 is a background class to drop.")] = None
    class_names: Annotated[Path | None, Option(metavar="FILE", help="A file with one class name per line.")] = None
    weights: Annotated[Path | None, Option(metavar="FILE", help="A checkpoint or safetensors file.")] = None
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="The set of weights to load, if --weights has several.")
    ] = None
    crop_fraction: Annotated[
        str | None, Option(metavar="F", help="Centre-crop size divided by resize size, such as 224/256.")
    ] = None
    interpolation: Annotated[
        str | None, Option(metavar="nearest|bilinear|bicubic|lanczos", help="The filter for resizing images.")
    ] = None
    output: Annotated[str | None, Option(metavar="NAME", help="The output with the scores, if there are several.")] = (
        None
    )
    argmax: Annotated[
        bool | None, Option("--argmax", help="Take the highest score of a multi-label model as its label.")
    ] = None

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the value of each option that is set, by its name without the leading dashes, such as "top-k"."""
        return {name.replace("_", "-"): value for name, value in asdict(self).items() if value not in (None, [])}

    def format_arguments(self) -> list[str]:
        """Return the arguments from which `model-server add` parses equal options."""
        arguments = []
        for name, value in self.get_explicit_values().items():
            if isinstance(value, bool):
                arguments.append(f"--{name}" if value else f"--no-{name}")
            else:
                arguments += [f"--{name}={element}" for element in (value if isinstance(value, list) else [value])]
        return arguments


def expand_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `model_options` of a Typer command with an option for each field of `ModelOptions`.

    A field whose name the command declares itself is left to the command.
    """
    parameters = inspect.signature(command).parameters
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in get_type_hints(ModelOptions, include_extras=True).items()
        if name not in parameters
    ]

    @wraps(command)
    def call_command(**arguments: Any) -> None:
        """Collect the expanded options into `ModelOptions`, and call `command` with it and the other `arguments`."""
        model_options = ModelOptions(**{option.name: arguments.pop(option.name) for option in options})
        command(**arguments, model_options=model_options)

    expanded = [
        option.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in parameters.values()
        for option in (options if parameter.name == "model_options" else [parameter])
    ]
    call_command.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return call_command
