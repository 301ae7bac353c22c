"""The sources of a key's ledger entries: its gateway, an export, or the ledger that `--local` left."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from attack_client.connections import connect
from attack_client.remote.backends.schemes import is_external_endpoint
from attack_client.remote.gateway import Gateway
from attack_client.remote.local_server import KEY_PREFIX, export_chain
from attack_client.remote.tokens import read_token_variable
from attack_client.storage.directories import OutputDirectory
from attack_client.storage.manifest import GatewayReference
from zoogate.chain import Entry, verify_entries
from zoogate.endpoints import DEFAULT_KEY_VARIABLE, is_local_endpoint
from zoogate.errors import BadKey, CheckFailed, InvalidInput, Unavailable
from zoogate.exports import LedgerExport
from zoogate.receipts import Receipt, Receipts


class _Chain(NamedTuple):
    """One key's hash chain."""

    public_key: str
    head: Receipt
    read_entries: Callable[[int], Iterable[Entry]]  # Returns the entries after a sequence number.


@dataclass(frozen=True)
class LedgerSources:
    """Where ledger entries can be read: connected gateways, exported files, and a local server's data directory."""

    gateways: Sequence[Gateway] = ()
    exports: Sequence[Path] = ()
    local_server_home: Path | None = None

    def read_verified_entries(self, receipts: Receipts) -> Iterator[Entry]:
        """Yield each key's ledger entries after its earliest receipt, while verifying its hash chain.

        `receipts` is keyed by the gateway's public key. Raise CheckFailed if a chain contradicts a receipt, and
        InvalidInput if no source has a key's ledger.
        """
        exports = [LedgerExport.from_file(path) for path in self.exports]
        exported_keys = {(export.public_key, export.head.key) for export in exports}
        charged_keys = {(public_key, receipt.key) for public_key in receipts for receipt in receipts[public_key]}
        # If every export is unrelated to the run, a reachable gateway must not make the audit pass.
        gateways = () if exported_keys and exported_keys.isdisjoint(charged_keys) else self.gateways
        for public_key, gateway_receipts in receipts.items():
            for key in dict.fromkeys(receipt.key for receipt in gateway_receipts):
                key_receipts = [
                    receipt.verify_signature(public_key) for receipt in gateway_receipts if receipt.key == key
                ]
                with self._open_chain(public_key, key, exports, gateways) as chain:
                    yield from self._verify_chain(chain, public_key, key_receipts)

    def _verify_chain(self, chain: _Chain, public_key: str, receipts: Sequence[Receipt]) -> Iterator[Entry]:
        """Yield the entries after the earliest of `receipts`, up to the chain's signed head.

        Raise CheckFailed if the chain is shorter than a receipt, or does not match one.
        """
        head = chain.head.verify_signature(public_key)
        if head.sequence < max(receipt.sequence for receipt in receipts):
            raise CheckFailed(
                f"key {head.key!r}: the ledger ends at entry {head.sequence}, before the run's last receipt.",
                code="ledger_truncated",
                hint="If an export is older than the run, export the key again." if self.exports else None,
            )
        first_receipt = min(receipts, key=lambda receipt: receipt.sequence)
        entries = takewhile(lambda entry: entry.sequence <= head.sequence, chain.read_entries(first_receipt.sequence))
        yield from verify_entries(first_receipt, entries, [*receipts, head])

    @contextmanager
    def _open_chain(
        self, public_key: str, key: str, exports: Sequence[LedgerExport], gateways: Sequence[Gateway]
    ) -> Iterator[_Chain]:
        """Yield the chain of `key` from an export, or else from a gateway or the local server's ledger.

        Raise InvalidInput if none has it. Two gateways may each have a key of that name. If only the wrong one is
        available, its signature fails later.
        """
        chains = [
            _Chain(export.public_key, export.verify_chain().head, export.read_entries)
            for export in exports
            if export.head.key == key
        ]
        chains += [
            _Chain(gateway.public_key, gateway.receipts.fetch_receipt(), gateway.iterate_entries)
            for gateway in gateways
            if gateway.has_ledger and gateway.receipt.key == key
        ]
        if chains:
            yield next((chain for chain in chains if chain.public_key == public_key), chains[0])
        elif self.local_server_home and self.local_server_home.exists() and key.startswith(KEY_PREFIX):
            with NamedTemporaryFile() as file:
                export_chain(self.local_server_home, key, file)
                export = LedgerExport.from_file(Path(file.name))
                yield _Chain(export.public_key, export.head, export.read_entries)
        else:
            raise InvalidInput(
                f"the queries were charged to the key {key!r}, whose ledger is not available.",
                code="ledger_source_missing",
                value=key,
                hint="Set ZOOGATE_KEY to its token and give its --endpoint, "
                f"or give --export the output of `model-server audit export {key}`.",
            )


@contextmanager
def open_ledger_sources(
    directory: OutputDirectory, endpoints: Sequence[str], tokens: Sequence[str], exports: Sequence[Path]
) -> Iterator[LedgerSources]:
    """Yield the ledger sources of `directory`: its gateways, the `exports` files, and its local server's ledger.

    `endpoints` and `tokens` are the user's, as for `select_credentials`. An unreachable gateway raises Unavailable and
    a rejected key BadKey, unless there are `exports`: that gateway is then skipped.
    """
    with ExitStack() as stack:
        gateways = []
        for endpoint, token in select_credentials(directory.read_manifest().gateways, endpoints, tokens):
            if exports and not token:
                continue
            try:
                gateways.append(stack.enter_context(connect(endpoint, token)))
            except (BadKey, Unavailable) as error:
                if not exports:
                    hint = f"{error.hint or ''} Or give --export the output of `model-server audit export` for the key."
                    raise type(error)(error.message, code=error.code, hint=hint.strip()) from None
        yield LedgerSources(gateways, exports, directory.local_server_home)


def select_credentials(
    recorded_gateways: Sequence[GatewayReference], endpoints: Sequence[str], tokens: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield (endpoint, token) pairs for `recorded_gateways`, with `tokens` or the recorded key variable's value.

    A manifest may come from someone else, so a remote host that is not among the user's `endpoints` is skipped, as is a
    variable that is not a zoogate key. For the default variable, the token is "" if there are no `tokens`, and
    `endpoints[0]` is used if `endpoints` has none of the recorded gateways.
    """
    endpoints = [endpoint for endpoint in endpoints if not is_external_endpoint(endpoint)]
    has_moved = bool(endpoints) and not any(gateway.endpoint in endpoints for gateway in recorded_gateways)
    for gateway in recorded_gateways:
        endpoint, variable = gateway.endpoint, gateway.token_variable
        if has_moved and variable == DEFAULT_KEY_VARIABLE:
            endpoint = endpoints[0]
        if not (is_local_endpoint(endpoint) or endpoint in endpoints):
            continue
        if variable == DEFAULT_KEY_VARIABLE:
            yield from ((endpoint, token) for token in tokens or [""])
        elif variable.startswith(DEFAULT_KEY_VARIABLE) and read_token_variable(variable):
            yield endpoint, read_token_variable(variable)
