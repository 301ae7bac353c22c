"""`model-server add`, `list`, `remove`, `watch` and `defenses`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from model_server.cli.options import HomeOption
from model_server.data_directory import DataDirectory
from model_server.detection.mode import DetectorMode
from model_server.runtime.precision import parse_precision
from model_server.zoo.import_options import ImportOptions
from zoogate.access import Access
from zoogate.cli import print_registry_entry, print_stderr, print_table
from zoogate.errors import InvalidInput, suggest_choices
from zoogate.model_options import WATCH_HELP, ModelOptions, expand_model_options
from zoogate.output_policy import OutputPolicy
from zoogate.settings import parse_number

_SOURCE_HELP = (
    "FILE.onnx, FILE.pt2, timm:ID, torchvision:ID, hf:ID, robustbench:NAME, python:MODULE:CALLABLE "
    "or zoo:NAME[,NAME...]."
)
_COLUMNS = (
    "model",
    "expose",
    "input",
    "classes",
    "fingerprint",
    "source",
    "defenses",
    "watch",
    "precision",
    "training",
    "policy",
)


@expand_model_options
def add_model(
    name: str,
    source: Annotated[str, Argument(help=_SOURCE_HELP)],
    expose: Annotated[
        Access, Option(case_sensitive=False, help="The highest access level that any key gets to this model.")
    ] = Access.LABEL,
    *,
    model_options: ModelOptions,
    check: Annotated[Path | None, Option(metavar="DATA", help="Print the clean accuracy on labelled data.")] = None,
    check_limit: Annotated[int | None, Option(metavar="N", min=1, help="Use only N images for --check.")] = None,
    home: HomeOption = None,
) -> None:
    """Add a model to the zoo. A running server serves it without a restart."""
    from model_server.zoo.registration import stage_model
    from model_server.zoo.store import Zoo

    detector_mode = _parse_detector_mode(model_options.watch)
    precision = None if model_options.precision is None else parse_precision(model_options.precision)
    policy = OutputPolicy.from_options(model_options.top_k, model_options.decimals)
    import_options = _parse_import_options(model_options)
    zoo = Zoo(DataDirectory.from_options(home))
    with stage_model(zoo, name, source, expose, model_options.defense or (), import_options, precision) as staged:
        if staged.assumptions:
            print(f"Assumed: {'; '.join(staged.assumptions)}.")
        if check:
            from model_server.cli.accuracy_check import measure_clean_accuracy

            result = measure_clean_accuracy(staged, check, check_limit)
            print(f"Clean accuracy: {result.accuracy:.2%} ({result.correct_count:,} of {result.image_count:,}).")
            for note in result.notes:
                print_stderr(f"note: {note}")
        policy = policy.combine_with(staged.entry.output_policy)
        max_access = policy.limit_access(staged.entry.max_access)
        entry = replace(staged.entry, max_access=max_access, detector_mode=detector_mode, output_policy=policy)
        zoo.add_entry(entry, staged.graph_files.values())
    if staged.no_gradient_reason:
        print_stderr(f"warning: {name!r} is served for labels and scores only. {staged.no_gradient_reason}")
    shape = _format_shape(entry.card.shape)
    access = f"up to {entry.max_access} access" + ("" if policy.is_default else f" ({policy})")
    print(f"Added {name!r}: {shape} in, {entry.card.classes:,} classes, {access}.")
    if not policy.is_default and entry.max_access == Access.LABEL:
        print_stderr("note: the output policy has no effect on labels. To serve scores, add it with --expose scores.")


def list_models(home: HomeOption = None) -> None:
    """List the models in the zoo."""
    from model_server.zoo.store import Zoo

    zoo = Zoo(DataDirectory.from_options(home))
    rows = [
        (
            entry.name,
            entry.max_access,
            _format_shape(entry.card.shape),
            entry.card.classes,
            zoo.compute_fingerprint(entry)[:12],
            entry.source,
            " ".join(map(str, entry.pipeline.all_defenses)),
            entry.detector_mode,
            entry.precision,
            entry.training,
            str(entry.output_policy),
        )
        for entry in zoo.list_entries()
    ]
    print_table(_COLUMNS, rows)


def remove_model(name: str, home: HomeOption = None) -> None:
    """Remove a model from the zoo, and from a running server. Its ledger entries are kept."""
    from model_server.zoo.store import Zoo

    Zoo(DataDirectory.from_options(home)).remove_entry(name)
    print(f"Removed {name!r}.")


def set_detector_mode(
    name: str, mode: Annotated[DetectorMode, Argument(case_sensitive=False, help=WATCH_HELP)], home: HomeOption = None
) -> None:
    """Set the mode of a model's near-duplicate query detector. A running server applies it without a restart."""
    from model_server.zoo.store import Zoo

    zoo = Zoo(DataDirectory.from_options(home))
    previous_fingerprint = zoo.compute_fingerprint(zoo.get_entry(name))
    zoo.set_detector_mode(name, mode)
    print(f"The detector of {name!r} is set to {mode}.")
    if zoo.compute_fingerprint(zoo.get_entry(name)) != previous_fingerprint:
        print_stderr(
            "note: This changes the model's responses, and so its fingerprint. "
            "Runs in progress stop, and can resume only in the previous mode."
        )


