"""A second torch device without a GPU: its tensors report the device "meta", and hold real values on the CPU.

    with simulate_device() as simulation:
        total = torch.ones(3, device=simulation.device).sum().item()
    assert simulation.host_reads == [1]

As on CUDA, an operation that mixes devices raises, and so does `.numpy()`. `host_reads` has the element count of each
device-to-host transfer. An operation whose output shape depends on values, such as `nonzero` or indexing by a mask,
counts as a read of one element, because CUDA transfers only that size.

It covers the calling thread and threads started inside the context. Autocast, streams, pinned memory and a
`torch.Generator` on the device are not simulated.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

DEVICE = "meta"

aten = torch.ops.aten
_INDEX_WRITES = (aten.index_put, aten.index_put_, aten._index_put_impl_)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_VALUE_DEPENDENT_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Simulation:
    device: str = DEVICE
    host_reads: list[int] = field(default_factory=list)


_active_simulations: list[Simulation] = []


@contextmanager
def simulate_device():
    """Yield a `Simulation`. Within the block, and in threads that start in it, `DEVICE` is the simulated device."""
    start_thread = threading.Thread.start

    def start_thread_with_modes(thread):
        thread.run = _enable_modes()(thread.run)  # torch's modes are thread-local.
        start_thread(thread)

    _active_simulations.append(simulation := Simulation())
    try:
        with patch.object(threading.Thread, "start", start_thread_with_modes), _enable_modes():
            yield simulation
    finally:
        _active_simulations.pop()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False  # Otherwise torch.testing.assert_close would skip the values.

    @staticmethod
    def __new__(cls, host_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            strides=host_tensor.stride(),
            storage_offset=host_tensor.storage_offset(),
            dtype=host_tensor.dtype,
            device=DEVICE,
        )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, specification):
        return format(self.detach().cpu(), specification)

    def __repr__(self):
        return f"DeviceTensor({self.host_tensor!r})"


class _DispatchMode(TorchDispatchMode):
    """Sees the operators that have no DeviceTensor argument: factories, and transfers to the device."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not _active_simulations:  # A thread that outlived its context.
            return operator(*args, **kwargs or {})
        return _run_operator(operator, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """Converts Python data on the CPU first, because torch discards data that it converts directly to "meta"."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _active_simulations and function in _CONSTRUCTORS:
            return _construct_tensor(function, args, kwargs)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], DeviceTensor):
            tensor, index, *values = args
            index = tuple(map(_convert_index, index)) if isinstance(index, tuple) else _convert_index(index)
            values = [torch.tensor(value, dtype=tensor.dtype) if np.isscalar(value) else value for value in values]
            return function(tensor, index, *values)
        return function(*args, **kwargs)


@contextmanager
def _enable_dispatch_mode():
    _push_mode(_DispatchMode())  # `with mode:` also saves and restores global flags, which is not thread-safe.
    try:
        yield
    finally:
        _pop_mode()


@contextmanager
def _enable_modes():
    with _FunctionMode(), _enable_dispatch_mode():
        yield


def _is_simulated(device):
    return device is not None and torch.device(device).type == DEVICE


def _convert_index(index):
    """Return a list, range or array `index` as a host tensor, and any other index unchanged."""
    if not isinstance(index, list | range | np.ndarray):
        return index
    return torch.tensor(np.array(index)) if np.size(index) else torch.zeros(np.shape(index), dtype=torch.int64)


def _construct_tensor(constructor, args, kwargs):
    """Call `constructor`. Python data for the simulated device becomes a host tensor first, and is then copied."""
    is_method = constructor is torch.Tensor.new_tensor
    device = kwargs.get("device") or (args[0].device if is_method else None)
    if not _is_simulated(device) or isinstance(args[is_method], torch.Tensor):
        return constructor(*args, **kwargs)
    host_tensor = constructor(*args, **kwargs | {"device": "cpu"})
    return host_tensor.detach().to(DEVICE).requires_grad_(host_tensor.requires_grad)


def _record_host_read(element_count):
    for simulation in _active_simulations:
        simulation.host_reads.append(element_count)


def _list_tensors(*values):
    """Return the tensors in `values`, at any depth. torch's generic pytree functions are much slower."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            tensors += _list_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def _map_tensors(function, value):
    """Return `value` with `function` applied to each tensor, at any depth."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


def _get_host_tensor(tensor):
    return tensor.host_tensor if isinstance(tensor, DeviceTensor) else tensor


def _list_mutated_tensors(operator, args, kwargs):
    """Return the tensor arguments that the schema of `operator` declares as written to."""
    if not operator._schema.is_mutable:
        return []
    parameters = operator._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    mutated = [parameter for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return _list_tensors([values.get(parameter.name) for parameter in mutated])


def _check_devices(operator, args, kwargs):
    """For an operator with a tensor on the device, or an output there."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator}: Expected a '{DEVICE}' device type for generator but found 'cpu'")
    if any(tensor.is_meta for tensor in _list_tensors(args, kwargs)):
        raise RuntimeError(f"{operator} got a tensor without values, created where simulate_device() was not active")
    if operator is aten.copy_.default or "device" in kwargs:
        return
    operands, destinations = _list_tensors(args, kwargs), _list_mutated_tensors(operator, args, kwargs)
    if operator.overloadpacket in (aten.index, *_INDEX_WRITES):  # Only the indices may be on the CPU.
        operands, destinations = _list_tensors(args[2:]), [args[0]]
    for tensor in (*destinations, *(operand for operand in operands if operand.ndim)):
        if not isinstance(tensor, DeviceTensor):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operator} got tensors on {DEVICE} and "
                f"a CPU tensor of shape {tuple(tensor.shape)}"
            )


