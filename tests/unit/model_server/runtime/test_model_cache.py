"""Loading, sharing and LRU eviction of networks, and the default memory limit."""

import os

import pytest

from model_server.runtime import device_worker, model_cache
from model_server.runtime.device_worker import CpuWorker
from model_server.runtime.devices import Device
from model_server.runtime.loader import ModelKey
from model_server.runtime.model_cache import MemoryLimitError, ModelCache
from model_server.runtime.pipeline import Graph
from tests.support import toys
from tests.support.runtime import get_seeds

ENTRY_BYTES = 2 * 2**20  # What the cache charges for an empty file.


@pytest.fixture
def loaded_digests():
    return []


@pytest.fixture
def cache(tmp_path, loaded_digests):
    """A cache that holds two networks, and appends each digest that it loads to `loaded_digests`."""
    (tmp_path / "graph").touch()

    def load_network(key, path):
        loaded_digests.append(key.graph.digest)
        return key.graph.digest

    return ModelCache(lambda digest: tmp_path / "graph", 2 * ENTRY_BYTES, load_network)


def acquire_models(cache, digests):
    return cache.acquire_models([ModelKey(Graph(digest, True), toys.SHAPE, "onnx") for digest in digests])


def test_the_least_recently_used_network_is_evicted(cache, loaded_digests):
    for digest in "abacab":
        with acquire_models(cache, digest) as networks:
            assert list(networks.values()) == [digest]
    assert loaded_digests == list("abcb")


def test_a_network_in_use_is_not_evicted(cache, loaded_digests):
    with acquire_models(cache, "a"):
        for digest in "bca":
            with acquire_models(cache, digest):
                pass
    assert loaded_digests == list("abc")


def test_an_ensemble_over_the_limit_is_rejected_before_it_loads(cache, loaded_digests):
    with pytest.raises(MemoryLimitError), acquire_models(cache, "abc"):
        pass
    assert loaded_digests == []


def test_models_on_one_graph_share_its_network(store, monkeypatch):
    load_network, loaded_keys = device_worker.load_network, []

    def record_load(key, path, **options):
        loaded_keys.append(key)
        return load_network(key, path, **options)

    monkeypatch.setattr(device_worker, "load_network", record_load)
    workers = [CpuWorker(Device(), store.get_path)]
    for defenses in ("", "bit-depth:bits=2", "jpeg"):
        runner = store.create_runner(toys.build_linear_model(), defenses, workers=workers)
        runner.compute_logits(toys.make_images(1), get_seeds)
    assert len(loaded_keys) == 1


@pytest.mark.parametrize(("text", "expected"), [("1000000\n", 500_000), ("max\n", None), (str(2**63 - 4096), None)])
def test_the_default_limit_is_half_of_the_lower_of_host_memory_and_cgroup_limit(tmp_path, monkeypatch, text, expected):
    (tmp_path / "memory.max").write_text(text)
    monkeypatch.setattr("zoogate.host_memory._CGROUP_LIMIT_PATHS", (tmp_path / "missing", tmp_path / "memory.max"))
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert model_cache.get_default_memory_limit() == (expected or host_bytes // 2)
