"""HTTP servers on 127.0.0.1 for the toy linear model. They share no code with the client."""

import base64
import email
import io
import json
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread

import numpy as np
from PIL import Image
from scipy.special import softmax

from tests.support import toys

CLASS_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "pickup truck"]


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes
    time: float
    number: int  # From 1, in the order of arrival.


@dataclass
class Response:
    """A `body` of bytes is sent as it is, and any other as JSON. A `status` of None closes the connection instead."""

    body: object = b""
    status: int | None = 200
    headers: dict = field(default_factory=dict)
    seconds_per_byte: float = 0


class HttpServer(ThreadingHTTPServer):
    """Records each request, and answers with `intercept(request)` or, if that is None, with `respond(request)`."""

    request_queue_size = 64

    def __init__(self, respond, intercept):
        """The port is bound, but refuses connections until `start_serving`."""
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.respond, self.intercept = respond, intercept
        self.requests, self.lock = [], Lock()
        self.in_flight_count = self.max_in_flight_count = 0
        self.url = f"http://127.0.0.1:{self.server_port}"

    def start_serving(self):
        self.server_activate()
        Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignore a client that has closed its connection. `_Handler` reports other errors with status 400."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            request = Request(self.command, self.path, self.headers, body, time.time(), len(server.requests) + 1)
            server.requests.append(request)
            server.in_flight_count += 1
            server.max_in_flight_count = max(server.max_in_flight_count, server.in_flight_count)
        try:
            response = server.intercept(request) or server.respond(request)
        except Exception as error:
            response = Response({"error": repr(error)}, 400)
        with server.lock:
            server.in_flight_count -= 1
        self._send(response if isinstance(response, Response) else Response(response))

    do_GET = do_POST

    def _send(self, response):
        if response.status is None:
            self.close_connection = True
            return
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response_only(response.status)
        for name, value in ({"Content-Length": len(content)} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        chunk_size = 1 if response.seconds_per_byte else len(content) + 1
        for start in range(0, len(content), chunk_size):
            self.wfile.write(content[start : start + chunk_size])
            time.sleep(response.seconds_per_byte)


@contextmanager
def run_http_server(respond, intercept=lambda request: None, tls_context=None):
    with HttpServer(respond, intercept) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
            server.url = f"https://localhost:{server.server_port}"
        server.start_serving()
        try:
            yield server
        finally:
            server.shutdown()


def write_api_file(path, url, text="", request='encoding = "raw"', response=None, classes=CLASS_NAMES):
    """Write the API file of `predict_top_classes`, with `text` after its top-level keys, and return its endpoint."""
    response = response or 'names = "predictions[].label"\nscores = "predictions[].score"'
    header = f'url = "{url}"\nsize = 8\nclasses = {json.dumps(classes)}\n{text}\n'
    path.write_text(f"{header}[request]\n{request}\n[response]\n{response}\n")
    return f"api:{path}"


def decode_png(content):
    """Return a PNG file as a C×H×W float32 image."""
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    assert image.mode in ("L", "RGB")
    return np.atleast_3d(image).transpose(2, 0, 1) / np.float32(255)


def parse_form(request):
    """Return the parts of a multipart request by name."""
    message = email.message_from_bytes(
        f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.body
    )
    return {part.get_param("name", header="Content-Disposition"): part for part in message.get_payload()}


def compute_probabilities(request):
    return softmax(toys.compute_logits(decode_png(request.body)[None], 10)[0])


def list_top_classes(image, top_k=3, decimals=2, temperature=1):
    probabilities = softmax(toys.compute_logits(image[None], 10)[0] / temperature)
    indices = np.argsort(-probabilities)[:top_k]
    return {"predictions": [{"label": CLASS_NAMES[i], "score": round(probabilities[i], decimals)} for i in indices]}


def predict_top_classes(request, **options):
    """The body is a PNG file. The response has the top class names, with rounded probabilities."""
    return list_top_classes(decode_png(request.body), **options)


def create_kserve_responder(predict, datatype="FP32", shape=(-1, 3, 8, 8), prefix="/v2/models/m"):
    """Follow specification/protocol/inference_rest.md of kserve/open-inference-protocol."""

    def respond(request):
        if (request.method, request.path) == ("GET", prefix):
            return {"name": "m", "platform": "", "inputs": [{"name": "x", "datatype": datatype, "shape": shape}]}
        if (request.method, request.path) != ("POST", f"{prefix}/infer"):
            return Response({"error": "Model not found"}, 404)
        (tensor,) = json.loads(request.body)["inputs"]
        assert (tensor["name"], tensor["datatype"]) == ("x", datatype)
        assert all(expected in (-1, actual) for expected, actual in zip(shape, tensor["shape"], strict=True))
        if datatype == "BYTES":
            pixels = np.stack([decode_png(base64.b64decode(text)) for text in tensor["data"]])
        else:
            pixels = np.array(tensor["data"], {"FP32": np.float32, "UINT8": np.uint8}[datatype]).reshape(
                tensor["shape"]
            )
        outputs = [
            {
                "name": name,
                "shape": values.shape,
                "datatype": {"f": "FP64", "i": "INT64", "U": "BYTES"}[values.dtype.kind],
                "data": values.ravel().tolist(),
            }
            for name, values in predict(pixels).items()
        ]
        return {"model_name": "m", "outputs": outputs}

    return respond


def create_tensorflow_responder(predict, outputs, dtype="DT_FLOAT", shape=(-1, 8, 8, 3), signature="serving_default"):
    """Follow g3doc/api_rest.md and model_servers/http_rest_api_util.cc of tensorflow/serving."""

    def describe_tensor(dtype, shape):
        dimensions = [{"size": str(size), "name": ""} for size in shape or ()]
        return {"dtype": dtype, "tensor_shape": {"dim": dimensions, "unknown_rank": shape is None}, "name": "t:0"}

    def respond(request):
        match = re.fullmatch(r"/v1/models/m(?:/versions/\d+|/labels/[^/:]+)?(/metadata|:predict)", request.path)
        if not match:
            return Response({"error": "Servable not found for request"}, 404)
        if match[1] == "/metadata":
            output_infos = {name: describe_tensor(output_dtype, None) for name, output_dtype in outputs.items()}
            signatures = {
                signature: {"inputs": {"x": describe_tensor(dtype, shape)}, "outputs": output_infos},
                "__saved_model_init_op": {"inputs": {}, "outputs": {"op": describe_tensor("DT_INVALID", None)}},
            }
            return {"model_spec": {"name": "m"}, "metadata": {"signature_def": {"signature_def": signatures}}}
        document = json.loads(request.body)
        assert document["signature_name"] == signature
        values = np.array(document["inputs"]["x"])
        assert shape is None or all(size in (-1, actual) for size, actual in zip(shape, values.shape, strict=True))
        if dtype == "DT_STRING":
            images = np.stack([decode_png(base64.b64decode(value["b64"])) for value in values.ravel()])
        else:
            assert (values.dtype.kind == "i") == (dtype == "DT_UINT8")
            images = values.astype(np.float32).transpose(0, 3, 1, 2) / (255 if dtype == "DT_UINT8" else 1)
        results = {name: array.tolist() for name, array in predict(images).items()}
        return {"outputs": results if len(results) > 1 else results.popitem()[1]}

    return respond
