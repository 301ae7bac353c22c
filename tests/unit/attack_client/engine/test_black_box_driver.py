"""When a black-box attack starts worker processes."""

import time
from dataclasses import replace

import pytest

from attack_client import InvalidInput, wrap
from attack_client.attacks import ATTACKS
from attack_client.engine.drivers import black_box
from tests.support import toys
from tests.support.local_models import attack_images

IMAGES = toys.make_images(6)


@pytest.mark.parametrize(("client_seconds", "model_seconds", "uses_workers"), [(0.004, 0, True), (0, 0.02, False)])
def test_workers_start_only_when_the_client_is_the_bottleneck(
    tmp_path, monkeypatch, client_seconds, model_seconds, uses_workers
):
    calls = []

    def search_slowly(task):
        while True:
            time.sleep(client_seconds)
            yield task.image[None]

    def predict_slowly(images):
        time.sleep(model_seconds)
        return toys.compute_logits(images)

    def run_without_workers(loop, *arguments):
        calls.append(arguments)
        loop.run_until_done()

    monkeypatch.setenv("ZOOGATE_MAX_WORKERS", "8")
    monkeypatch.setitem(ATTACKS._loaded, "square", replace(ATTACKS["square"], search=search_slowly))
    monkeypatch.setattr(black_box, "_run_with_workers", run_without_workers)
    attack_images(wrap(predict_slowly, size=8), "square", IMAGES, tmp_path / "run", eps=0.1, queries=20)
    assert bool(calls) == uses_workers


@pytest.mark.parametrize("text", ["many", "-1", "1.5"])
def test_an_invalid_worker_count_is_rejected_before_any_query_or_output(tmp_path, monkeypatch, text):
    monkeypatch.setenv("ZOOGATE_MAX_WORKERS", text)
    gateway = wrap(toys.compute_logits, size=8)
    with pytest.raises(InvalidInput) as error:
        attack_images(gateway, "square", IMAGES, tmp_path / "run", eps=0.1)
    assert (error.value.code, error.value.value) == ("invalid_max_workers", text)
    assert gateway.usage().spent == 0
    assert not (tmp_path / "run").exists()
