"""The baseline, models and perturbation budgets with which each attack is compared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from benchmarks.peers.jobs import PeerJob

NATURAL_MODEL, ROBUST_MODEL = "resnet20_natural", "resnet2b_pgd_linf2"
# Small enough that some images survive a gradient attack.
_WHITE_BOX_EPSILONS = {NATURAL_MODEL: {"linf": 1 / 255, "l2": 0.15}, ROBUST_MODEL: {"linf": 4 / 255, "l2": 0.5}}
_BLACK_BOX_EPSILONS = {NATURAL_MODEL: {"linf": 8 / 255, "l2": 0.5}, ROBUST_MODEL: {"linf": 8 / 255, "l2": 1.0}}
_SURROGATES_BY_VICTIM = {"resnet56_natural": NATURAL_MODEL, ROBUST_MODEL: "cnn_a_pgd_linf2"}
# The query count of a random search has such a variance that 40 images give a confidence interval of ±50%.
_SQUARE_IMAGE_COUNTS = {NATURAL_MODEL: {"linf": 400, "l2": 120}, ROBUST_MODEL: {"linf": 120, "l2": 40}}
_MIN_GRID_EPSILONS = {NATURAL_MODEL: 0.25 / 255, "resnet56_natural": 1 / 255, ROBUST_MODEL: 1 / 255}  # For L∞.
_L2_GRID_SCALE = 32


@dataclass(frozen=True)
class Comparison:
    attack: str
    baseline_name: str
    job: PeerJob  # Its model, norm, images, budgets and surrogate apply to both sides.
    settings: Mapping[str, int | str] = field(default_factory=dict)


def list_gradient_comparisons() -> Iterator[Comparison]:
    """Yield each white-box attack with its baseline, on the natural and on the robust model."""
    libraries = {"bim": "Foolbox", "mim": "Foolbox", "pgd": "Foolbox", "apgd": "torchattacks"}
    for model, epsilons in _WHITE_BOX_EPSILONS.items():
        for norm, eps in epsilons.items():
            grid = _build_epsilon_grid(model, norm, count=16, ratio=1.3)
            yield Comparison("fgsm", "Foolbox", PeerJob("fgsm", model, norm, 200, grid))
            for attack, library in libraries.items():
                yield Comparison(attack, library, PeerJob(attack, model, norm, 200, (eps,)))
            yield Comparison("deepfool", "Foolbox", PeerJob("deepfool", model, norm, 200))
        for recipe, loss in (("apgd_dlr", "dlr"), ("apgd_targeted", "targeted-dlr")):
            job = PeerJob(recipe, model, "linf", 200, (epsilons["linf"],))
            yield Comparison("apgd", "torchattacks", job, {"loss": loss})
        yield Comparison("cw", "adversarial-library", PeerJob("cw", model, "l2", 200), {"rounds": 6})
        yield Comparison("ead", "Foolbox", PeerJob("ead", model, "l1", 200), {"rounds": 6})
        for norm in ("linf", "l2", "l1"):
            yield Comparison("fmn", "adversarial-library", PeerJob("fmn", model, norm, 200))


def list_transfer_comparisons() -> Iterator[Comparison]:
    """Yield each transfer attack with its baseline, for each pair of victim and surrogate."""
    libraries = {"fgsm": "Foolbox", "bim": "Foolbox", "mim": "Foolbox", "dim": "torchattacks", "ti": "torchattacks"}
    for model, surrogate in _SURROGATES_BY_VICTIM.items():
        grid = _build_epsilon_grid(model, "linf", count=6, ratio=1.8)
        for attack, library in libraries.items():
            yield Comparison(attack, library, PeerJob(attack, model, "linf", 200, grid, surrogate=surrogate))


def list_query_comparisons() -> Iterator[Comparison]:
    """Yield each black-box attack with its baseline, on the natural and on the robust model.

    If no library implements an attack, its baseline is the most similar attack, which `baseline_name` names.
    """
    for model, epsilons in _BLACK_BOX_EPSILONS.items():
        for norm, eps in epsilons.items():
            square = PeerJob("square", model, norm, _SQUARE_IMAGE_COUNTS[model][norm], (eps,), max_queries=5000)
            yield Comparison("square", "torchattacks", square)
            hopskipjump = PeerJob("hopskipjump", model, norm, 40, max_queries=2000)
            yield Comparison("hopskipjump", "Foolbox", hopskipjump)
            yield Comparison("rays" if norm == "linf" else "cgba", "Foolbox HopSkipJump", hopskipjump)
        spsa = PeerJob("spsa", model, "linf", 40, (epsilons["linf"],), max_queries=5000)
        yield Comparison("spsa", "torchattacks", spsa)
        yield Comparison("nes", "torchattacks SPSA", spsa)
        yield Comparison("nattack", "torchattacks SPSA", spsa)
        yield Comparison("zoo", "ART", PeerJob("zoo", model, "l2", 40, max_queries=10_000))
        boundary = PeerJob("boundary", model, "l2", 40, max_queries=2000)
        yield Comparison("boundary", "Foolbox", boundary)
        yield Comparison("evolutionary", "Foolbox Boundary", boundary)


def _build_epsilon_grid(model: str, norm: str, count: int, ratio: float) -> tuple[float, ...]:
    """Return `count` perturbation budgets in a geometric progression."""
    min_eps = _MIN_GRID_EPSILONS[model] * (1 if norm == "linf" else _L2_GRID_SCALE)
    return tuple(min_eps * ratio**step for step in range(count))
