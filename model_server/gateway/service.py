"""The RPCs of gateway.proto. Each query is validated, computed, charged and answered, in that order."""

import json
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from blake3 import blake3

from model_server.challenges.store import ChallengeStore
from model_server.data_directory import DataDirectory
from model_server.detection.mode import DetectorMode
from model_server.detection.near_duplicates import NearDuplicateDetector
from model_server.gateway.admission import get_max_key_bytes
from model_server.gateway.catalog import ModelCatalog
from model_server.gateway.challenges import (
    ChallengeCatalog,
    get_accepted_distances,
    require_challenge,
    restore_recorded_verdicts,
)
from model_server.gateway.reservations import Reservation, ReservationManager
from model_server.gateway.validation import (
    FLOAT32_BYTES,
    ValidatedRequest,
    validate_gradients,
    validate_query,
    validate_submission,
)
from model_server.ledger.charge_writer import ChargeResult, ChargeWriter
from model_server.ledger.event_counters import INSPECTED_KIND, NEAR_DUPLICATE_KIND, EventCounters
from model_server.ledger.store import Key, Ledger
from model_server.observability import metrics
from model_server.request_context import current_request
from model_server.runtime.model_runner import SeedFunction
from model_server.runtime.requests import Cotangents
from model_server.runtime.results import Result
from model_server.runtime.worker_pool import WorkerPool
from zoogate.access import Access
from zoogate.arrays import Pixels
from zoogate.chain import EntryKind
from zoogate.limits import MAX_TENSOR_BYTES
from zoogate.receipts import Receipt, encode_canonical_json
from zoogate.shared_memory import SharedMemoryConnection
from zoogate.tensors import REJECTED_LABEL, pack_tensor
from zoogate.v1 import gateway_pb2 as pb

_SEED_BYTES = 16


