"""Rate limits, outages and the query cap of an HTTP endpoint. The client's count must always equal the server's."""

import json
import subprocess
import sys
import time
from email.utils import formatdate
from threading import Event, Timer

import numpy as np
import pytest

from attack_client import BudgetSpent, connect, run_attack
from tests.support import toys
from tests.support.commands import run_command
from tests.support.deployment import read_results
from tests.support.http_servers import HttpServer, Response, predict_top_classes, run_http_server, write_api_file
from zoogate.errors import ZoogateError

pytestmark = pytest.mark.usefixtures("skip_report")

IMAGES = toys.make_images(6)
LABELS = toys.compute_logits(IMAGES, 10).argmax(axis=1)
PROBE_COUNT = 58


def read_counts(directory):
    (path,) = directory.glob("http_usage*.json")
    return json.loads(path.read_text())


def list_outcomes(rows):
    return [(row["status"], row["queries"], row["distance"]) for row in rows]


@pytest.fixture
def server():
    with run_http_server(predict_top_classes) as server:
        yield server


@pytest.fixture
def endpoint(server, tmp_path):
    return write_api_file(tmp_path / "api.toml", server.url)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr("attack_client.remote.backends.http.client._FIRST_DELAY_SECONDS", 0.01)


@pytest.fixture
def run_arguments(write_toy_data):
    data_path = write_toy_data(IMAGES, classes=10)
    return ["run", "rays", "--model=m", f"--data={data_path}", "--queries=30"]


@pytest.fixture
def run_rays(endpoint, write_toy_data, tmp_path):
    """A function that does in Python what `run_arguments` do, and returns the outcomes."""
    options = {"model": "m", "data": write_toy_data(IMAGES, classes=10), "queries": 30}

    def run_with_settings(directory_name, settings=""):
        with connect(f"{endpoint}?{settings}") as gateway:
            return list_outcomes(run_attack(gateway, "rays", out=tmp_path / directory_name, **options))

    return run_with_settings


@pytest.mark.usefixtures("short_backoff")
def test_a_run_through_failures_equals_one_without_and_counts_every_request(server, run_rays, tmp_path):
    expected_outcomes = run_rays("reference")
    server.requests.clear()
    failures = {3: Response(status=503), 70: Response(status=None), 90: Response(status=429), 120: Response(status=408)}
    failures |= dict.fromkeys(range(150, 156), Response(b"<h1>Bad Gateway</h1>", 502))
    failures[170] = Response(b"{", headers={"Content-Length": 9, "Connection": "close"})
    server.intercept = lambda request: failures.get(request.number)
    assert run_rays("run") == expected_outcomes
    rows, counts = read_results(tmp_path / "run"), read_counts(tmp_path / "run")
    assert counts["requests"] == counts["queries"] == len(server.requests)
    assert counts["retries"] == len(failures)
    assert len(server.requests) == sum(row["queries"] + row["check_queries"] for row in rows) + PROBE_COUNT + len(
        failures
    )


