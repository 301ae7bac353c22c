"""The example of docs/defenses.md at commit eaab81f. Do not edit it."""

from typing import Annotated

from torch import Tensor
from torch.nn.functional import pad

from model_server.defenses.contract import Defense, Draws, Model, bpda
from zoogate.settings import Between


def median(model: Model, images: Tensor, draws: Draws, *, size: Annotated[int, Between(2, 9)] = 3) -> Tensor:
    """Replace each pixel by the median of its neighbourhood."""
    padded = pad(images, [size // 2, (size - 1) // 2] * 2, mode="reflect")
    windows = padded.unfold(2, size, 1).unfold(3, size, 1).flatten(-2)
    return model(bpda(windows.median(dim=-1).values, stand_in=images))


DEFENSE = Defense(median, stand_in="identity")
