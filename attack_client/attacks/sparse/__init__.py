"""The searches under L0 and L1, whose best perturbations change few values by as much as [0,1] allows."""

from attack_client.engine.norms import L0_NORM, L1_NORM

SPARSE_NORMS = (L0_NORM, L1_NORM)
