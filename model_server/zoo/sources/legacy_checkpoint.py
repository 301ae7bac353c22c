"""Reads the formats of torch.save before torch 1.6, which torch itself loads only by running the file's code.

No name in a file is ever imported: each one resolves to a builder of this module.
"""

import os
import pickle
import struct
import tarfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Training metadata that scripts save with the weights. It is discarded without being constructed.
_METADATA_MODULES = ("argparse", "numpy", "pathlib", "datetime", "_codecs")
_METADATA_NAMES = ("set", "Size", "device", "Counter", "defaultdict", "dict", "list", "int", "float")


class ForbiddenObjectError(pickle.UnpicklingError):
    """The checkpoint names a Python object that is neither a tensor nor plain data."""


@dataclass(frozen=True)
class _Storage:
    elements: torch.Tensor

    def create_view(self, offset: int, shape: list[int], strides: list[int]) -> torch.Tensor:
        """Return a tensor over these elements, starting at `offset`. torch checks it against the storage's bounds."""
        return self.elements.as_strided(tuple(shape), tuple(strides), self.elements.storage_offset() + offset)


def is_legacy_checkpoint(header: bytes) -> bool:
    """Return whether `header`, a file's first 512 bytes, begins a pickle stream or a tar archive of torch < 1.6."""
    return (header.startswith(pickle.PROTO) and _MAGIC_NUMBER in header[:32]) or header[257:262] == b"ustar"


def read_legacy_checkpoint(file: IO[bytes]) -> Any:
    """Return the object saved in a checkpoint of torch < 1.6, with placeholders for its training metadata.

    Raise ForbiddenObjectError if it names an object that is neither a tensor nor plain data.
    """
    is_stream = file.read(1) == pickle.PROTO
    file.seek(0)
    return _read_stream(file) if is_stream else _read_tar_archive(file)


def _read_stream(file: IO[bytes]) -> Any:
    """Return the object saved in the pickle stream format, with its tensors filled in.

    Five pickles (magic number, version, system information, content, storage keys) precede the storages. Raise
    ValueError if the file is truncated or inconsistent.
    """
    storages: dict[str, torch.Tensor] = {}
    file_size = os.fstat(file.fileno()).st_size

    def resolve_storage(persistent_id: Any) -> _Storage:
        """Return the storage that a pickle refers to, allocated as zeros on first use and filled in afterwards.

        Raise ForbiddenObjectError for a pickled module, and ValueError if the storages exceed the file's size.
        """
        if persistent_id[0] != "storage":
            raise ForbiddenObjectError("a whole torch.nn.Module")
        _, dtype, key, _, element_count, view = persistent_id
        if key not in storages:
            allocated_bytes = sum(elements.nbytes for elements in storages.values())
            if allocated_bytes + element_count * dtype.itemsize > file_size:
                raise ValueError("its tensor data is truncated")
            storages[key] = torch.zeros(element_count, dtype=dtype)
        _, offset, length = view or (None, 0, element_count)
        return _Storage(storages[key][offset : offset + length])

    *_, content, storage_keys = (_RestrictedUnpickler(file, resolve_storage).load() for _ in range(5))
    if sorted(storage_keys) != sorted(storages):
        raise ValueError("its list of storages does not match its tensors")
    for key in storage_keys:
        storages[key].copy_(_read_elements(file, storages[key].dtype))
    return content


def _read_tar_archive(file: IO[bytes]) -> Any:
    """Return the object saved in the tar format of torchvision's first weights.

    The archive has the members `storages`, `tensors` and `pickle`. Raise ValueError if one is not a file, or is
    truncated.
    """
    storages: dict[int, _Storage] = {}
    tensors: dict[int, torch.Tensor] = {}

    def read_pickle(member: IO[bytes]) -> Any:
        """Read the next pickle from an archive member. Its persistent ids refer to `tensors`."""
        return _RestrictedUnpickler(member, lambda key: tensors[int(key)]).load()

    with tarfile.open(fileobj=file, mode="r:") as archive:
        storage_file, tensor_file, content_file = map(archive.extractfile, ("storages", "tensors", "pickle"))
        if not (storage_file and tensor_file and content_file):
            raise ValueError("a member of its archive is not a file")
        for _ in range(read_pickle(storage_file)):
            key, _, dtype = read_pickle(storage_file)
            storages[key] = _Storage(_read_elements(storage_file, dtype))
        for key, root_key, offset, length in read_pickle(storage_file):
            storages[key] = _Storage(storages[root_key].elements[offset : offset + length])
        for _ in range(read_pickle(tensor_file)):
            key, storage_key, _ = read_pickle(tensor_file)
            (rank,) = struct.unpack("<i4x", tensor_file.read(8))
            *dimensions, offset = struct.unpack(f"<{2 * rank + 1}q", tensor_file.read(16 * rank + 8))
            tensors[key] = storages[storage_key].create_view(offset, dimensions[:rank], dimensions[rank:])
        return read_pickle(content_file)


def _read_elements(file: IO[bytes], dtype: torch.dtype) -> torch.Tensor:
    """Read one storage (its element count, then its bytes) as a flat tensor. Raise ValueError if it is truncated."""
    byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
    data = bytearray(file.read(byte_count))
    if len(data) != byte_count:
        raise ValueError("its tensor data is truncated")
    return torch.frombuffer(data, dtype=dtype) if data else torch.zeros(0, dtype=dtype)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and passes persistent ids to `resolve_persistent_id`."""

    def __init__(self, file: IO[bytes], resolve_persistent_id: Callable[[Any], Any]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote binary data as `str`.
        self._resolve_persistent_id = resolve_persistent_id

    def find_class(self, module: str, name: str) -> Any:
        """Return a safe substitute for the global `module`.`name`, or raise ForbiddenObjectError.

        A storage type gives its dtype, and training metadata a placeholder class. Each function or class is new,
        because a pickle can set attributes on the result.
        """
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): OrderedDict(items)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _Storage.create_view(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch.nn.parameter", "Parameter"):  # Before torch 0.4, it has a state to restore.
            return type("Parameter", (torch.nn.Parameter,), {})
        is_tensor_type = module in ("torch", "torch.cuda") and name.endswith("Tensor")  # Redundant in a tar archive.
        if is_tensor_type or module.partition(".")[0] in _METADATA_MODULES or name in _METADATA_NAMES:
            return _create_placeholder_class()
        raise ForbiddenObjectError(f"{module}.{name}")

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._resolve_persistent_id(persistent_id)


def _create_placeholder_class() -> type:
    """Return a new class whose instances accept and discard whatever a pickle passes to them."""

    def ignore_arguments(*_: Any) -> None:
        pass

    return type("Placeholder", (), dict.fromkeys(("__init__", "__setstate__", "__setitem__"), ignore_arguments))
