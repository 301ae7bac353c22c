"""The `model-train` command."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from model_training.config import TrainingConfig
from model_training.recipes import RECIPE_NAMES, RECIPES
from zoogate.cli import create_app, print_registry_entry, run_app
from zoogate.errors import ZoogateError
from zoogate.settings import parse_setting_pairs

app = create_app("")


def _list_recipes(is_requested: bool) -> None:
    """The callback of --recipes: print each recipe with its schedule and settings, and exit."""
    if is_requested:
        for name in RECIPES.list_names():
            print_registry_entry(name, str(RECIPES[name].schedule), RECIPES[name].compute_loss)
        raise Exit


@app.command(no_args_is_help=True)
def train_model(
    recipe: Annotated[str, Argument(help=f"One of {', '.join(RECIPE_NAMES)}.")],
    data: Annotated[list[Path], Option(help="Labelled images, in any format that `attack-client` reads. Repeatable.")],
    arch: Annotated[str, Option(metavar="NAME", help="small-cnn, resnet20, resnet56, wrn-34-10, ..., or timm:ID.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The output file. Training resumes from FILE.checkpoint.")],
    epochs: Annotated[int | None, Option(min=1, metavar="N", help="Default: the recipe's.")] = None,
    limit: Annotated[int | None, Option(min=2, metavar="N", help="Use only N images.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="K=V", help="A setting of the recipe.")] = None,
    batch: Annotated[int | None, Option(min=2, metavar="N", help="The batch size. Default: the recipe's.")] = None,
    rate: Annotated[
        float | None, Option(min=1e-9, max=10, help="The peak learning rate. Default: the recipe's.")
    ] = None,
    size: Annotated[
        int | None, Option(min=8, max=1024, metavar="N", help="The input's height and width. Default: 32, or timm's.")
    ] = None,
    source: Annotated[
        list[str] | None,
        Option("--source", metavar="SOURCE", help="A static model for ens-at, as in `model-server add`. Repeatable."),
    ] = None,
    flip: Annotated[bool, Option(help="Augment with horizontal flips. Disable it for digits or text.")] = True,
    seed: Annotated[int, Option(min=0, max=2**32, metavar="N")] = 0,
    device: Annotated[str, Option(metavar="auto|cpu|cuda[:N]")] = "auto",
    recipes: Annotated[
        bool, Option("--recipes", is_eager=True, callback=_list_recipes, help="List the recipes and their settings.")
    ] = False,
) -> None:
    """Train a classifier with a recipe, and export it to ONNX."""
    from model_training.training import train_and_export

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    config = TrainingConfig(
        recipe=recipe.lower(),
        data_paths=data,
        architecture=arch,
        output_path=out,
        epochs=epochs,
        limit=limit,
        settings=parse_setting_pairs(settings or (), recipe),
        batch_size=batch,
        learning_rate=rate,
        size=size,
        sources=source or (),
        flip=flip,
        seed=seed,
        device=device.lower(),
    )
    try:
        print(train_and_export(config))
    except KeyboardInterrupt:
        hint = "Run the same command to resume from the last completed epoch."
        raise ZoogateError("Training was interrupted.", code="interrupted", hint=hint) from None


def main() -> None:
    run_app(app, "model-train")
