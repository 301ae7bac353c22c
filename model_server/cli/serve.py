"""`model-server serve`."""

import re
import signal
import sys
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Annotated

from typer import Option

from model_server.cli.options import HomeOption, LedgerOption
from model_server.data_directory import DataDirectory
from model_server.observability.logs import configure_logging
from model_server.runtime.allocator import tune_allocator
from zoogate.endpoints import DEFAULT_ENDPOINT
from zoogate.errors import InvalidInput, suggest_choices

if TYPE_CHECKING:
    from model_server.gateway.server import RuntimeConfig, ServerAddresses
    from model_server.runtime.batching_config import BatchingOverrides

_SIZE_PREFIXES = "KMGT"
_SIZE_PATTERN = re.compile(rf"(?P<number>\d+(?:\.\d+)?) *(?P<prefix>[{_SIZE_PREFIXES}])(?P<binary>I?)B?")


def serve_models(
    listen: Annotated[str, Option(help="HOST:PORT or unix:PATH. Port 0 selects a free port.")] = DEFAULT_ENDPOINT,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The private key of --tls-cert, in PEM.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Require a client certificate from this authority (mutual TLS).")
    ] = None,
    behind_proxy: Annotated[
        bool, Option("--behind-proxy", help="Allow a non-loopback address without TLS, because a proxy terminates it.")
    ] = False,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve /metrics, /livez and /readyz, without authentication.")
    ] = None,
    log_json: Annotated[bool, Option("--log-json", help="Write each log line as a JSON object.")] = False,
    device: Annotated[
        str,
        Option(envvar="ZOOGATE_DEVICE", metavar="auto|cpu|cuda|cuda:0,cuda:1", help="auto and cuda use every GPU."),
    ] = "auto",
    batching: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL:]NAME=N",
            help="Override batch_size, gradient_batch_size or concurrent_requests. Repeatable.",
        ),
    ] = None,
    compile_networks: Annotated[
        bool, Option("--compile/--no-compile", help="On a GPU, compile networks that are in sustained use.")
    ] = True,
    memory_limit: Annotated[
        str | None,
        Option(
            envvar="ZOOGATE_MEMORY_LIMIT",
            metavar="SIZE",
            help="The memory for loaded models on each device, such as 500MB or 4GB. Default: half of the device's.",
        ),
    ] = None,
    until_stdin_closes: Annotated[bool, Option(hidden=True)] = False,
    private: Annotated[bool, Option(hidden=True)] = False,
    home: HomeOption = None,
    ledger_url: LedgerOption = None,
) -> None:
    """Serve the zoo until Ctrl-C or SIGTERM."""
    tune_allocator()
    from model_server.gateway.listen_config import ListenConfig
    from model_server.gateway.server import RuntimeConfig, run_server
    from model_server.runtime.devices import find_devices

    directory = DataDirectory.from_options(home, ledger_url)
    listen_config = ListenConfig(listen, tls_cert, tls_key, tls_client_ca, behind_proxy)
    memory_limit_bytes = parse_memory_limit(memory_limit) if memory_limit else None
    batching_overrides = _parse_batching_options(batching or [], directory)
    configure_logging(log_json, quiet=private)
    runtime = RuntimeConfig(find_devices(device), memory_limit_bytes, batching_overrides, compile_networks)
    stop_requested = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    if until_stdin_closes:  # The server of a --local run must exit even if its client is killed.
        Thread(target=_set_when_stdin_closes, args=(stop_requested,), daemon=True).start()
    with run_server(directory, listen_config, runtime, metrics, private) as addresses:
        _print_startup_summary(addresses, runtime)
        stop_requested.wait()


def parse_memory_limit(text: str) -> int:
    """Return the bytes in a size such as 500MB (powers of 1000) or 4GiB (of 1024), or raise InvalidInput."""
    match = _SIZE_PATTERN.fullmatch(text.strip().upper())
    if match is None:
        raise InvalidInput(
            f"--memory-limit must be a number with a unit; got {text!r}.",
            code="invalid_size",
            parameter="--memory-limit",
            value=text,
            hint="Write 500MB or 4GiB.",
        )
    base = 1024 if match["binary"] else 1000
    exponent = _SIZE_PREFIXES.index(match["prefix"]) + 1
    return int(float(match["number"]) * base**exponent)


def _parse_batching_options(options: list[str], directory: DataDirectory) -> BatchingOverrides:
    """Parse the values of `--batching`. Each model that they name must be in the zoo."""
    from model_server.runtime.batching_config import BatchingOverrides
    from model_server.zoo.store import Zoo

    overrides = BatchingOverrides.parse_options(options)
    model_names = Zoo(directory).list_names()
    for name in overrides.by_model:
        if name and name not in model_names:
            raise InvalidInput(
                f"--batching names the model {name!r}, which is not in the zoo.",
                code="model_not_found",
                parameter="--batching",
                value=name,
                hint=suggest_choices(name, model_names),
            )
    return overrides


def _set_when_stdin_closes(event: Event) -> None:
    """Wait for the end of stdin, and then set `event`."""
    sys.stdin.read()
    event.set()


def _print_startup_summary(addresses: ServerAddresses, runtime: RuntimeConfig) -> None:
    """Print the server's address, its compute backends and any metrics URL to stdout."""
    print(f"Listening on {addresses.grpc}", flush=True)  # Parent processes read the address from this first line.
    first_device = runtime.devices[0]
    torch_backend = f"torch on {', '.join(device.name for device in runtime.devices)}"
    scores_backend = f"ONNX Runtime on {first_device.scores_type}" if first_device.name == "cpu" else torch_backend
    print(f"Labels and scores: {scores_backend}. Gradients: {torch_backend}.", flush=True)
    if addresses.metrics:
        print(f"Metrics on http://{addresses.metrics}/metrics", flush=True)
