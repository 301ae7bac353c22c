"""The stored results of one run, or of one cell of a study."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod, sqrt
from typing import NamedTuple, Self

import numpy as np

from attack_client.analysis.access_levels import AccessLevel
from attack_client.analysis.attack_strength import AttackWeaknesses, find_weaknesses
from attack_client.analysis.columns import group_by, is_within_eps, merge_masks, resize_column, round_eps
from attack_client.analysis.row_columns import RowColumns, build_row_columns
from attack_client.engine.norms import NORMS, TransformNorm
from attack_client.engine.result import INCONCLUSIVE_STOPS, StopReason
from attack_client.storage.directories import RunDirectory
from attack_client.storage.manifest import JobKind, RunIdentity, RunManifest
from attack_client.storage.rows import SampleRow
from zoogate.arrays import Bools, Columns


class NamedTarget(str):
    """A target class's index, with its name for display. It compares as the index, so that a name splits no group."""

    name: str

    def __new__(cls, index: str, name: str = "") -> Self:
        """Return the class `index` as a string whose `name` attribute is the class's name."""
        target = super().__new__(cls, index)
        target.name = name
        return target


def get_class_name(index: int | None, class_names: Mapping[int, str]) -> str:
    """Return the name of class `index` up to its first comma; "" if `index` is None or has no name but its number."""
    name = "" if index is None else class_names.get(index, "").split(",")[0]
    return "" if name == str(index) else name


def attach_target_name(target: str | None, class_names: Mapping[int, str]) -> str | None:
    """Return `target` as a NamedTarget if it is the index of a named class, and otherwise (None too) unchanged."""
    if target is None or not target.isdecimal():
        return target
    name = get_class_name(int(target), class_names)
    return NamedTarget(target, name) if name else target


class ThreatKey(NamedTuple):
    """A threat model without its eps, on one dataset. Runs with equal keys are comparable image by image."""

    dataset_label: str
    norm: str
    normalised: bool
    target: str | None
    kappa: float
    pixels: str
    variant: str = ""  # Such as the largest translation of `spatial`.
    mask: str = ""


