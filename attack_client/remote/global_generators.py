"""The random generators that a user's module or dataset draws from without being given one."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the states of the generators of NumPy, `random` and, if it is imported, torch's CPU, on exit."""
    numpy_state, python_state, torch = np.random.get_state(), random.getstate(), sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        if torch:
            torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
