"""The floating-point formats that a network can be computed in."""

from enum import StrEnum

from zoogate.errors import InvalidInput


class Precision(StrEnum):
    FLOAT32 = "float32"
    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


SERVED_PRECISIONS = (Precision.FLOAT32, Precision.TF32, Precision.FLOAT16)
# Fastest first. float16 and bfloat16 run at the same rate, and float16 has three more bits of mantissa.
FAST_PRECISIONS = (Precision.FLOAT16, Precision.BFLOAT16, Precision.TF32)


def parse_precision(text: str) -> Precision:
    """Return the value of --precision, or raise InvalidInput unless it is one of `SERVED_PRECISIONS`."""
    if text.lower() not in SERVED_PRECISIONS:
        raise InvalidInput(
            f"there is no --precision {text!r}.",
            code="unknown_precision",
            parameter="--precision",
            value=text,
            hint=f"Choose from: {', '.join(SERVED_PRECISIONS)}.",
        )
    return Precision(text.lower())
