"""Opens the HTTP endpoints: kserve+http://, tfserving+http://, their https forms, and api:FILE.toml."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path

from attack_client.remote.backends.external import ExternalConnection, connect_to_predictors
from attack_client.remote.backends.external_config import ExternalModelConfig, Predictor
from attack_client.remote.backends.http.api_file import ApiFile, RequestTable, ResponseTable, read_api_file
from attack_client.remote.backends.http.class_names import ClassResolver, list_declared_classes
from attack_client.remote.backends.http.client import HttpClient
from attack_client.remote.backends.http.json_request import create_request_builder
from attack_client.remote.backends.http.json_response import Prediction, ResponseParser
from attack_client.remote.backends.http.kserve import create_kserve_predictor
from attack_client.remote.backends.http.limits import MAX_SECONDS, parse_http_settings
from attack_client.remote.backends.http.meter import HttpUsage
from attack_client.remote.backends.http.png import parse_png_shape
from attack_client.remote.backends.http.server import resolve_server, resolve_url
from attack_client.remote.backends.http.tensor_api import TensorApi
from attack_client.remote.backends.http.tensorflow_serving import create_tensorflow_predictor
from attack_client.remote.backends.http.usage_file import get_usage_path
from attack_client.remote.backends.http.variables import Variables
from attack_client.remote.backends.schemes import ExternalEndpoint
from zoogate.arrays import Floats, Pixels
from zoogate.endpoints import EXTERNAL_KEY_VARIABLE
from zoogate.errors import InvalidInput

_TENSOR_PROTOCOLS = {"kserve": create_kserve_predictor, "tfserving": create_tensorflow_predictor}
_MAX_JSON_RESPONSE_BYTES = 4 * 2**20


def connect_to_url(endpoint: ExternalEndpoint) -> ExternalConnection:
    """Return the connection for PROTOCOL+http:// or PROTOCOL+https://. It sends any token as a bearer token."""
    protocol, _, url_scheme = endpoint.scheme.partition("+")
    headers = {"Authorization": "Bearer ${key}"} if endpoint.token else {}
    fields = {"url": f"{url_scheme}://{endpoint.location}", "protocol": protocol, "headers": headers}
    return HttpConnection(endpoint, ApiFile.model_validate(fields), Path())


def connect_to_api_file(endpoint: ExternalEndpoint) -> ExternalConnection:
    """Return the connection for api:FILE. The endpoint's settings override those of the file."""
    path = Path(endpoint.location).expanduser()
    return HttpConnection(endpoint, read_api_file(path), path.parent)


def _format_credentials_hint(endpoint: ExternalEndpoint, variables: Variables) -> str:
    """Return the hint of a 401 or a 403, which names only the sources of this endpoint's credentials."""
    if endpoint.scheme != "api":
        action = "Check the" if endpoint.token else "No credential was sent. Put the"
        return f"{action} bearer token in {EXTERNAL_KEY_VARIABLE}."
    if variables.names:
        return f"Check {' and '.join(sorted(variables.names))}, and how the API file sends the credentials."
    return (
        'Check [headers] in the API file. A credential goes there, as in Authorization = "Bearer ${ZOOGATE_KEY_API}".'
    )


class HttpConnection(ExternalConnection):
    """The models behind one URL, which share its limits. Creating it validates `api_file`, and sends no request."""

    def __init__(self, endpoint: ExternalEndpoint, api_file: ApiFile, directory: Path) -> None:
        """Resolve the settings, variables and classes of `api_file`, and create the HTTP client.

        `directory` is the base of the relative paths in `api_file`. Raise InvalidInput if `endpoint` gives another
        class count.
        """
        self._api_file, self._variables = api_file, Variables(endpoint.token)
        classes = list_declared_classes(api_file.classes, api_file.unknown_classes == "other", directory)
        defaults = {"retry_timeout": min(endpoint.retry_timeout, MAX_SECONDS), "classes": classes.class_count}
        config, limits = parse_http_settings(defaults, api_file.collect_settings(), endpoint.settings)
        if classes.class_count not in (0, config.classes):
            raise InvalidInput(
                f"the endpoint has classes={config.classes}, and its API file has {classes.class_count} classes.",
                code="invalid_classes",
                parameter="classes",
                hint="Remove it from the endpoint.",
            )
        if api_file.request:  # This also collects the secrets in the request's body.
            create_request_builder(api_file.request, "", self._variables, model_name="")
            parse_png_shape(config)
        self._server = resolve_server(api_file.url, api_file.headers, self._variables)
        self._client = HttpClient(
            self._server, limits, endpoint.tls, _format_credentials_hint(endpoint, self._variables)
        )
        self._classes = ClassResolver(self._client, classes)
        self._request_threads = ThreadPoolExecutor(limits.concurrency)
        connection = connect_to_predictors(endpoint.address, config, self._create_predictor, self._close_client)
        super().__init__(endpoint.address, connection.open_model, connection.close)

    def fetch_usage(self) -> HttpUsage:
        """Return the queries, requests and retries of this connection. It sends no request."""
        return self._client.meter.get_usage()

    def track_requests(self, directory: Path, is_study: bool) -> AbstractContextManager[None]:
        """Return a context in which requests are counted in a usage file in the output `directory`.

        A study has one file for each endpoint, and endpoints are equal if their origins and paths are.
        """
        location = self._client.origin + (self._server.url.path or "").rstrip("/")
        endpoint_hash = sha256(location.encode()).hexdigest()[:12] if is_study else None
        return self._client.meter.track_requests(get_usage_path(directory, endpoint_hash), has_workers=is_study)

    def _close_client(self) -> None:
        """Cancel the queued requests, and close the HTTP connections."""
        self._request_threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _create_predictor(self, name: str, config: ExternalModelConfig) -> Predictor:
        """Return the predictor of the model `name`, by the protocol of the API file."""
        api_file = self._api_file
        url = resolve_url(api_file.url, self._variables, name)
        if api_file.request and api_file.response:
            predictor = self._create_json_predictor(name, config, url.request_uri, api_file.request, api_file.response)
        else:
            query_string = f"?{url.query}" if url.query else ""
            api = TensorApi(self._client, (url.path or "").rstrip("/"), query_string, self._classes)
            predictor = _TENSOR_PROTOCOLS[api_file.protocol](api, name, config)
        return predictor._replace(
            class_names=self._classes.names,
            concurrent_requests=max(self._client.limits.concurrency, predictor.concurrent_requests),
            enforces_policy=True,
        )

    def _create_json_predictor(
        self, name: str, config: ExternalModelConfig, path: str, request: RequestTable, response: ResponseTable
    ) -> Predictor:
        """Return a predictor that sends each image of a batch in a request of its own, `concurrency` at a time."""
        build_request = create_request_builder(request, path, self._variables, name)
        parser = ResponseParser(self._client, response, self._classes)

        def classify_image(image: Floats) -> Prediction:
            """Send one C×H×W image, and return the classes and scores of the response."""
            return parser.parse_response(self._client.fetch_json(build_request(image), _MAX_JSON_RESPONSE_BYTES))

        def predict(images: Floats) -> Mapping[str, Pixels]:
            """Classify N×C×H×W `images` concurrently, and return `label` and any `scores` as arrays of N rows."""
            return parser.stack_predictions(list(self._request_threads.map(classify_image, images)))

        return Predictor(parse_png_shape(config), predict, config.batch, is_uint8=True)