def _count_synchronizations(operator, args, kwargs):
    """The number of scalars that CUDA would read back to run `operator`."""
    if operator.overloadpacket in (aten.index, *_INDEX_WRITES):
        indices = _list_tensors(args[1])
        masks = [index for index in indices if isinstance(index, DeviceTensor) and index.dtype == torch.bool]
        writes_scalar = operator.overloadpacket in _INDEX_WRITES and not isinstance(args[2], DeviceTensor)
        return 0 if writes_scalar and len(indices) == 1 else len(masks)  # CUDA runs that case as masked_fill_.
    return int(bool(_VALUE_DEPENDENT_TAGS.intersection(operator.tags)) and kwargs.get("output_size") is None)


def _run_operator(operator, args, kwargs):
    """Run an ATen `operator` on the host tensors behind its device tensors, and wrap its results.

    It also checks for mixed devices, and records each read that a GPU would synchronize for.
    """
    has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in _list_tensors(args, kwargs))
    devices = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)]
    if not has_device_input and not any(map(_is_simulated, devices)):
        return operator(*args, **kwargs)
    if _is_composite(operator):  # Under inference_mode, `to` and `item` arrive without being decomposed.
        with _enable_dispatch_mode():
            return operator.decompose(*args, **kwargs)
    _check_devices(operator, args, kwargs)
    for _ in range(_count_synchronizations(operator, args, kwargs)):
        _record_host_read(1)

    host_args, host_kwargs = _map_tensors(_get_host_tensor, (args, kwargs))
    if kwargs.get("device") is not None:
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)

    if operator is aten.copy_.default and not isinstance(args[0], DeviceTensor):
        _record_host_read(args[1].numel())
        return result
    if kwargs.get("device") is not None and not _is_simulated(kwargs["device"]):
        if operator is aten._to_copy.default:
            _record_host_read(result.numel())
        return result
    mutated = {id(tensor.host_tensor): tensor for tensor in _list_mutated_tensors(operator, args, kwargs)}
    for tensor in mutated.values():
        _update_shape(tensor)
    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
        return _map_tensors(
            lambda output: mutated[id(output)] if id(output) in mutated else DeviceTensor(output), result
        )


@cache
def _is_composite(operator):
    """Return whether torch implements `operator` by decomposing it into others."""
    return torch._C._dispatch_has_kernel(operator.name()) and operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


def _update_shape(tensor):
    """After an operator such as `unsqueeze_`, or one that resized its `out` argument."""
    host_tensor = tensor.host_tensor
    if (tensor.shape, tensor.stride()) != (host_tensor.shape, host_tensor.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.resize_(host_tensor.untyped_storage().nbytes() // host_tensor.element_size())
            tensor.as_strided_(host_tensor.shape, host_tensor.stride(), host_tensor.storage_offset())
