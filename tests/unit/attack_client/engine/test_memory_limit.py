"""The samples in flight are bounded by bytes."""

import tracemalloc

import numpy as np

from attack_client import run_attack, wrap


def test_peak_memory_of_auto_label_stays_near_an_eighth_of_the_container_limit(monkeypatch, tmp_path):
    rng, limit_bytes = np.random.default_rng(0), 32 * 2**20
    (tmp_path / "memory.max").write_text(f"{8 * limit_bytes}\n")
    monkeypatch.setattr("zoogate.host_memory._CGROUP_LIMIT_PATHS", [tmp_path / "absent", tmp_path / "memory.max"])
    monkeypatch.setenv("ZOOGATE_MAX_WORKERS", "0")
    weights = rng.normal(size=(192, 4)).astype(np.float32)
    gateway = wrap(lambda images: (images[:, :, ::16, ::16].reshape(len(images), -1) - 0.5) @ weights, size=128)
    gateway.model("m")
    np.savez(tmp_path / "data.npz", images=rng.integers(0, 256, (10, 3, 128, 128), dtype=np.uint8))
    options = {"model": "m", "data": tmp_path / "data.npz", "norm": "l2"}
    run_attack(gateway, "auto-label", out=tmp_path / "imports", limit=1, queries=1, **options)
    tracemalloc.start()
    try:
        rows = run_attack(gateway, "auto-label", out=tmp_path / "run", queries=100, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(row["success"] for row in rows)
    assert peak_bytes < 1.5 * limit_bytes
