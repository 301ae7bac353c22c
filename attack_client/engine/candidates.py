"""The adversarial points that an attack has found for one image, and the order in which they are verified."""

from math import inf
from typing import NamedTuple, Protocol

import numpy as np

from attack_client.engine.norms import add_tolerance
from zoogate.arrays import Floats

MAX_VERIFICATIONS = 8
_MAX_HISTORY_LENGTH = 16


class Candidate(NamedTuple):
    """A point that the attack found adversarial. It becomes an example only if a verification passes."""

    pixels: Floats
    distance: float
    queries: int  # Spent when it was found.
    stage: str


class CandidateTracker(Protocol):
    """Keeps the candidates of one image, and selects which to verify and when."""

    @property
    def max_distance(self) -> float:
        """A candidate that is farther than this would be ignored."""

    def add_candidate(self, candidate: Candidate, loss: float) -> None:
        """Consider `candidate`, whose margin is `loss`. Its pixels may be a view: they are copied if it is kept."""

    def get_next_candidate(self, verification_count: int, attack_ended: bool) -> Candidate | None:
        """Return the candidate to verify after `verification_count` earlier verifications, or None if none is due."""

    def request_verification(self) -> None:
        """Make the current candidate due now. A stage has ended, and it should not wait for the next stage's."""

    def record_verification(self, passed: bool) -> None:
        """Record the verdict on the last candidate from `get_next_candidate`."""


class FixedEpsilonTracker:
    """With a fixed radius, any example suffices, so the first candidate is verified at once.

    After a failed verification, which a stochastic model or reduced precision causes, the attack must find three times
    as many candidates for the next one. The last verification is kept for the end.
    """

    def __init__(self, eps: float) -> None:
        """Start without a candidate. One counts if its distance is within `eps`, plus the rounding tolerance."""
        self.max_distance: float = add_tolerance(eps)
        self._best: Candidate | None = None
        self._best_loss, self._candidate_count, self._has_passed = -inf, 0, False

    def add_candidate(self, candidate: Candidate, loss: float) -> None:
        """Count `candidate` if it is inside the ball, and keep it if its `loss` is the highest so far."""
        if candidate.distance <= self.max_distance:
            self._candidate_count += 1
            if loss >= self._best_loss:
                self._best, self._best_loss = candidate._replace(pixels=candidate.pixels.copy()), loss

    def get_next_candidate(self, verification_count: int, attack_ended: bool) -> Candidate | None:
        """Return the best candidate if the attack has ended, or has found 3 ** `verification_count` since the last one.

        Return None otherwise, without a candidate, and once one has passed. The last of the MAX_VERIFICATIONS is due
        only when the attack has ended.
        """
        if self._best is None or self._has_passed:
            return None
        is_due = verification_count < MAX_VERIFICATIONS - 1 and self._candidate_count >= 3**verification_count
        return self._best if attack_ended or is_due else None

    def request_verification(self) -> None:
        """Make the best candidate so far, if there is one, due for verification now."""
        self._candidate_count = 3**MAX_VERIFICATIONS if self._best else 0

    def record_verification(self, passed: bool) -> None:
        """Discard the candidate that was verified, and restart the count. Once one has passed, no other becomes due."""
        self._best, self._best_loss, self._candidate_count, self._has_passed = None, -inf, 0, passed


class MinimumNormTracker:
    """Without a radius, the nearest candidate is verified when the attack has ended.

    It lies on the boundary, where rounding or a random draw can fail it. So a history of earlier, farther candidates is
    kept, and the remaining verifications bisect that. If all of it fails, they extrapolate along the same line.
    """

    def __init__(self, image: Floats) -> None:
        """Start without a candidate: `pixels` is the clean `image`, and `distance` is infinite."""
        self._image = image
        self._history: list[Candidate] = []  # Farthest first. Verifications cut it down to those still in question.
        self._candidate_index, self._extrapolation_count, self._has_passed = 0, 0, False
        self.pixels, self.distance = image, inf
        self.trace: list[tuple[int, float]] = []

    @property
    def max_distance(self) -> float:
        """The distance of the nearest candidate so far, or infinity. Only a nearer one is kept."""
        return self.distance

    def add_candidate(self, candidate: Candidate, loss: float) -> None:
        """If `candidate` is the nearest so far, add it to the trace and to the history, which is then thinned.

        It also becomes `pixels` and `distance`.
        """
        if not candidate.distance < self.distance:
            return
        self.pixels, self.distance = candidate.pixels.copy(), candidate.distance
        self.trace.append((candidate.queries, self.distance))
        history = self._history
        history.append(Candidate(self.pixels, self.distance, candidate.queries, candidate.stage))
        if len(history) > _MAX_HISTORY_LENGTH:  # Drop the one whose neighbours are closest together.
            indices = range(1, _MAX_HISTORY_LENGTH)
            del history[max(indices, key=lambda index: history[index + 1].distance / history[index - 1].distance)]

    def get_next_candidate(self, verification_count: int, attack_ended: bool) -> Candidate | None:
        """Once the attack has ended, return a candidate of the history, and remember it for `record_verification`.

        The first two are the nearest, and later ones the middle; from the fifth, the farthest until one has passed.
        Return None during the attack, with an empty history, and after MAX_VERIFICATIONS.
        """
        if not (attack_ended and self._history and verification_count < MAX_VERIFICATIONS):
            return None
        if verification_count < 2:
            self._candidate_index = len(self._history) - 1
        elif not self._has_passed and verification_count >= MAX_VERIFICATIONS // 2:
            self._candidate_index = 0
        else:
            self._candidate_index = len(self._history) // 2
        return self._history[self._candidate_index]

    def request_verification(self) -> None:
        """Do nothing: without a radius, candidates are verified only when the attack has ended."""
        pass

    def record_verification(self, passed: bool) -> None:
        """Keep only the nearer part of the history after a pass, and the farther part after a failure.

        If the nearest candidate fails, or none is left and none has passed, larger perturbations are added to it.
        """
        candidate, index = self._history[self._candidate_index], self._candidate_index
        self._has_passed = self._has_passed or passed
        self._history = self._history[index + 1 :] if passed else self._history[:index]
        if (
            not passed and candidate.distance == self.distance
        ):  # If rounding failed it, a slightly larger perturbation passes.
            self._history.append(self._extrapolate_candidate(candidate, 1.002))
        elif not (self._has_passed or self._history) and self._extrapolation_count < MAX_VERIFICATIONS:
            self._history = [self._extrapolate_candidate(candidate, 2), self._extrapolate_candidate(candidate, 1.25)]
            self._extrapolation_count += 1

    def _extrapolate_candidate(self, candidate: Candidate, factor: float) -> Candidate:
        """Return `candidate` with its perturbation multiplied by `factor`, clipped to [0,1]."""
        pixels = (self._image + factor * (candidate.pixels - self._image)).clip(0, 1)
        return candidate._replace(pixels=pixels, distance=np.nextafter(factor * candidate.distance, inf))