class GatewayService:
    """Each RPC takes the request, the key that sent it and, for a query, its shared-memory connection if it has one."""

    def __init__(
        self,
        catalog: ModelCatalog,
        pool: WorkerPool,
        ledger: Ledger,
        event_counters: EventCounters,
        directory: DataDirectory,
    ) -> None:
        """Create the charge writer, reservations, challenge catalog and near-duplicate detector."""
        self._catalog = catalog
        self._challenges = ChallengeCatalog(ChallengeStore(directory), ledger)
        self._ledger = ledger
        self._event_counters = event_counters
        self._charge_writer = ChargeWriter(ledger)
        self._seed_secret = directory.derive_secret("draws")
        self._detector = NearDuplicateDetector(directory.derive_secret("lookalikes"))
        self._device = pool.device
        gpu_count = 0 if pool.device.name == "cpu" else len(pool.workers)
        self._allocate_pinned = pool.workers[0].allocate_request if gpu_count else None
        self._reservations = ReservationManager(ledger, self._charge_writer, get_max_key_bytes(gpu_count))

    def ListModels(self, request: pb.ListModelsRequest, key: Key) -> pb.ListModelsResponse:
        """Return the description of each model that `key` may access."""
        return pb.ListModelsResponse(models=self._catalog.describe_models(key))

    def DescribeModel(self, request: pb.DescribeModelRequest, key: Key) -> pb.Model:
        """Return the description of the requested model, as `key` sees it."""
        return self._catalog.describe_model(request.name, key)

    def Labels(
        self, request: pb.Query, key: Key, connection: SharedMemoryConnection | None = None
    ) -> pb.LabelsResponse:
        """Return the predicted class of each image, with the receipt for one query each.

        An image that the model's near-duplicate detector refuses is charged, and gets `REJECTED_LABEL`.
        """
        labels, receipt = self._compute_and_charge(request, key, Access.LABEL, connection)
        return pb.LabelsResponse(labels=labels.tolist(), receipt=_convert_receipt(receipt))

    def Scores(
        self, request: pb.Query, key: Key, connection: SharedMemoryConnection | None = None
    ) -> pb.ScoresResponse:
        """Return the N × classes logits under the output policy, with the receipt for one query per image.

        An image that the model's near-duplicate detector refuses is charged, and its logits are -inf.
        """
        logits, receipt = self._compute_and_charge(request, key, Access.SCORES, connection)
        response = pb.ScoresResponse(receipt=_convert_receipt(receipt))
        pack_tensor(logits, response.logits)
        return response

    def Gradients(
        self, request: pb.GradientsRequest, key: Key, connection: SharedMemoryConnection | None = None
    ) -> pb.GradientsResponse:
        """Return the input gradients of the request's loss or cotangents, with the logits and the receipt.

        An image costs one query for each draw and cotangent. The gradients have the images' shape, or N×M×C×H×W for M
        cotangents. With a `connection`, they go to its shared memory if they fit.
        """
        model = self._catalog.get_model(request.query.model, key)
        buffer = connection.buffers.request if connection else None
        validated, objective, draws, mode = validate_gradients(
            request, key, model, self._catalog, buffer, self._allocate_pinned
        )
        if key.challenge:
            self._challenges.attribute_request(validated, request.query.samples, model)
        images = validated.images
        context = current_request.get()
        shape = (len(images), objective.width, *images.shape[1:])
        output_bytes = FLOAT32_BYTES * (prod(shape) + len(images) * model.entry.card.classes)
        response = pb.GradientsResponse()
        reservation = self._reservations.acquire_reservation(
            validated.charge, validated.get_digest, output_bytes, context
        )
        try:
            get_seeds = self._build_seed_function(validated, request.query.seeds)
            result = model.runner.compute_gradients(images, get_seeds, objective, draws, request.fast, context, mode)
            pack_tensor(result.logits, response.logits)
            charge_result = self._record_charge(validated, reservation)
            # This must follow the charge, because the client can read shared memory before it gets the response.
            self._write_gradients(result, shape, response.gradients, connection)
        finally:
            self._reservations.release_reservation(reservation)
        response.receipt.CopyFrom(_convert_receipt(charge_result.receipt))
        response.gradients.shape[:] = shape if isinstance(objective, Cotangents) else images.shape
        return response

    def GetUsage(self, request: pb.GetUsageRequest, key: Key) -> pb.Usage:
        """Return the key's signed receipt, its access level and limits, and the gateway's public key."""
        return pb.Usage(
            receipt=_convert_receipt(key.state),
            access=pb.Access.ValueType(key.access.rank),
            public_key=self._ledger.public_key,
            expires=key.expires_at,
            rate=key.rate_limit,
        )

    def ListEntries(self, request: pb.ListEntriesRequest, key: Key) -> pb.ListEntriesResponse:
        """Return one page of the key's ledger entries, after the sequence number `request.after`."""
        entries = self._ledger.list_entries(key.name, request.after)
        return pb.ListEntriesResponse(entries=[pb.Entry(**entry._asdict()) for entry in entries])

    def GetChallenge(self, request: pb.GetChallengeRequest, key: Key) -> pb.Challenge:
        """Return the description of the challenge that `key` takes part in."""
        return self._challenges.describe_challenge(key)

    def Submit(self, request: pb.Query, key: Key) -> pb.SubmitResponse:
        """Verify adversarial examples for the key's challenge, and return a verdict and a distance for each.

        Each costs one of its image's submissions, and no query. The model's near-duplicate detector is skipped. The
        verdicts are returned, with the receipt, only once their ledger entry is durable.
        """
        require_challenge(key)
        model = self._catalog.get_model(request.model, key)
        validated = validate_submission(request, key, model, self._allocate_pinned)
        samples = request.samples
        self._challenges.attribute_request(validated, samples, model)
        context = current_request.get()
        reservation = self._reservations.acquire_reservation(validated.charge, validated.get_digest, 0, context)
        try:
            response = self._challenges.verify_examples(
                validated, samples, model, self._build_seed_function(validated, ())
            )
            detail = {"distances": get_accepted_distances(response, samples)}
            charge_result = self._record_charge(validated, reservation, detail)
        finally:
            self._reservations.release_reservation(reservation)
        restore_recorded_verdicts(response, samples, charge_result.detail)
        response.receipt.CopyFrom(_convert_receipt(charge_result.receipt))
        return response

    def get_black_box_metadata(self, name: str, key: Key) -> pb.Model:
        """Return the metadata of the model `name` that every access level may see. Raise NotFound if `key` lacks it."""
        return self._catalog.build_black_box_metadata(self._catalog.get_model(name, key), key)

    def _write_gradients(
        self, result: Result, shape: tuple[int, ...], tensor: pb.Tensor, connection: SharedMemoryConnection | None
    ) -> None:
        """Write the gradients to the connection's shared memory if they fit, and otherwise to `tensor`."""
        tensor.dtype = pb.Tensor.DTYPE_FLOAT32
        if connection and FLOAT32_BYTES * prod(shape) <= connection.buffer_size:
            if self._allocate_pinned:
                connection.pin_memory(self._device.name)
            result.write_gradients(np.ndarray(shape, np.float32, connection.buffers.response))
        else:
            allocate = self._allocate_pinned or np.empty
            gradients = allocate(shape, np.dtype(np.float32))
            result.write_gradients(gradients)
            tensor.data = gradients.tobytes()

    def _compute_and_charge(
        self, query: pb.Query, key: Key, access: Access, connection: SharedMemoryConnection | None
    ) -> tuple[Pixels, Receipt]:
        """Validate, compute and charge `query`, and return the output and the receipt.

        The output is the labels if `access` is LABEL, or else the logits under the output policy. A row that the
        near-duplicate detector refuses is `REJECTED_LABEL`, or -inf.
        """
        model = self._catalog.get_model(query.model, key)
        buffer = connection.buffers.request if connection else None
        validated = validate_query(query, key, model, access, buffer, self._allocate_pinned)
        if key.challenge:
            self._challenges.attribute_request(validated, query.samples, model)
        images = validated.images
        detector_mode = model.entry.detector_mode
        context = current_request.get()
        output_bytes = min(FLOAT32_BYTES * len(images) * model.entry.card.classes, MAX_TENSOR_BYTES)
        reservation = self._reservations.acquire_reservation(
            validated.charge, validated.get_digest, output_bytes, context, needs_kind=detector_mode != DetectorMode.OFF
        )
        try:
            is_inspected = reservation.kind == EntryKind.CHARGE and detector_mode != DetectorMode.OFF
            duplicate_rows = []
            detail = None
            if is_inspected:
                duplicate_rows = self._detector.find_duplicate_rows(f"{key.name} {query.model}", images)
            if duplicate_rows and detector_mode == DetectorMode.REFUSE:
                detail = {"refused": duplicate_rows}
            # Refused rows are computed too: a retry then has the same batch, and so bit-identical outputs.
            compute_output = model.runner.compute_labels if access == Access.LABEL else model.runner.compute_logits
            output: Pixels = compute_output(images, self._build_seed_function(validated, query.seeds), context)
            if access == Access.SCORES:
                output = model.get_output_policy(key).apply_to_logits(output)
            charge_result = self._record_charge(validated, reservation, detail)
        finally:
            self._reservations.release_reservation(reservation)
        if charge_result.detail:
            refused_rows = json.loads(charge_result.detail).get("refused", [])
            output[refused_rows] = REJECTED_LABEL if access == Access.LABEL else -np.inf
        if is_inspected and charge_result.kind == EntryKind.CHARGE:
            for kind, count in ((INSPECTED_KIND, len(images)), (NEAR_DUPLICATE_KIND, len(duplicate_rows))):
                if count:
                    self._event_counters.increment_count(key.name, query.model, access.value, kind, count)
        return output, charge_result.receipt

    def _record_charge(
        self, request: ValidatedRequest, reservation: Reservation, detail: Mapping[str, object] | None = None
    ) -> ChargeResult:
        """Write the ledger entry of `request`, with `detail` added to the fields of its charge's detail.

        It also updates `reservation.spent_queries` and the metrics, and returns the charge's result.
        """
        charge = request.charge
        charge.digest = request.get_digest()
        if detail:
            charge.detail = encode_canonical_json(json.loads(charge.detail or "{}") | detail).decode()
        result = self._charge_writer.write_charge(charge)
        reservation.spent_queries = result.receipt.spent
        metrics.get_query_counter(charge.model, charge.access, result.kind.value).inc(charge.query_count)
        metrics.REQUEST_IMAGES.observe(len(request.images))
        return result

    def _build_seed_function(self, request: ValidatedRequest, fixed_seeds: Sequence[int]) -> SeedFunction:
        """Return `get_seeds(draw, rows)`, which gives a stochastic model one seed for each image of `request`.

        `fixed_seeds` are the client's, one for each image. If it is empty, the seeds are a keyed hash of the request: a
        retry gets the same ones, and no client can predict them.
        """

        def get_seeds(draw: int, rows: range) -> list[int]:
            """Return a 128-bit seed for each of the request's images `rows`, in the Monte Carlo sample `draw`."""
            if fixed_seeds:
                return [draw << 64 | fixed_seeds[row] for row in rows]
            identity = encode_canonical_json([request.charge.key.name, request.charge.request_id, request.get_digest()])
            offset = _SEED_BYTES * (draw * len(request.images) + rows.start)
            stream = blake3(identity, key=self._seed_secret).digest(_SEED_BYTES * len(rows), seek=offset)
            return [int.from_bytes(stream[start : start + _SEED_BYTES]) for start in range(0, len(stream), _SEED_BYTES)]

        return get_seeds


def _convert_receipt(receipt: Receipt) -> pb.Receipt:
    """Return `receipt` as a protobuf message."""
    return pb.Receipt(
        key=receipt.key,
        sequence=receipt.sequence,
        head=receipt.head,
        spent=receipt.spent,
        budget=receipt.budget,
        signature=receipt.signature,
    )
