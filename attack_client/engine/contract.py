"""The declaration of an attack, and the input of a black-box attack. The driver counts, tracks and verifies."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from attack_client.engine.norms import Norm, project_to_feasible_set
from attack_client.engine.result import Diagnosis
from attack_client.engine.threat_model import AttackCriterion, QueryResult
from zoogate.access import Access
from zoogate.arrays import Floats
from zoogate.output_policy import OutputPolicy

# Yields candidates, N×C×H×W in [0,1], and receives their result. Shared steps are used with `yield from`.
type Step[Result] = Generator[Floats, QueryResult, Result]


class Fallback(NamedTuple):
    """Returned by an attack that cannot progress. `attack`, a minimum-norm attack, gets its remaining queries."""

    attack: Callable[[Task], Search]


Search = Step[str | Fallback | None]  # A whole score or decision attack, which may return a stop reason.


@dataclass
class RejectionState:
    """Passed to the search that takes over an attack at its first rejected query."""

    rejected_point: Floats
    spent_queries: int  # On reaching `rejected_point`.
    # Set by that search: it has tested the image despite the detector, so a failure is a survival.
    is_conclusive: bool = False


type RejectionFallback = Callable[[Task, RejectionState], Search]  # In a radius search, its `task.eps` is infinite.


class Surrogates(StrEnum):
    NEVER = "never"
    OPTIONAL = "optional"
    REQUIRED = "required"


def _get_default_start_count(settings: Mapping[str, Any]) -> int:
    return 1


@dataclass(frozen=True)
class Attack:
    # search(task, *, settings...). The first line of its docstring is its summary.
    search: Callable[..., Any]
    access: Access
    norms: tuple[str, ...]  # The first is the default.
    # From the settings. For a score or decision attack, the default of --queries; for a gradient attack, the maximum
    # cost of one run, with one draw per gradient.
    queries: Callable[[Mapping[str, Any]], int]
    finds_smallest: bool = False  # Otherwise it needs a radius, and without --eps the driver searches for one.
    targeted: bool = True  # Whether it supports --target.
    surrogates: Surrogates = Surrogates.NEVER
    norms_without_surrogates: tuple[str, ...] = ()  # Those of `norms` under which it cannot use optional surrogates.
    starts: Callable[[Mapping[str, Any]], int] = (
        _get_default_start_count  # A transfer attack makes an example from each.
    )
    images_per_sample: int = 32  # The image-sized arrays that one sample holds at most. It bounds samples in flight.
    # Increment it when the same settings and seed give other results. Rows of two revisions never share a cell.
    # A mapping gives the revision by norm name, and 1 for the other norms.
    revision: int | Mapping[str, int] = 1
    supports_output_policy: bool = False  # For a score attack: whether it works on top-k and rounded scores.
    threat_settings: tuple[str, ...] = ()  # The settings that define the threat model, and so weaken nothing.


class SurrogateGradientRequest(NamedTuple):
    """Yielded in place of candidates. The result is a surrogate's gradient of a weighted sum of its logits."""

    surrogate_index: int
    points: Floats  # 1×C×H×W.
    weights: Floats


@dataclass(frozen=True)
class Task:
    """One image, for a score or decision attack."""

    image: Floats
    norm: Norm
    eps: float  # Infinite where the attack itself is to find the smallest distance.
    criterion: AttackCriterion
    rng: np.random.Generator
    query_budget: int  # The expected number of queries, for schedules.
    max_batch_size: int  # The most candidates to yield at once, which bounds memory.
    iterate_other_images: Callable[[], Iterator[Floats]]  # Of the data; those that likely meet the criterion first.
    clean_logits: Floats  # From the clean check. Empty with label access.
    is_stochastic: bool  # Whether two queries of one image may differ.
    quantization_step: float  # The smallest change of a pixel that a query can carry.
    class_count: int
    surrogate_count: int
    can_query_surrogate: Callable[[int], bool]  # Whether the cap allows another gradient of the surrogate at an index.
    set_stage: Callable[[str], None]  # Names the stage that is credited with examples from now on.
    record_diagnosis: Callable[[Diagnosis], None]
    output_policy: OutputPolicy  # The limits on the victim's scores.
    set_rejection_fallback: Callable[[RejectionFallback], None]  # It replaces the attack at the first rejected query.

    def project(self, point: Floats) -> Floats:
        """Project `point`, C×H×W or a batch, into the ball of radius `eps` around the image, and into [0,1]."""
        return project_to_feasible_set(self.norm, point, self.image, self.eps)

    def step_to_ball_surface(self, direction: Floats) -> Floats:
        """Return the point of the ball with the largest inner product with `direction`, clipped to [0,1]."""
        point: Floats = self.image + self.eps * self.norm.compute_steepest_direction(direction)
        return point.clip(0, 1)

    def clamp_probe_norm(self, length: float) -> float:
        """Return the L2 `length` of a probe, raised for 8-bit queries to at least 0.3 levels per value (RMS).

        Rounding would erase a shorter probe.
        """
        return max(length, 0.3 * self.quantization_step * sqrt(self.image.size))

    def query_surrogate_gradient(self, index: int, point: Floats, weights: Floats) -> Generator[Any, Any, Floats]:
        """Return surrogate `index`'s gradient, C×H×W, of `weights` · logits at `point`. Use it with `yield from`."""
        gradient: Floats = yield SurrogateGradientRequest(index, point[None], weights)
        return gradient
