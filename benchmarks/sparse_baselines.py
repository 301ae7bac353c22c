"""The baselines for L0, L1 and patches: their threat models, their grids, and the settings that tuning selected."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.harness import Harness
from benchmarks.peers.jobs import PeerJob
from benchmarks.tuning import tune_baseline

MODELS = ("keras_cnn", "cnn_a_pgd_linf2")  # A natural and a robust one.
_IMAGE_COUNT = 200


class Baseline(NamedTuple):
    name: str
    recipe: str
    norm: str
    epsilons: tuple[float, float] | None  # For each of `MODELS`. None for a minimum-norm attack.
    grid: dict[str, tuple[Any, ...]]
    selected_values: tuple[tuple[Any, ...], tuple[Any, ...]]  # For each of `MODELS`, in the order of `grid`.
    tuning_image_count: int = 30

    def create_job(self, model: str) -> PeerJob:
        """Return the job of the reported images. Without a radius, they are the correctly classified ones."""
        index = MODELS.index(model)
        epsilons = (self.epsilons[index],) if self.epsilons else ()
        settings = dict(zip(self.grid, self.selected_values[index], strict=True))
        return PeerJob(
            self.recipe, model, self.norm, _IMAGE_COUNT, epsilons, correct_only=not epsilons, settings=settings
        )

    def tune_settings(self, harness: Harness, model: str) -> dict[str, Any]:
        """Run `tune_baseline` on the first correctly classified test images."""
        job = replace(self.create_job(model), image_count=self.tuning_image_count, first_index=0, correct_only=True)
        return tune_baseline(harness, job, self.grid)


SIGMA_ZERO = Baseline(
    "σ-zero",
    "sigma_zero",
    "l0",
    None,
    {"rate": (1, 0.5, 2), "threshold": (0.3, 0.6), "steps": (300, 100, 1000)},
    ((1, 0.3, 1000), (1, 0.3, 1000)),
)
POINTWISE = Baseline("Pointwise", "pointwise", "l0", None, {"noise_steps": (1000, 200)}, ((1000,), (200,)), 20)
AUTOATTACK = Baseline("AutoAttack", "autoattack", "l1", (3, 6), {}, ((), ()))
L1_APGD = Baseline(
    "AutoAttack's APGD",
    "l1_apgd",
    "l1",
    AUTOATTACK.epsilons,
    {"runs": (5, 2, 1), "steps": (100, 50)},
    ((1, 50), (2, 50)),
)
L0_SPARSE_RS = Baseline(
    "Sparse-RS", "sparse_rs", "l0", (3, 6), {"queries": (2000,), "alpha": (0.3, 1.6)}, ((2000, 1.6), (2000, 1.6))
)
L1_SQUARE = Baseline(
    "AutoAttack's Square",
    "l1_square",
    "l1",
    (8, 16),
    {"queries": (1000,), "area": (0.8, 0.1)},
    ((1000, 0.8), (1000, 0.1)),
    20,
)
ART_PATCH = Baseline(
    "ART",
    "art_patch",
    "patch",
    (2, 4),
    {"rate": (0.25, 0.5), "optimizer": ("pgd", "Adam"), "steps": (10, 5, 20), "stride": (4, 2)},
    ((0.25, "Adam", 20, 2), (0.25, "Adam", 20, 4)),
    40,
)
PATCH_SPARSE_RS = Baseline(
    "Sparse-RS",
    "sparse_rs",
    "patch",
    ART_PATCH.epsilons,
    {"queries": (1000,), "alpha": (0.4, 1), "location_period": (4, 2)},
    ((1000, 0.4, 4), (1000, 0.4, 4)),
)
TUNED_BASELINES = (SIGMA_ZERO, L1_APGD, L0_SPARSE_RS, L1_SQUARE, POINTWISE, ART_PATCH, PATCH_SPARSE_RS)
