"""Types for the settings of attacks. Each carries the range that `--set` accepts."""

from typing import Annotated

from zoogate.settings import Between

Fraction = Annotated[float, Between(0, 1)]
StepSize = Annotated[float, Between(1e-6, 2)]  # As a multiple of eps.
Positive = Annotated[float, Between(1e-9, 1e9)]
SampleCount = Annotated[int, Between(2, 10_000)]
SideLength = Annotated[int, Between(2)]  # In pixels.
