"""Imports attacks that are published as repositories, and not as packages, from the directory ZOOGATE_PEER_SOURCES."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from io import StringIO
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

from torch import Tensor, nn


@cache
def import_original_module(directory_name: str, module_name: str) -> ModuleType:
    """Import `module_name` from a clone. Its sibling modules leave `sys.modules`, as their names recur in others."""
    if "ZOOGATE_PEER_SOURCES" not in os.environ:
        raise SystemExit("Set ZOOGATE_PEER_SOURCES to the directory of the clones that docs/performance.md lists.")
    directory = Path(os.environ["ZOOGATE_PEER_SOURCES"], directory_name)
    sys.modules["line_profiler"] = ModuleType("line_profiler")  # ADBA imports it for its command line.
    with patch.object(sys, "path", [str(directory), *sys.path]):
        module = import_module(module_name)
    for path in directory.iterdir():
        sys.modules.pop(path.stem, None)
    return module


@contextmanager
def adapt_model(model: nn.Module) -> Iterator[SimpleNamespace]:
    """Yield `model` with the methods that the attacks call. Their tensors stay on the CPU, and they print nothing.

    Queries are clipped to [0,1], so that each of them can count as an adversarial example.
    """

    def compute_logits(points: Tensor) -> Tensor:
        logits: Tensor = model(points.detach().clamp(0, 1).view(-1, *points.shape[-3:]))
        return logits

    with patch.object(Tensor, "cuda", lambda tensor: tensor), redirect_stdout(StringIO()):
        yield SimpleNamespace(forward=compute_logits, predict_label=lambda points: compute_logits(points).argmax(dim=1))