@pytest.mark.parametrize(
    ("status", "create_headers"),
    [
        (429, lambda: {"Retry-After": "1"}),
        (503, lambda: {"Retry-After": formatdate(time.time() + 2, usegmt=True)}),
        (429, lambda: {"Retry-After": "Sun, 06 Nov 1994 08:49:38 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}),
    ],
    ids=["seconds", "date", "date of a wrong clock"],
)
def test_retry_after_pauses_all_requests_and_is_not_limited_by_the_retry_timeout(
    server, endpoint, status, create_headers
):
    with connect(f"{endpoint}?concurrency=1", patience=0) as gateway:
        model = gateway.model("m")
        server.requests.clear()
        server.intercept = lambda request: request.number == 1 and Response(b"", status, create_headers())
        assert (model.labels(IMAGES) == LABELS).all()
    assert len(server.requests) == len(IMAGES) + 1
    assert server.requests[1].time - server.requests[0].time >= 1


def test_a_pause_also_holds_back_the_other_threads(server, endpoint):
    def reject_first_request(request):
        time.sleep(0.3 if request.number == 2 else 0)
        return request.number == 1 and Response(b"", 429, {"Retry-After": "0.8"})

    with connect(f"{endpoint}?concurrency=2") as gateway:
        model = gateway.model("m")
        server.requests.clear()
        server.intercept = reject_first_request
        model.labels(IMAGES)
    assert server.requests[2].time - server.requests[0].time >= 0.8


@pytest.mark.parametrize(
    ("response", "settings", "code", "is_retried"),
    [
        (Response(status=503), "retry_timeout=0.2", "http_unavailable", True),
        (Response(status=429), "max_wait=0.2", "http_rate_limited", True),
        (Response(b"", 429, {"Retry-After": "86400"}), "", "http_rate_limited", False),
        (Response(b"", 429, {"Retry-After": "9" * 400}), "", "http_rate_limited", False),
        (Response(status=501), "", "http_request_rejected", False),
        (Response(status=422), "", "http_request_rejected", False),
        (Response(status=401), "", "http_unauthorized", False),
    ],
)
def test_a_lasting_failure_ends_with_its_cause(server, endpoint, response, settings, code, is_retried):
    with connect(f"{endpoint}?{settings}") as gateway:
        model = gateway.model("m")
        server.intercept = lambda request: response
        with pytest.raises(ZoogateError) as raised:
            model.labels(IMAGES[:1])
        assert gateway.usage().requests == len(server.requests)
    assert raised.value.code == code
    assert (len(server.requests) > PROBE_COUNT + 1) == is_retried


@pytest.mark.parametrize("sends_body", [False, True], ids=["no response", "slow body"])
def test_a_request_times_out_and_is_repeated(server, endpoint, sends_body):
    has_finished = Event()
    slow_response = sends_body and Response(b" " * 600, seconds_per_byte=0.1)
    with connect(f"{endpoint}?timeout=0.5") as gateway:
        model = gateway.model("m")
        server.requests.clear()
        server.intercept = lambda request: request.number == 1 and (slow_response or has_finished.wait(60))
        assert model.labels(IMAGES[:1]) == LABELS[0]
    has_finished.set()
    assert len(server.requests) == 2


def test_a_refused_connection_is_retried_and_not_counted(tmp_path):
    with HttpServer(predict_top_classes, lambda request: None) as server:
        Timer(0.3, server.start_serving).start()
        with connect(write_api_file(tmp_path / "api.toml", server.url)) as gateway:
            gateway.model("m")
            usage = gateway.usage()
        server.shutdown()
    assert (usage.requests, usage.retries) == (len(server.requests), 0)


def test_concurrency_and_rate_are_limited(server, endpoint):
    server.intercept = lambda request: time.sleep(0.01)
    with connect(f"{endpoint}?concurrency=3") as gateway:
        gateway.model("m")
    assert 1 < server.max_in_flight_count <= 3
    server.requests.clear()
    start_time = time.time()
    with connect(f"{endpoint}?concurrency=16&rate=100") as gateway:
        gateway.model("m")
    assert all(request.time - start_time >= index / 100 for index, request in enumerate(server.requests))


@pytest.mark.usefixtures("short_backoff")
def test_the_cap_holds_across_resumes_and_a_higher_one_completes_the_run(
    server, endpoint, run_arguments, run_rays, tmp_path
):
    expected_outcomes = run_rays("reference")
    server.requests.clear()
    # The retries spend queries that the images in flight have reserved.
    server.intercept = lambda request: request.number > 60 and request.number % 4 == 0 and Response(status=500)
    arguments = [*run_arguments, f"--out={tmp_path / 'run'}", f"--endpoint={endpoint}?max_queries=170"]
    result = run_command("attack-client", *arguments, expected_status=3)
    assert result.error.code == "query_cap_reached"
    assert "170 requests with 170 queries" in result.stdout
    with pytest.raises(BudgetSpent):
        run_rays("run", "max_queries=170")
    assert len(server.requests) == 170
    server.intercept = lambda request: None
    assert run_rays("run", "max_queries=1000") == expected_outcomes
    assert read_counts(tmp_path / "run")["queries"] == len(server.requests)


def test_the_cap_holds_in_python_for_a_connection_and_for_a_run_whose_server_moved(
    server, endpoint, write_toy_data, tmp_path
):
    options = {"model": "m", "data": write_toy_data(IMAGES, classes=10), "out": tmp_path / "run", "queries": 30}
    with connect(f"{endpoint}?max_queries=100") as gateway:
        with pytest.raises(BudgetSpent):
            run_attack(gateway, "rays", **options)
        with pytest.raises(BudgetSpent):
            gateway.model("m").labels(np.repeat(IMAGES, 5, axis=0))
    assert len(server.requests) <= 100
    sent_count = read_counts(tmp_path / "run")["queries"]
    with run_http_server(predict_top_classes) as moved_server:
        moved_endpoint = write_api_file(tmp_path / "api.toml", moved_server.url)
        with connect(f"{moved_endpoint}?max_queries=120") as gateway, pytest.raises(BudgetSpent):
            run_attack(gateway, "rays", **options)
    assert PROBE_COUNT < sent_count == 120 - len(moved_server.requests)


def test_a_killed_run_has_counted_every_request(server, endpoint, run_arguments, run_rays, tmp_path):
    arguments = [*run_arguments, f"--endpoint={endpoint}?concurrency=1", f"--out={tmp_path / 'run'}"]
    with subprocess.Popen([sys.executable, "-m", "attack_client", *arguments]) as process:
        server.intercept = lambda request: request.number == 100 and (process.kill() or Response(status=None))
    assert read_counts(tmp_path / "run")["queries"] == len(server.requests) == 100
    run_rays("run")
    assert read_counts(tmp_path / "run")["queries"] == len(server.requests)


def test_the_workers_of_a_study_share_the_cap_and_the_concurrency_limit(server, write_suite, write_toy_data, tmp_path):
    write_api_file(tmp_path / "api.toml", server.url, "[limits]\nconcurrency = 1\nmax_queries = 400")
    suite = 'models = [{name = "m", endpoint = "api:api.toml"}]\nthreats = [{norm = "linf"}]\n'
    arguments = write_suite(suite + 'attacks = [{name = "rays", queries = 60}, {name = "auto-label", queries = 60}]')
    write_toy_data(IMAGES, classes=10)
    result = run_command("attack-client", *arguments, "--workers=2", expected_status=3)
    assert result.error.code == "query_cap_reached"
    assert 300 < read_counts(tmp_path / "out")["queries"] == len(server.requests) <= 400
    assert server.max_in_flight_count == 1


def test_a_plan_reports_its_probes(server, write_suite, tmp_path):
    write_api_file(tmp_path / "api.toml", server.url)
    arguments = write_suite(
        'models = [{name = "m", endpoint = "api:api.toml"}]\nthreats = [{norm = "linf"}]\nattacks = "rays"'
    )
    assert f"{PROBE_COUNT} probe queries were sent" in run_command("attack-client", *arguments, "--plan").stdout
    assert len(server.requests) == PROBE_COUNT
    assert not (tmp_path / "out").exists()


def test_examples_are_checked_as_the_8_bit_images_that_the_api_receives(endpoint, write_toy_data, tmp_path):
    logits = toys.compute_logits(IMAGES, 10)
    weights = toys.make_weights(10).T.reshape(10, *toys.SHAPE)
    examples = IMAGES + np.float32(20.4 / 255) * np.sign(weights[logits.argsort(axis=1)[:, -2]] - weights[LABELS])
    np.save(tmp_path / "examples.npy", examples)
    arguments = [tmp_path / "examples.npy", "--model=m", f"--data={write_toy_data(IMAGES, classes=10)}", "--eps=21/255"]
    run_command("attack-client", "check", *arguments, f"--endpoint={endpoint}", f"--out={tmp_path / 'run'}")
    assert [row["distance"] for row in read_results(tmp_path / "run")] == pytest.approx([20 / 255] * len(IMAGES))
