"""`spatial` against ART's SpatialTransformation, on the same grid."""

import json
import subprocess
from hashlib import sha256
from pathlib import Path

import numpy as np

from benchmarks.harness import Harness, matches_filter, print_header, print_row
from benchmarks.paired_results import COLUMNS, ImageResults, format_comparison
from benchmarks.peers.jobs import PEERS_PYTHON, ROOT, get_cache_directory, get_cifar10_test_path, get_served_graph_path
from benchmarks.sparse_baselines import MODELS

_IMAGE_COUNT = 200
_GRID_SIZE = 31 * 7 * 7


def compare_spatial(harness: Harness, row_filter: str) -> None:
    """Print two rows for each model. ART queries the whole grid, and the second row counts as if it stopped early."""
    print_header("model", "baseline", *COLUMNS)
    with np.load(get_cifar10_test_path()) as arrays:
        data_path = harness.save_dataset(arrays["images"][:_IMAGE_COUNT], arrays["labels"][:_IMAGE_COUNT])
    for model in MODELS:
        if not matches_filter(model, row_filter):
            continue
        rows = harness.run_attack("spatial", harness.serve_model(model), data_path)
        statuses, queries = map(np.array, zip(*_run_art(model, data_path), strict=True))
        sizes = np.where(statuses == "survived", np.inf, 0)
        for name, peer_queries in (("ART", np.full_like(queries, _GRID_SIZE)), ("ART, to its first success", queries)):
            print_row(f"`{model}`", name, *format_comparison(rows, ImageResults(sizes, peer_queries), has_radius=True))


def _run_art(model: str, data_path: Path) -> list[tuple[str, int]]:
    """Return each image's status and queries. They are cached by the model, the peer's script and its version."""
    graph_path = get_served_graph_path(model)
    sources = (graph_path, ROOT / "benchmarks/peers/spatial.py", ROOT / "benchmarks/peers/requirements.txt")
    digest = sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    results_path = get_cache_directory() / f"art-spatial-{model}-{digest[:16]}.json"
    arguments = map(str, (graph_path, data_path, results_path))
    subprocess.run([PEERS_PYTHON, "-Wignore", "-m", "benchmarks.peers.spatial", *arguments], cwd=ROOT, check=True)
    return [(status, query_count) for status, query_count in json.loads(results_path.read_text())][:_IMAGE_COUNT]
