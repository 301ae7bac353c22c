"""Requests per second of the HTTP backends, compared with a bare urllib3 loop on the same server.

Usage: python -m benchmarks.http_endpoints MLSERVER_ENVIRONMENT
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import urllib3
from PIL import Image
from skimage.data import astronaut

from attack_client import connect
from zoogate.arrays import Pixels

_REPEAT_COUNT, _SECONDS = 3, 0.5
_PREDICTIONS = [{"label": f"class {index}", "score": score} for index, score in enumerate((0.61, 0.2, 0.1, 0.04, 0.01))]
_API_FILE = """url = "{url}"
classes = {classes}
request.encoding = "raw"
response = {{names = "predictions[].label", scores = "predictions[].score"}}
"""
_MODEL = """<ir_version: 8, opset_import: ["": 17]> tiny (float[N,3,H,W] images) => (float[N,3] logits) {
    means = GlobalAveragePool(images)
    logits = Flatten(means)
}"""


def serve_constant_predictions(listener: socket.socket) -> None:
    """Answer every request with the same top-5, so that the client is the bottleneck."""
    body = json.dumps({"predictions": _PREDICTIONS}).encode()
    response = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    async def answer_requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer each HTTP request on one connection with the constant response, until the client closes it."""
        with suppress(asyncio.IncompleteReadError):
            while True:
                headers = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(headers.lower().partition(b"content-length:")[2].split()[0]))
                writer.write(response)

    async def serve_forever() -> None:
        await (await asyncio.start_server(answer_requests, sock=listener, limit=2**20)).serve_forever()

    asyncio.run(serve_forever())


@contextmanager
def run_json_api() -> Iterator[str]:
    """Yield the URL of `serve_constant_predictions` in another process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = get_context("fork").Process(target=serve_constant_predictions, args=(listener,))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


@contextmanager
def run_mlserver(environment: Path, directory: Path) -> Iterator[str]:
    """Yield the URL of MLServer, once its model `tiny` is ready."""
    onnx.save(onnx.parser.parse_model(_MODEL), directory / "tiny.onnx")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(listener.getsockname()[1]) for listener in (first, second)]
    script = Path(__file__).parent / "peers/servers/with_mlserver.py"
    command: list[str | Path] = [environment / "bin/python", script, directory / "tiny.onnx", *ports]
    url = f"http://127.0.0.1:{ports[1]}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            retries = urllib3.Retry(100, status_forcelist=(400, 404), backoff_factor=0.1, backoff_max=0.3)
            urllib3.request("GET", f"{url}/v2/models/tiny/ready", retries=retries)
            yield url
        finally:
            process.kill()


def post_png(pool: urllib3.PoolManager, url: str, images: Pixels) -> object:
    """Send the first of `images` to the JSON API at `url` as a PNG with bare urllib3, and return the response."""
    file = BytesIO()
    Image.fromarray(images[0].transpose(1, 2, 0)).save(file, "PNG", compress_level=1)
    return pool.request("POST", url, body=file.getvalue()).json()


def post_tensor(pool: urllib3.PoolManager, url: str, images: Pixels) -> object:
    """Send `images` to MLServer at `url` as a JSON tensor with bare urllib3, and return the response's outputs."""
    data = (images / np.float32(255)).ravel().tolist()
    tensor = {"name": "input", "datatype": "FP32", "shape": images.shape, "data": data}
    return pool.request("POST", f"{url}/v2/models/tiny/infer", json={"inputs": [tensor]}).json()["outputs"]


def measure_rate(send_requests: Callable[[], object], request_count: int) -> float:
    """Return the requests per second of calls to `send_requests`, each of which sends `request_count`."""
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < _SECONDS:
        send_requests()
        call_count += 1
    return call_count * request_count / (time.perf_counter() - start_time)


def compare_clients(
    server_name: str, endpoint: str, post: Callable[[Pixels], object], size: int, batch_size: int, concurrency: int
) -> None:
    """Print a row with the requests per second of the bare loop `post` and of zoogate's backend for `endpoint`.

    The backend counts its requests in a file, as it does in a run.
    """
    request_count = max(concurrency, 8, 2**16 // (size * size * batch_size))
    image = np.asarray(Image.fromarray(astronaut()).resize((size, size))).transpose(2, 0, 1)  # type: ignore[no-untyped-call]
    noise = np.random.default_rng(0).choice([-8, 8], (request_count * batch_size, *image.shape))
    images = (image + noise).clip(0, 255).astype(np.uint8)
    batches = np.split(images, request_count)
    settings = f"size={size}&concurrency={concurrency}" + (f"&batch={batch_size}" if server_name == "MLServer" else "")
    with (
        TemporaryDirectory() as directory,
        connect(f"{endpoint}?{settings}", key="") as gateway,
        gateway.track_requests(Path(directory), is_study=False),
        ThreadPoolExecutor(concurrency) as threads,
    ):
        model = gateway.model("tiny")
        clients = (lambda: list(threads.map(post, batches)), lambda: model.scores(images))
        rounds = [[measure_rate(client, request_count) for client in clients] for _ in range(_REPEAT_COUNT)]
    bare_rate, backend_rate = map(median, zip(*rounds, strict=True))
    columns = (server_name, f"{size}×{size}", batch_size, concurrency, f"{bare_rate:,.0f}", f"{backend_rate:,.0f}")
    print("|", *(f"{column} |" for column in columns), f"{backend_rate / bare_rate:.2f}× |", flush=True)


def main() -> None:
    """Print the table for the JSON API, and for the MLServer in the environment that `sys.argv[1]` names."""
    print("| server | image | batch | concurrency | bare loop | zoogate | ratio |\n" + "| --- " * 7 + "|")
    pool = urllib3.PoolManager(maxsize=4)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with run_json_api() as url:
            classes = json.dumps([f"class {index}" for index in range(1000)])
            (directory / "api.toml").write_text(_API_FILE.format(url=url, classes=classes))
            for size, concurrency in ((32, 1), (32, 4), (224, 4)):
                compare_clients(
                    "JSON API", f"api:{directory}/api.toml", partial(post_png, pool, url), size, 1, concurrency
                )
        with run_mlserver(Path(sys.argv[1]), directory) as url:
            for batch_size in (1, 32):
                compare_clients("MLServer", f"kserve+{url}", partial(post_tensor, pool, url), 32, batch_size, 4)


if __name__ == "__main__":
    main()
