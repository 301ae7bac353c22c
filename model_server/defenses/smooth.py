"""Randomised smoothing."""

from math import log

import torch
from torch import Tensor

from model_server.defenses.contract import Defense, Draws, Model, Passes, Sigma, bpda, sample_logits
from model_server.defenses.noise import apply_noise


def apply_smooth(model: Model, images: Tensor, draws: Draws, *, sigma: Sigma = 0.25, passes: Passes = 100) -> Tensor:
    """Return the vote of many noisy copies (Cohen et al. 2019).

    The logits are the log of each class's fraction of the votes. An extra half vote is distributed by the mean softmax:
    it breaks ties and keeps every logit finite, and cannot outweigh a whole vote. `sigma` is the noise's standard
    deviation, and `passes` the number of copies. The gradient is that of the log of the mean softmax.
    """
    logits = sample_logits(lambda copies: apply_noise(model, copies, draws, sigma=sigma), images, passes)
    log_mean_softmax = logits.log_softmax(dim=2).logsumexp(dim=1) - log(passes)
    votes = torch.zeros_like(log_mean_softmax).scatter_add(1, logits.argmax(dim=2), torch.ones_like(logits[..., 0]))
    log_vote_fractions = torch.logaddexp(votes.log(), log_mean_softmax + log(0.5)) - log(passes + 0.5)
    return bpda(log_vote_fractions, log_mean_softmax)


DEFENSE = Defense(apply_smooth, random=True, stand_in="the log of the mean softmax")
