"""The common corruptions of Hendrycks and Dietterich (2019): read from their published files, or generated."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zoogate.arrays import Floats

MAX_SEVERITY = 5
GENERATED_SOURCE = "generated"
# The kinds over which leaderboards average. The published files have four more, for validation.
BENCHMARK_KINDS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
)
VALIDATION_KINDS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")


class CorruptionSource(NamedTuple):
    """The corrupted versions of one dataset's images, as a model's inputs."""

    name: str  # `GENERATED_SOURCE`, or the published layout.
    kinds: tuple[str, ...]  # Those that are available.
    default_kinds: tuple[str, ...]
    read_image: Callable[[int, Floats, str, int], Floats]  # From a sample, its clean image, a kind and a severity.
    # For files: checks that they have the kinds and severities of so many samples, and returns a hash of a few.
    compute_digest: Callable[[Sequence[str], Sequence[int], int], str] | None = None


def format_corruption_name(kind: str, severity: int) -> str:
    """Return the name that results store, such as "fog:3"."""
    return f"{kind}:{severity}"