@dataclass(eq=False)
class RunResults:
    """A run's manifest and rows. Each mask has one element for each image.

    An image is "completed" once its attack has ended, even inconclusively, although its status is then `unfinished`.
    """

    directory: RunDirectory
    manifest: RunManifest
    rows: RowColumns
    revision: int
    # These identify the run within a ResultSet. `assign_labels` extends them where they are ambiguous.
    model_label: str
    attack_label: str
    dataset_label: str = ""

    @property
    def identity(self) -> RunIdentity:
        return self.manifest.identity

    @property
    def norm(self) -> str:
        """The name of the threat model's norm, such as "linf"; empty for a run that only classifies clean images."""
        return self.identity.norm or ""

    @property
    def image_count(self) -> int:
        """The number of images that the run selected, including those that it has not reached."""
        return len(self.rows.completed)

    @property
    def input_size(self) -> int:
        """The number of values in one image: C × H × W."""
        return prod(self.manifest.shape)

    @cached_property
    def distance_unit(self) -> float:
        """The divisor of stored distances: √(C × H × W) for a normalised threat model, and otherwise 1."""
        return sqrt(self.input_size) if self.identity.normalised else 1

    @cached_property
    def eps(self) -> float | None:
        """The perturbation budget in `distance_unit`s, or None for a minimum-norm run."""
        if self.identity.eps is None:
            return None
        return round_eps(self.identity.eps / self.distance_unit)

    @property
    def distances(self) -> Columns:
        """Each image's distance in `distance_unit`s; infinite without an adversarial example."""
        return np.asarray(self.rows.distance / self.distance_unit)

    @property
    def surrogate_label(self) -> str | None:
        """The surrogates' names joined by "and", or None without any."""
        return " and ".join(self.identity.surrogate_names) or None

    @property
    def is_transfer(self) -> bool:
        """Whether a gradient attack ran on surrogates. A black-box attack that surrogates only guide is not one."""
        return self.manifest.traits.is_transfer

    @property
    def uses_transforms(self) -> bool:
        """Whether the threat model is a finite set of transforms, on which more access gives no stronger attack."""
        return isinstance(NORMS.get(self.norm), TransformNorm)

    @property
    def is_external(self) -> bool:
        """Whether another tool made the adversarial examples. Its query counts are unknown."""
        return self.manifest.traits.is_external

    @cached_property
    def access_level(self) -> AccessLevel:
        """The access that the attack used, which may be less than the key permits.

        A run that is not an attack, or whose surrogate is the victim itself, counts as gradient access.
        """
        surrogate_fingerprints = [surrogate.fingerprint for surrogate in self.identity.surrogates]
        if self.manifest.kind != JobKind.ATTACK or self.identity.fingerprint in surrogate_fingerprints:
            return AccessLevel.GRADIENT
        if surrogate_fingerprints and self.is_transfer:
            return AccessLevel.TRANSFER
        level = AccessLevel(str(self.manifest.traits.access))
        if surrogate_fingerprints:
            return AccessLevel.GUIDED_LABEL if level == AccessLevel.LABEL else AccessLevel.GUIDED
        return level

    @property
    def threat(self) -> ThreatKey:
        """The run's threat model without its eps, as the key by which runs are merged and compared."""
        identity = self.identity
        # A transfer attack's kappa applies to the surrogate, so it is a setting and no part of the threat model.
        kappa = 0 if self.is_transfer else identity.kappa
        return ThreatKey(
            self.dataset_label,
            self.norm,
            identity.normalised,
            attach_target_name(identity.target, self.manifest.class_names),
            kappa,
            identity.pixels,
            identity.variant,
            identity.mask,
        )

    @cached_property
    def weaknesses(self) -> AttackWeaknesses:
        """The reasons why surviving this attack would be no evidence of robustness."""
        reached_query_cap = bool(self.rows.stop.match_values(StopReason.CAP).any())
        return find_weaknesses(self.manifest, self.access_level, reached_query_cap)

    @property
    def is_complete(self) -> bool:
        """Whether the attack has ended on every image. An inconclusive image counts as ended."""
        return bool(self.rows.completed.all())

    @cached_property
    def rejected_mask(self) -> Bools:
        """The images on which a query detector stopped the attack."""
        return self.rows.stop.match_values(StopReason.REFUSED)

    @property
    def pending_mask(self) -> Bools:
        """The images that resuming the run would attack."""
        return ~self.rows.completed & ~self.rejected_mask

    @cached_property
    def correct_mask(self) -> Bools:
        """The completed images that the model classifies correctly without an attack."""
        return self.rows.completed & self.rows.clean_correct

    @cached_property
    def has_example_mask(self) -> Bools:
        """The correctly classified images with a verified example, even if a detector or the budget stopped them."""
        return np.asarray(self.rows.clean_correct & np.isfinite(self.rows.distance))

    @cached_property
    def evaluated_mask(self) -> Bools:
        """The denominator of the run's accuracies: the completed images whose label is not their target.

        It is empty if a detector stopped any image, because the completed images are then the easy ones.
        """
        if self.rejected_mask.any():
            return np.zeros(self.image_count, bool)
        return self.rows.completed & ~self.rows.stop.match_values(StopReason.IS_TARGET)

    @cached_property
    def attacked_mask(self) -> Bools:
        """The images of `evaluated_mask` that are classified correctly. Each is broken, survived or inconclusive."""
        return self.evaluated_mask & self.correct_mask

    @cached_property
    def broken_mask(self) -> Bools:
        """The attacked images that have a verified adversarial example."""
        return np.asarray(self.attacked_mask & np.isfinite(self.rows.distance))

    @cached_property
    def inconclusive_mask(self) -> Bools:
        """The attacked, unbroken images that the attack could not test, such as for a zero gradient."""
        return self.attacked_mask & ~self.broken_mask & self.rows.stop.match_values(*INCONCLUSIVE_STOPS)

    @cached_property
    def conclusive_mask(self) -> Bools:
        """The images that are broken or survived."""
        return self.attacked_mask & ~self.inconclusive_mask

    @cached_property
    def survived_mask(self) -> Bools:
        """The images that the attack tested conclusively, and did not break."""
        return self.conclusive_mask & ~self.broken_mask

    def applies_at(self, eps: float | None) -> bool:
        """Return whether the run has exactly this `eps`, or is minimum-norm. Only the latter applies at None."""
        return self.eps is None or self.eps == eps

    def compute_queries_to_success(self, eps: float) -> Columns:
        """Return for each image the number of queries until its first example within `eps`; infinite without one."""
        if eps == self.eps:
            return self.rows.best_example_query

        def find_first_success(row: SampleRow) -> float:
            """Return the query at which the row's distance first came within `eps`; infinite if it never did."""
            successes = is_within_eps(np.array(row.trace_distances) / self.distance_unit, eps)
            return row.trace_queries[successes.argmax()] if successes.any() else inf

        return np.fromiter(map(find_first_success, self.directory.read_rows()), float, self.image_count)


def load_run_results(directory: RunDirectory) -> RunResults:
    """Load the run in `directory`, with labels that are just the names of its model and its attack."""
    manifest = directory.read_manifest()
    rows = build_row_columns(directory.read_rows(), manifest.image_count)
    if manifest.is_labelled:
        manifest = manifest.model_copy(update={"labels": ()})  # `rows.label` has them, in less memory.
    identity = manifest.identity
    return RunResults(directory, manifest, rows, directory.read_revision(), identity.model, identity.attack)


def compute_min_distances(runs: Iterable[RunResults], image_count: int) -> Columns:
    """Return each of the first `image_count` images' smallest distance in `runs`; infinite without an example."""
    distances = np.full(image_count, inf)
    for run in runs:
        np.minimum(distances, resize_column(run.distances, image_count, inf), out=distances)
    return distances


def compute_common_correct_mask(runs: Sequence[RunResults]) -> Bools:
    """Return the mask of the images that every model of `runs` classifies correctly in at least one of its runs.

    It is only as long as the image count of the model with the fewest images.
    """
    masks = []
    for model_runs in group_by(runs, lambda run: run.model_label).values():
        image_count = max(run.image_count for run in model_runs)
        masks.append(merge_masks((run.correct_mask for run in model_runs), image_count))
    common_count = min(map(len, masks))
    return np.asarray(np.all([mask[:common_count] for mask in masks], axis=0))
