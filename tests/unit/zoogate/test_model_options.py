"""Every command with --local has the source options of `model-server add`, and passes them on unchanged."""

from dataclasses import fields
from pathlib import Path

import pytest
import typer

from attack_client.cli.bench import bench
from attack_client.cli.bounds import certify, clever
from attack_client.cli.check import check
from attack_client.cli.run import run
from model_server.cli.zoo import add_model
from zoogate.model_options import ModelOptions, expand_model_options


def create_command(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return typer.main.get_command(app)


def get_option_names(function):
    return {name for parameter in create_command(function).params for name in parameter.opts if name.startswith("--")}


@pytest.mark.parametrize("function", [run, check, clever, certify, bench])
def test_a_command_with_local_has_the_options_of_add(function):
    assert get_option_names(add_model) - get_option_names(function) == {
        "--expose",
        "--check",
        "--check-limit",
        "--home",
    }


def test_formatted_arguments_parse_to_equal_options():
    received = []

    @expand_model_options
    def record_options(model_options: ModelOptions):
        received.append(model_options)

    values = {field.name: f"-{field.name} value" for field in fields(ModelOptions)}
    values |= {"defense": ["jpeg:quality=75", "noise"], "channels": 1, "pixel_max": 255.0, "bgr": False}
    values |= {"background": True, "argmax": True, "weights": Path("a b.pt"), "class_names": Path("names.txt")}
    values |= {"top_k": 5, "decimals": 0}
    for options in (ModelOptions(**values), ModelOptions()):
        create_command(record_options).main(options.format_arguments(), standalone_mode=False)
        assert received.pop() == options
