"""A key's state at a gateway: its limits, its latest signed receipt, its challenge, and its ledger entries."""

from collections.abc import Iterator
from threading import Lock

from attack_client.remote.backends.gateway.channel import Channel
from zoogate.access import Access
from zoogate.chain import Entry
from zoogate.errors import BudgetSpent
from zoogate.formatting import format_count
from zoogate.receipts import Receipt
from zoogate.v1 import gateway_pb2 as pb


class ReceiptTracker:
    """Keeps in `latest` the key's newest receipt: the gateway's signed statement of its spending and budget."""

    def __init__(self, channel: Channel) -> None:
        """Fetch the key's usage over `channel`: its access level, expiry, rate and latest receipt."""
        usage = channel.call_rpc("GetUsage", pb.GetUsageRequest())
        self.access = Access.from_rank(usage.access)
        self.public_key: str = usage.public_key
        self.expires: int = usage.expires
        self.rate: float = usage.rate
        self.latest = _parse_receipt(usage.receipt)
        self._channel, self._lock = channel, Lock()

    def record_receipt(self, receipt: pb.Receipt) -> None:
        """Make `receipt` the `latest` if its sequence number is higher. Its signature is not checked.

        Responses arrive out of order, and a truncated ledger must not erase evidence.
        """
        with self._lock:
            if receipt.sequence > self.latest.sequence:
                self.latest = _parse_receipt(receipt)

    def fetch_receipt(self) -> Receipt:
        """Return the gateway's current receipt, with its signature checked. It is recorded too."""
        receipt = self._channel.call_rpc("GetUsage", pb.GetUsageRequest()).receipt
        self.record_receipt(receipt)
        return _parse_receipt(receipt).verify_signature(self.public_key)

    def check_budget(self, cost: int) -> None:
        """Raise BudgetSpent if the key has fewer than `cost` queries left. Nothing is reserved.

        The gateway is asked only if `latest` shows too few.
        """
        if cost <= self.latest.remaining:
            return
        remaining = self.fetch_receipt().remaining  # The key may have been topped up.
        if cost > remaining:
            raise BudgetSpent(
                f"the request costs {format_count(cost, 'query', 'queries')}, and the key has {remaining:,} left. "
                "None was sent.",
                code="request_exceeds_budget",
                parameter="images",
                value=cost,
                hint="Send fewer images, or ask the operator for a larger budget.",
            )

    def fetch_challenge(self) -> pb.Challenge:
        """Return the key's challenge, with its current usage of each image. Raise AccessDenied if it has none."""
        challenge: pb.Challenge = self._channel.call_rpc("GetChallenge", pb.GetChallengeRequest())
        return challenge

    def submit_examples(self, query: pb.Query) -> pb.SubmitResponse:
        """Submit the adversarial examples in `query` to the key's challenge, and return the gateway's response.

        It uses the images' submissions, and no queries. The response's receipt is recorded.
        """
        response: pb.SubmitResponse = self._channel.call_rpc("Submit", query)
        self.record_receipt(response.receipt)
        return response

    def iterate_entries(self, after: int) -> Iterator[Entry]:
        """Yield the key's ledger entries after the sequence number `after`, fetching them page by page."""
        while True:
            page = self._channel.call_rpc("ListEntries", pb.ListEntriesRequest(after=after)).entries
            if not page:
                return
            for entry in page:
                yield Entry._make(getattr(entry, field) for field in Entry._fields)
            after = page[-1].sequence


def _parse_receipt(receipt: pb.Receipt) -> Receipt:
    return Receipt(receipt.key, receipt.sequence, receipt.head, receipt.spent, receipt.budget, receipt.signature)
