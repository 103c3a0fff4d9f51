"""Activation functions for Numba kernels. Torch's CPU tanh is five times slower."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.ops.cpu.launch import ONE, ZERO
from distmc.runtime.jit import jitable_no_alloc

LINEAR, TANH, RELU, LEAKY_RELU = range(4)
TORCH_ACTIVATIONS: list[Callable[..., Tensor]] = [torch.positive, F.tanh, F.relu, F.leaky_relu]

LEAKY_SLOPE = np.float32(0.01)

_TANH_LIMIT = np.float32(9)
_SLOPES = np.array([1, np.nan, 0, LEAKY_SLOPE], np.float32)  # for negative inputs, by activation


def _expand_lambert_fraction(depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of polynomials P and Q, from `depth` terms of Lambert's fraction.

    tanh x ≈ x P(x²) / Q(x²) = x / (1 + x² / (3 + x² / (5 + …)))
    """
    square = np.polynomial.Polynomial([0, 1])
    numerator, denominator = square**0, square**0 * (2 * depth - 1)
    for odd in range(2 * depth - 3, 0, -2):
        numerator, denominator = denominator, odd * denominator + square * numerator
    scale = denominator.coef[0]
    p, q = numerator.coef / scale, denominator.coef / scale
    return p.astype(np.float32), q.astype(np.float32)


_P, _Q = _expand_lambert_fraction(13)


@jitable_no_alloc
def apply_activation(x_NH: np.ndarray, activation: int) -> None:
    """Apply `activation` in place. The absolute error of tanh is at most 1e-6."""
    values, slope = x_NH.reshape(x_NH.size), _SLOPES[activation]
    if activation == TANH:
        for i in range(len(values)):
            x = _TANH_LIMIT if values[i] > _TANH_LIMIT else values[i]
            x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
            s, p, q = x * x, _P[6], _Q[6]
            for power in range(5, -1, -1):
                p, q = p * s + _P[power], q * s + _Q[power]
            values[i] = x * p / q
    elif activation != LINEAR:
        for i in range(len(values)):
            values[i] *= ONE if values[i] > ZERO else slope


@jitable_no_alloc
def apply_activation_backward(
    grad_NH: np.ndarray, grad_out_NH: np.ndarray, out_NH: np.ndarray, activation: int
) -> None:
    size, slope = grad_NH.size, _SLOPES[activation]
    grad, grad_out, out = grad_NH.reshape(size), grad_out_NH.reshape(size), out_NH.reshape(size)
    if activation == TANH:
        for i in range(size):
            grad[i] = grad_out[i] * (ONE - out[i] * out[i])
    else:
        for i in range(size):
            grad[i] = grad_out[i] * (ONE if out[i] > ZERO else slope)
