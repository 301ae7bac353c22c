"""Writes a copy of an ONNX classifier behind each gradient-masking wrapper.

Usage: python -m benchmarks.masking MODEL.onnx OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from tests.support.masking import WRAPPERS

__all__ = ["WRAPPERS"]


def main() -> None:
    """Write a wrapped copy of the model in `sys.argv[1]` for each wrapper, to the directory in `sys.argv[2]`."""
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    model_path, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, wrap_model in WRAPPERS.items():
        wrap_model(model_path, output_directory / f"{name}.onnx")


if __name__ == "__main__":
    main()
