"""Adversarial attack on attackers (AAA): perturbs the scores to mislead score-based attacks, and keeps the labels."""

from enum import StrEnum
from math import inf, pi
from typing import Annotated

import torch
from torch import Tensor

from model_server.defenses.contract import Backward, Defense, Draws, Model, bpda
from zoogate.settings import Between


class Curve(StrEnum):
    SINE = "sine"
    LINEAR = "linear"


def apply_aaa(
    model: Model,
    images: Tensor,
    draws: Draws,
    *,
    period: Annotated[float, Between(0.01, 1000)] = 6.0,
    curve: Curve = Curve.SINE,
    backward: Backward = Backward.STAND_IN,
) -> Tensor:
    """Shift the top logit so that the margin's local trend is reversed (Chen et al. 2022).

    Return the logits of `model`, with the same label. The margin between the top two is reversed within intervals of
    `period` logits. `curve` is the shape of the reversal: a sine wave, or a reflection about the interval's center.
    `backward` selects the gradient: that of the unchanged logits (BPDA), or the exact one.
    """
    logits = model(images)
    top_logit, second_logit = logits.topk(2, dim=1).values.split(1, dim=1)
    margin = top_logit - second_logit
    offset = margin - ((margin / period).floor() + 0.5) * period
    if curve == Curve.LINEAR:
        output_margin = margin - 2 * offset
    else:
        output_margin = margin - 0.7 * period * torch.sin(pi * (1 - 2 * offset / period))
    # Rounding must not change the label.
    min_top_logit = second_logit.detach().nextafter(torch.full_like(second_logit, inf))
    shifted_logit = torch.where(
        margin.isfinite(), torch.maximum(second_logit + output_margin, min_top_logit), top_logit
    )
    return bpda(logits.scatter(1, logits.argmax(dim=1, keepdim=True), shifted_logit), logits, backward)


DEFENSE = Defense(apply_aaa, stand_in="the unchanged logits", on_output=True)
