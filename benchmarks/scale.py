"""How a study's time and memory scale with its image count and its worker count."""

from pathlib import Path
from tempfile import mkdtemp

from benchmarks.harness import Harness, measure_command, print_header, print_row
from benchmarks.peers.jobs import get_cifar10_test_path

_MODELS = ("cnn_a_pgd_linf2", "convex_small_linf2")
_SUITE = """
threats = [{ norm = "linf", eps = "2/255" }]
attacks = [{ name = "pgd", steps = 10 }, { name = "square", queries = 20 }]
"""


def measure_image_scaling(harness: Harness, row_filter: str) -> None:
    """Print the time and the client's peak memory of one study, on 800 and on 8,000 images."""
    print_header("images", "seconds", "minus the time of 10 images", "client's peak memory")
    _measure_study(harness, "--limit=10")  # Warm-up: the server loads its models.
    fixed_seconds, _ = _measure_study(harness, "--limit=10")
    for image_count in (800, 8000):
        seconds, megabytes = _measure_study(harness, f"--limit={image_count}")
        print_row(f"{image_count:,}", f"{seconds:.1f}", f"{seconds - fixed_seconds:.1f}", f"{megabytes:.0f} MB")


def measure_worker_scaling(harness: Harness, row_filter: str) -> None:
    """Print the time of one study on 2,000 images, with one worker and with two."""
    print_header("workers", "seconds")
    for worker_count in (1, 2):
        seconds, _ = _measure_study(harness, "--limit=2000", f"--workers={worker_count}")
        print_row(worker_count, f"{seconds:.1f}")


def _measure_study(harness: Harness, *options: str) -> tuple[float, float]:
    """Return the seconds and the peak resident megabytes of `attack-client bench` with `options`."""
    directory = Path(mkdtemp(dir=harness.directory))
    suite_path = directory / "suite.toml"
    suite_path.write_text(f"models = {list(map(harness.serve_model, _MODELS))}{_SUITE}")
    arguments = ["bench", str(suite_path), f"--data={get_cifar10_test_path()}", f"--out={directory}/out", *options]
    return measure_command("attack-client", *arguments)
