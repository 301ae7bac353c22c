"""`attack-client export`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attack_client.cli.options import EndpointOption, KeyOption, check_local_options
from zoogate.cli import print_table
from zoogate.errors import InvalidInput
from zoogate.formatting import format_count
from zoogate.model_options import ModelOptions, expand_model_options

_FORMAT_HELP = "png: 8-bit images that are verified on the model, with a labels.csv. npz: the exact float32 examples."
_MODEL_HELP = "Export only this model. With --local, the source to load it from, in place of the recorded one."
_LOCAL_HELP = "Serve the model from its source, even if that runs code. Takes the options of `model-server add`."


@expand_model_options
def export(
    directory: Annotated[Path, Argument(metavar="DIR", help="The output directory of a run or a study.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    file_format: Annotated[str, Option("--format", metavar="png|npz", help=_FORMAT_HELP)] = "png",
    model: Annotated[str | None, Option(metavar="NAME", help=_MODEL_HELP)] = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="Export only this attack. Repeatable.")] = None,
    data: Annotated[Path | None, Option(help="The run's data. Only a run of version 0.1.0 needs it.")] = None,
    local: Annotated[bool, Option("--local", help=_LOCAL_HELP)] = False,
    *,
    model_options: ModelOptions,
    endpoint: EndpointOption = None,
    key: KeyOption = None,
) -> None:
    """Write the adversarial examples of a run or a study, with their true labels."""
    from attack_client.export.models import ModelLocation, open_recorded_model
    from attack_client.export.pipeline import export_runs
    from attack_client.export.selection import SKIPPED_FILE, match_model_name, select_runs
    from attack_client.remote.local_server import get_source_name
    from attack_client.storage.directories import open_output_directory

    check_local_options(model_options, local=local)
    if model_options.get_explicit_values() and not model:
        raise InvalidInput(
            "the options of `model-server add` apply only to a source that --model names.",
            code="model_required",
            parameter="--model",
            hint="Pass --model SOURCE, or omit them to use the recorded options.",
        )
    results = open_output_directory(directory)
    source = model if local else None
    name = match_model_name(results, get_source_name(source)) if source else model
    runs = select_runs(results, [name] if name else [], attack or [])
    location = ModelLocation(endpoint, key, local, source, model_options)
    result = export_runs(runs, out, file_format.lower(), partial(open_recorded_model, location, results), data)

    rows: list[tuple[str, object]] = [(f"written to {out}", result.example_count)]
    rows += [(f"skipped: {reason} ({SKIPPED_FILE})", count) for reason, count in result.skipped_counts.items()]
    print_table(("examples", "count"), rows)
    if result.query_count:
        is_audited = result.audited_query_count == result.query_count
        ledger_status = (
            "which the ledger confirms" if is_audited else f"of which a ledger confirms {result.audited_query_count:,}"
        )
        print(f"Verified with {format_count(result.query_count, 'query', 'queries')}, {ledger_status}.")
