"""A worker process of a black-box attack. Its samples and its models are proxies of the parent's."""

import mmap
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from attack_client.data import Dataset
from attack_client.engine.config import AttackConfig
from attack_client.engine.drivers.sample_loop import SampleLoop
from attack_client.engine.drivers.search import search_every_radius
from attack_client.engine.endpoints import create_endpoints
from attack_client.engine.result import SampleResult
from attack_client.engine.sample_state import SampleAssignment
from attack_client.remote.arrays import concatenate_on_host
from attack_client.remote.backends.protocol import Batch, ModelOutput, QuerySpec, RowInputs
from attack_client.remote.model_metadata import ModelMetadata
from zoogate.arrays import Floats, Ints
from zoogate.errors import ZoogateError

SLOT_COUNT = 2  # The requests that a worker has in flight.


class WorkerSetup(NamedTuple):
    config: AttackConfig
    labels: Ints | None
    data_size: int
    max_samples: int
    batch_size: int
    slot_bytes: int


class SlotBatch(NamedTuple):
    """A batch whose images are in a slot of the shared memory."""

    model_index: int  # 0 for the victim, and then the surrogates.
    spec: QuerySpec
    shape: tuple[int, ...]
    dtype: str
    sample_indices: list[int]
    inputs: RowInputs


@dataclass(frozen=True)
class _BackendProxy:
    """A `ModelBackend` that writes each batch into a free slot, and has the parent query the model."""

    metadata: ModelMetadata
    model_index: int
    free_slots: list[tuple[Connection, memoryview]]

    def start_batch(self, batch: Batch, blocking: bool) -> Callable[[], ModelOutput]:
        """Write the batch's images into a free slot, notify the parent, and return the function that waits."""
        connection, memory = slot = self.free_slots.pop()
        images, indices = concatenate_on_host(batch.image_parts, memory), list(batch.sample_indices)
        connection.send(SlotBatch(self.model_index, batch.spec, images.shape, images.dtype.str, indices, batch.inputs))

        def receive_output() -> ModelOutput:
            """Wait for the parent's reply, and free the slot. Return the output, or raise the parent's error."""
            output: ModelOutput | Exception = connection.recv()
            self.free_slots.append(slot)
            if isinstance(output, Exception):
                raise output
            return output

        return receive_output


class _QueueProxy:
    """A `SampleSource` that forwards each call to the parent's `SampleQueue`."""

    def __init__(self, control: Connection) -> None:
        self._control = control

    def take_samples(self, max_count: int, wait: bool = False) -> list[SampleAssignment]:
        """Call the parent process's `SampleQueue.take_samples`, and return its samples."""
        return list(self._call_parent("take_samples", max_count, wait))

    def record_clean_check(self, is_correct: bool, prediction: int | None) -> None:
        """Forward the outcome of a clean check to the parent process's queue."""
        self._call_parent("record_clean_check", is_correct, prediction)

    def record_result(self, result: SampleResult, example: Floats | None) -> None:
        """Forward a sample's final `result` and its `example` to the parent process's queue."""
        self._call_parent("record_result", result, example)

    def read_image(self, index: int) -> Any:
        """Return the clean image of the sample `index`, which the parent process reads."""
        return self._call_parent("read_image", index)

    def _call_parent(self, name: str, *arguments: object) -> Any:
        """Run the parent's function `name`, and wait for its return value."""
        self._control.send((name, arguments))
        return self._control.recv()


def _attack_samples(setup: WorkerSetup, memory: memoryview, control: Connection, slots: Sequence[Connection]) -> None:
    """Attack samples from the parent's queue until it is empty."""
    config, queue = setup.config, _QueueProxy(control)
    free_slots = [(connection, memory[index * setup.slot_bytes :]) for index, connection in enumerate(slots)]
    backends = [
        _BackendProxy(model, index, free_slots) for index, model in enumerate((config.model, *config.surrogates))
    ]
    endpoints = create_endpoints(config, backends, setup.batch_size)
    endpoints.executor.max_in_flight = SLOT_COUNT
    data = Dataset(setup.data_size, queue.read_image, setup.labels)
    loop = SampleLoop(config, endpoints, queue, partial(search_every_radius, data=data))
    loop.max_samples = setup.max_samples
    loop.run_until_done()


def run_worker(memory_descriptor: int, *connection_descriptors: int) -> None:
    """Load the attack that the parent sends, run it, and report the end or the error.

    The arguments are inherited file descriptors: the shared memory, the control connection, and one connection for each
    slot.
    """
    connections: list[Connection] = [Connection(descriptor) for descriptor in connection_descriptors]
    control, *slots = connections
    sys.path[:], serialized_setup = control.recv()
    try:
        setup = pickle.loads(serialized_setup)
    except (ImportError, AttributeError) as error:  # The attack is defined in the user's script.
        control.send(str(error))
        return
    control.send(None)
    try:
        _attack_samples(setup, memoryview(mmap.mmap(memory_descriptor, 0)), control, slots)
    except ZoogateError as error:
        control.send(("exit", [error]))
    except Exception:
        control.send(("exit", [RuntimeError(f"the attack failed in a worker process:\n{traceback.format_exc()}")]))
    else:
        control.send(("exit", []))


if __name__ == "__main__":
    from attack_client.engine.drivers import worker  # Under this name, the classes above unpickle in the parent.

    with suppress(EOFError, ConnectionError):  # The parent has exited.
        worker.run_worker(*map(int, sys.argv[1:]))
