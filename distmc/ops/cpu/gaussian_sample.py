"""Numba kernels for `sample_latent`."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distmc.ops.cpu.launch import HALF, ONE, ZERO, to_numpy
from distmc.runtime.jit import parallel_kernel

MAX_LOG_STD = np.float32(2)
_MAX_STD = np.exp(MAX_LOG_STD)


class GaussianSample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moments_N2H: Tensor, noise_NH: Tensor) -> tuple[Tensor, Tensor]:
        std_NH = moments_N2H.chunk(2, dim=1)[1].exp()  # clamped in the kernels
        z_NH, divergence_N = torch.empty_like(noise_NH), noise_NH.new_empty(len(noise_NH))
        _forward(*map(to_numpy, (moments_N2H, std_NH, noise_NH, z_NH, divergence_N)))
        ctx.save_for_backward(moments_N2H, std_NH, noise_NH)
        return z_NH, divergence_N

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor, grad_N: Tensor) -> tuple[Tensor, None]:
        grad_N2H = grad_NH.new_empty(ctx.saved_tensors[0].shape)
        _backward(*map(to_numpy, (*ctx.saved_tensors, grad_NH, grad_N, grad_N2H)))
        return grad_N2H, None


@parallel_kernel
def _forward(
    moments_N2H: np.ndarray,
    std_NH: np.ndarray,
    noise_NH: np.ndarray,
    z_NH: np.ndarray,
    divergence_N: np.ndarray,
) -> None:
    width = z_NH.shape[1]
    for n in prange(len(z_NH)):
        divergence = ZERO
        for h in range(width):
            mean, std = moments_N2H[n, h], min(std_NH[n, h], _MAX_STD)
            log_std = min(moments_N2H[n, np.uint64(width + h)], MAX_LOG_STD)
            z_NH[n, h] = mean + noise_NH[n, h] * std
            divergence += HALF * (mean * mean + std * std - ONE) - log_std
        divergence_N[n] = divergence


@parallel_kernel
def _backward(
    moments_N2H: np.ndarray,
    std_NH: np.ndarray,
    noise_NH: np.ndarray,
    grad_NH: np.ndarray,
    grad_N: np.ndarray,
    grad_N2H: np.ndarray,
) -> None:
    width = grad_NH.shape[1]
    for n in prange(len(grad_NH)):
        grad_divergence = grad_N[n]
        log_std_H, grad_log_std_H = moments_N2H[n, width:], grad_N2H[n, width:]
        for h in range(width):
            grad_N2H[n, h] = grad_NH[n, h] + grad_divergence * moments_N2H[n, h]
        for h in range(width):
            std = std_NH[n, h]
            grad = grad_NH[n, h] * noise_NH[n, h] * std + grad_divergence * (std * std - ONE)
            grad_log_std_H[h] = grad if log_std_H[h] <= MAX_LOG_STD else ZERO
