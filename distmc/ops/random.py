"""Gaussian noise and dropout. Both are seeded by `torch.manual_seed`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.cpu import random


@register_kernels(numba=random.sample_gaussian_like)
def sample_gaussian_like(x_ND: Tensor) -> Tensor:
    """Return standard normal noise with the shape and device of `x_ND`."""
    return torch.randn(x_ND.shape, device=x_ND.device)


@register_kernels(numba=random.apply_dropout)
def apply_dropout(x_ND: Tensor, rate: float) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by 1 / (1 - `rate`)."""
    return F.dropout(x_ND, rate)
