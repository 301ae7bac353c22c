"""The adversarial points of a gradient batch, which stay on the device until a sample's tracker needs them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from attack_client.engine.candidates import Candidate
from attack_client.engine.devices import select_rows
from attack_client.engine.sample_state import SampleState
from zoogate.arrays import Columns, Floats, Ints

_MAX_ROWS_PER_SAMPLE = 4


class CandidateRows(NamedTuple):
    positions: Ints  # Of each row's sample in the batch.
    losses: Floats
    queries: Ints
    stages: Columns
    pixels: Tensor


class CandidateLog:
    """Holds a batch's adversarial points on the device, and passes them to the samples' trackers on demand."""

    def __init__(self, samples: Sequence[SampleState], is_minimum_norm: bool) -> None:
        """Start an empty log for `samples`, with each one's distance limit taken from its tracker."""
        self._samples, self._is_minimum_norm = samples, is_minimum_norm
        self._entries: list[tuple[CandidateRows, Floats]] = []
        self._row_count = 0
        self.max_distances = np.array([sample.candidates.max_distance for sample in samples])
        self.has_candidates = np.zeros(len(samples), bool)

    def add_rows(self, rows: CandidateRows, distances: Floats) -> None:
        """Keep the rows that a tracker would: those inside the ball, or each sample's new nearest.

        It updates `has_candidates` and `max_distances`, and flushes a full log to the trackers.
        """
        if self._is_minimum_norm:
            closer = np.flatnonzero(distances < self.max_distances[rows.positions])
            closer = closer[np.argsort(distances[closer], kind="stable")]
            selected = np.sort(closer[np.unique(rows.positions[closer], return_index=True)[1]])
            self.max_distances[rows.positions[selected]] = distances[selected]
        else:
            selected = np.flatnonzero(distances <= self.max_distances[rows.positions])
        if not selected.size:
            return
        positions, losses = rows.positions[selected], rows.losses[selected]
        queries, stages = rows.queries[selected], rows.stages[selected]
        pixels = select_rows(rows.pixels, selected)
        self._entries.append((CandidateRows(positions, losses, queries, stages, pixels), distances[selected]))
        self.has_candidates[positions] = True
        self._row_count += len(selected)
        if self._row_count > _MAX_ROWS_PER_SAMPLE * len(self._samples):
            self.flush_to_trackers()

    def flush_to_trackers(self) -> Ints:
        """Copy the rows to the host and into their samples' trackers. Return the positions of those samples."""
        entries, self._entries, self._row_count = self._entries, [], 0
        for rows, distances in entries:
            columns = (rows.positions, distances, rows.losses, rows.queries, rows.stages)
            for pixels, position, distance, loss, queries, stage in zip(
                rows.pixels.numpy(force=True), *(column.tolist() for column in columns), strict=True
            ):
                self._samples[position].candidates.add_candidate(Candidate(pixels, distance, queries, stage), loss)
        return np.unique(np.concatenate([rows.positions for rows, _ in entries])) if entries else np.empty(0, np.int64)
