"""A connection between two processes of one host: a Unix socket for messages, and shared memory for their tensors."""

import logging
import mmap
import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from zoogate.limits import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

SUPPORTED = sys.platform == "linux"
METHODS = ("Labels", "Scores", "Gradients")  # A request's kind is its index here.
RESPONSE, REJECTION = 0, 1  # The kinds of a reply.
OFFER_TIMEOUT_SECONDS = 2

_HEADER = struct.Struct("<BI")  # The kind, and the length of the message.
_HOST_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable: the memory is pinned for every device.
_SELF_TEST_BYTES = 2**16


class SharedBuffers(NamedTuple):
    """The two halves of a connection's shared memory. A call over gRPC has neither."""

    request: memoryview | None = None
    response: memoryview | None = None


NO_BUFFERS = SharedBuffers()


def get_socket_address(name: str) -> str:
    """Return the address of the Unix socket `name` in Linux's abstract namespace, where it has no file."""
    return f"\0zoogate-{name}"


class SharedMemoryConnection:
    """Either end of a connection. It carries one call at a time."""

    def __init__(self, unix_socket: socket.socket, memory_descriptor: int, buffer_size: int) -> None:
        """Map `memory_descriptor` as a request buffer and a response buffer, of `buffer_size` bytes each.

        The descriptor is closed at once. `unix_socket` loses its timeout, and is closed with this object.
        """
        try:
            self._memory = memoryview(mmap.mmap(memory_descriptor, 2 * buffer_size))
        finally:
            os.close(memory_descriptor)
        self.socket, self.buffer_size = unix_socket, buffer_size
        self.buffers = SharedBuffers(self._memory[:buffer_size], self._memory[buffer_size:])
        self._is_pinned: bool | None = None
        unix_socket.settimeout(None)

    def pin_memory(self, device: str) -> bool:
        """Page-lock the buffers, once, so that the CUDA `device` copies them by DMA. Return whether they are pinned.

        The first call overwrites the start of the response buffer, so no response may be pending or unread.
        """
        if self._is_pinned is None:
            try:
                unpin_memory = _register_with_cuda(self._memory, device)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                log.warning("shared memory is not pinned", extra={"fields": {"cause": cause}})
                self._is_pinned = False
            else:
                weakref.finalize(self, unpin_memory).atexit = False
                self._is_pinned = True
        return self._is_pinned

    def send_message(self, kind: int, message: bytes) -> None:
        """Send `message`, after a header with its length and `kind`.

        `kind` is an index into `METHODS` for a request, and `RESPONSE` or `REJECTION` for a reply.
        """
        self.socket.sendall(_HEADER.pack(kind, len(message)) + message, socket.MSG_NOSIGNAL)

    def receive_header(self) -> tuple[int, int]:
        """Wait for the next header, and return the message's kind and its length in bytes.

        Raise ConnectionError if the peer closes the connection, or the length is over the limit.
        """
        kind, length = _HEADER.unpack(self.receive_bytes(_HEADER.size))
        if length > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"the message length {length} is over the limit of {MAX_MESSAGE_BYTES}")
        return kind, length

    def receive_bytes(self, length: int) -> bytes:
        """Wait for exactly `length` bytes, and return them. Raise ConnectionError if the peer closes first."""
        data = b""
        while len(data) < length:  # A signal can interrupt the wait.
            chunk = self.socket.recv(length - len(data), socket.MSG_WAITALL)
            if not chunk:
                raise ConnectionError("the peer closed the connection")
            data += chunk
        return data

    def __del__(self) -> None:
        """Close the socket, so that dropping a connection, as an interrupted call does, releases the peer's end too."""
        if hasattr(self, "socket"):
            self.socket.close()


def _register_with_cuda(memory: memoryview, device: str) -> Callable[[], object]:
    """Pin `memory`, and check a copy in each direction. Return the function that unpins it, or raise RuntimeError."""
    import torch

    runtime = torch.cuda.cudart()
    tensor = torch.frombuffer(memory, dtype=torch.uint8)

    def unpin_memory() -> object:
        return runtime.cudaHostUnregister(tensor.data_ptr())

    with torch.cuda.device(device):
        status = int(runtime.cudaHostRegister(tensor.data_ptr(), len(tensor), _HOST_REGISTER_PORTABLE))
        if status:
            with suppress(RuntimeError):  # The next kernel launch of this thread reports the error, and clears it.
                torch.ones(1, device=device)
            raise RuntimeError(f"cudaHostRegister returned {status}")
    shared = tensor[len(tensor) // 2 :][:_SELF_TEST_BYTES]
    expected = torch.arange(len(shared)).remainder(251).byte()
    shared.copy_(expected.to(device))
    if not (shared.equal(expected) and shared.to(device).cpu().equal(expected)):
        unpin_memory()
        raise RuntimeError("a copy through the pinned memory changed the data")
    return unpin_memory
