"""Runs a module in evaluation mode, and leaves it exactly as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn

from zoogate.errors import InvalidInput


@contextmanager
def isolate_module(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, with copies in place of its parameters and buffers, until the exit.

    So neither its `forward` nor an overridden `train` can change the values or gradients of the original tensors. Raise
    an error if its tensors are not materialized.
    """
    _require_materialized(module)
    with ExitStack() as stack:
        _substitute_copies(module, stack)
        modes = {submodule: submodule.training for submodule in module.modules() if hasattr(submodule, "training")}
        stack.callback(_restore_modes, modes)
        with suppress(NotImplementedError):  # The mode of a module from torch.export is fixed.
            module.eval()
        yield


def _require_materialized(module: nn.Module) -> None:
    """Raise InvalidInput if a parameter or a buffer of `module` is lazy, or on the meta device."""
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InvalidInput(
                f"the module's tensor {name!r} has no values: it is lazy, or on the meta device.",
                code="module_not_materialized",
                parameter="model",
                value=name,
                hint="Load the module's weights first.",
            )


def _substitute_copies(module: nn.Module, stack: ExitStack) -> None:
    """Replace the parameters, buffers and inference-mode tensors of `module` by copies, until `stack` is closed.

    Tied tensors stay tied.
    """
    copies: dict[int, Tensor] = {}
    slots: list[tuple[Any, str, Tensor]] = []
    for submodule in module.modules():
        for registry in (submodule._parameters, submodule._buffers):
            slots += [(registry, name, tensor) for name, tensor in registry.items() if tensor is not None]
        # Autograd rejects a tensor that was created in inference mode, and accepts its copy.
        attributes = vars(submodule)
        slots += [
            (attributes, name, value)
            for name, value in attributes.items()
            if isinstance(value, Tensor) and value.is_inference()
        ]
    with torch.inference_mode(False):
        for registry, name, tensor in slots:
            if id(tensor) not in copies:
                copies[id(tensor)] = _copy_tensor(tensor)
            stack.callback(setitem, registry, name, tensor)
            registry[name] = copies[id(tensor)]


def _copy_tensor(tensor: Tensor) -> Tensor:
    """Return a detached copy of `tensor` with its Python attributes. A parameter stays a parameter."""
    values = tensor.detach().clone()
    copy = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(copy).update(vars(tensor))  # Pruning and quantization libraries attach their state to a parameter.
    return copy


def _restore_modes(modes: dict[nn.Module, bool]) -> None:
    """Set each module's `training` flag to its value in `modes`, which lists parents before children.

    An overridden `train` is called, so that it can undo what `eval` did.
    """
    try:
        for submodule, is_training in modes.items():
            if submodule.training != is_training:
                submodule.train(is_training)
    finally:
        for submodule, is_training in modes.items():
            submodule.training = is_training