def list_defenses() -> None:
    """List the defenses, with their settings."""
    from model_server.defenses import DEFENSES

    for name in DEFENSES.list_names():
        defense = DEFENSES[name]
        determinism = "random" if defense.random else "deterministic"
        gradient = f"gradient through {defense.stand_in}" if defense.stand_in else "exact gradient"
        print_registry_entry(name, f"{determinism}, {gradient}", defense.apply)


def _parse_detector_mode(text: str | None) -> DetectorMode:
    """Return the mode for the value of --watch, which is OFF for None. Raise InvalidInput for an unknown one."""
    if text is None:
        return DetectorMode.OFF
    try:
        return DetectorMode(text.lower())
    except ValueError:
        raise InvalidInput(
            f"--watch {text!r} is not a detector mode.",
            code="invalid_model_option",
            parameter="--watch",
            value=text,
            hint=suggest_choices(text, list(DetectorMode)),
        ) from None


def _parse_import_options(options: ModelOptions) -> ImportOptions:
    """Return the parsed options that decide how a source is converted. Raise InvalidInput for a malformed value."""
    return ImportOptions(
        mean=_parse_channel_values(options.mean, "--mean"),
        std=_parse_channel_values(options.std, "--std"),
        size=_parse_size(options.size),
        channels=options.channels,
        layout=options.layout and options.layout.lower(),
        pixel_max=options.pixel_max,
        bgr=options.bgr,
        background=options.background,
        class_names=options.class_names,
        weights=options.weights,
        weights_key=options.weights_key,
        crop_fraction=_parse_float(options.crop_fraction, "--crop-fraction") if options.crop_fraction else None,
        interpolation=options.interpolation and options.interpolation.lower(),
        output=options.output,
        argmax=bool(options.argmax),
    )


def _parse_float(text: str, flag: str) -> float:
    """Return the number or fraction in `text`, or raise InvalidInput that names the option `flag`."""
    try:
        return parse_number(text)
    except ValueError:
        raise InvalidInput(
            f"{flag} has the value {text!r}, which is not a number.",
            code="invalid_model_option",
            parameter=flag,
            value=text,
            hint="Write a decimal or a fraction, such as 0.485 or 125/255.",
        ) from None


def _parse_channel_values(text: str | None, flag: str) -> tuple[float, ...] | None:
    """Return the comma-separated numbers in `text`, which may be in brackets; None if the option is not set."""
    if text is None:
        return None
    return tuple(_parse_float(part, flag) for part in text.strip("()[] ").split(","))


def _parse_size(text: str | None) -> tuple[int, int] | None:
    """Return (height, width) for a --size such as "224" or "224x320"; None if the option is not set."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", text.strip().lower())
    if not match:
        raise InvalidInput(
            f"--size {text!r} is not an image size.",
            code="invalid_model_option",
            parameter="--size",
            value=text,
            hint="Write 224, or the height and the width as 224x320.",
        )
    return int(match[1]), int(match[2] or match[1])


def _format_shape(shape: tuple[int, int, int]) -> str:
    """Return text such as "3x32x32"."""
    return "x".join(map(str, shape))
