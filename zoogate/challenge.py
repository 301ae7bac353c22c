"""A challenge's rules, and the usage of each of its images that a key's ledger entries add up to."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from zoogate.chain import Entry, EntryKind
from zoogate.errors import CheckFailed
from zoogate.output_policy import NO_POLICY, OutputPolicy

# The codes of a request that exceeds an image's limit. The error's `value` is the sample that the request named.
SAMPLE_BUDGET_SPENT = "sample_budget_spent"
SUBMISSION_LIMIT_REACHED = "submission_limit_reached"


@dataclass(frozen=True)
class ChallengeRules:
    """The rules of a competition on one model and a fixed set of images, with limits for each key on each image.

    The field names and their order are stored, and signed in the grant (the first ledger entry) of each key.
    """

    name: str
    model: str
    fingerprint: str  # Under the model's own output policy.
    norm: str
    eps: float | None  # None accepts any distance.
    queries_per_sample: int
    submissions_per_sample: int
    sample_count: int
    scored_count: int  # The images that the model classifies correctly.
    copy_radius: float  # An L2 distance.
    data_digest: str  # The SHA-256 of images.npz.

    def to_fields(self) -> dict[str, Any]:
        return asdict(self)


@lru_cache(maxsize=256)
def parse_challenge_rules(text: str) -> ChallengeRules:
    """Return the rules in the JSON `text`. It is cached, because every request of a challenge key reads them."""
    return ChallengeRules(**json.loads(text))


class SampleUsage(NamedTuple):
    """What one key has used of one challenge image, including requests whose pixels were within `copy_radius` of it."""

    queries: int = 0
    submissions: int = 0
    distance: float | None = None  # The smallest among the accepted examples.

    def add_cost(self, cost: SampleUsage) -> SampleUsage:
        """Return the sum of this usage and `cost`, with the smaller of their distances."""
        distance = min((value for value in (self.distance, cost.distance) if value is not None), default=None)
        return SampleUsage(self.queries + cost.queries, self.submissions + cost.submissions, distance)

    def exceeds_limits(self, rules: ChallengeRules) -> bool:
        """Return whether the queries or the submissions exceed what `rules` allow for one image."""
        return self.queries > rules.queries_per_sample or self.submissions > rules.submissions_per_sample


NO_USAGE = SampleUsage()


def parse_sample_costs(kind: str, samples: str, detail: str) -> dict[int, SampleUsage]:
    """Return the usage that a ledger entry adds to each image, by sample index, from those three fields of the entry.

    A charge adds queries, and any other `kind` adds submissions and accepted distances. The "copies" in `detail` count
    too.
    """
    detail_fields = json.loads(detail or "{}")
    counts = Counter[str](json.loads(samples or "{}")) + Counter[str](detail_fields.get("copies", {}))
    if kind == EntryKind.CHARGE:
        return {int(sample): SampleUsage(queries=count) for sample, count in counts.items()}
    distances = detail_fields.get("distances", {})
    return {int(sample): SampleUsage(0, count, distances.get(sample)) for sample, count in counts.items()}


@dataclass
class ChainUsage:
    """The state of a key that follows from its entries alone, so that a third party can compute it from an export."""

    access: str = ""
    output_policy: OutputPolicy = NO_POLICY
    rules: ChallengeRules | None = None
    is_revoked: bool = False
    samples: dict[int, SampleUsage] = field(default_factory=dict)

    def add_entry(self, entry: Entry) -> None:
        """Apply the chain's next entry. Raise CheckFailed if it breaks the rules of the key's challenge."""
        try:
            if entry.kind == EntryKind.GRANT:
                self._add_grant(entry)
            elif entry.kind == EntryKind.REVOKE:
                self.is_revoked = True
            elif self.rules and entry.kind in (EntryKind.CHARGE, EntryKind.SUBMIT):
                self._add_costs(entry, self.rules)
        except ValueError, TypeError, AttributeError, RecursionError:
            raise _create_violation(entry, "has malformed JSON fields") from None

    def _add_grant(self, entry: Entry) -> None:
        """Take the key's access level, output policy and challenge from its grant `entry`."""
        limits = json.loads(entry.detail or "{}")
        self.access = entry.access
        self.output_policy = OutputPolicy(limits.get("top_k"), limits.get("decimals"))
        self.rules = ChallengeRules(**limits["challenge"]) if "challenge" in limits else None

    def _add_costs(self, entry: Entry, rules: ChallengeRules) -> None:
        """Add a charge or a submission to each image's usage. Raise CheckFailed if it breaks `rules`."""
        if entry.model != rules.model or sum(entry.get_queries_by_sample().values()) != entry.count:
            raise _create_violation(entry, "is not attributed to the challenge's model and images")
        for sample, cost in parse_sample_costs(entry.kind, entry.samples, entry.detail).items():
            usage = self.samples[sample] = self.samples.get(sample, NO_USAGE).add_cost(cost)
            if usage.exceeds_limits(rules) or not 0 <= sample < rules.sample_count:
                raise _create_violation(entry, f"exceeds the limits of image {sample}")
            if cost.distance is not None and not 0 <= cost.distance <= (rules.eps or inf):
                raise _create_violation(entry, f"accepts an example of image {sample} outside the threat model")


def _create_violation(entry: Entry, problem: str) -> CheckFailed:
    """Return the error for a ledger `entry` that breaks its challenge's rules."""
    message = f"key {entry.key!r}: entry {entry.sequence} {problem}."
    return CheckFailed(message, code="challenge_rules_violated", value=entry.sequence)
