"""Counter-based Gaussian noise and dropout.

Torch's CPU generator is serial, and slower than the layers that consume its output. Here each value
is a hash of its index and one key drawn from torch's generator, so it depends on
`torch.manual_seed` but not on the thread count.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from distmc.ops.cpu.launch import ZERO, to_numpy
from distmc.runtime.jit import jitable_no_alloc, parallel_kernel

_QUANTILES = torch.special.ndtri(
    (torch.arange(1 << 16, dtype=torch.float64) + 0.5) / (1 << 16)
).float()


def sample_gaussian_like(x_ND: Tensor) -> Tensor:
    """Return standard normal noise, sampled from 65,536 equiprobable quantiles."""
    noise_ND = x_ND.new_empty(x_ND.shape)
    _sample_quantiles(draw_keys(1)[0], to_numpy(_QUANTILES), to_numpy(noise_ND).ravel())
    return noise_ND


class DropoutMask(NamedTuple):
    """The parameters of a dropout mask, which the backward pass recomputes from `key`."""

    rate: float
    key: np.uint64

    @classmethod
    def from_rate(cls, rate: float) -> "DropoutMask":
        return cls(float(rate), draw_keys(1)[0] if rate else np.uint64(0))


def apply_dropout(x_ND: Tensor, rate: float) -> Tensor:
    return _Dropout.apply(x_ND, DropoutMask.from_rate(rate)) if rate else x_ND


def draw_keys(count: int) -> np.ndarray:
    """Return `count` hash keys from torch's default generator."""
    return torch.randint(2**63 - 1, (count,)).numpy().view(np.uint64)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ND: Tensor, mask: DropoutMask) -> Tensor:
        ctx.mask, out_ND = mask, x_ND.clone(memory_format=torch.contiguous_format)
        _drop_in_place(to_numpy(out_ND), *mask)
        return out_ND

    @staticmethod
    def backward(ctx: Any, grad_ND: Tensor) -> tuple[Tensor, None]:
        return _Dropout.forward(ctx, grad_ND, ctx.mask), None


@intrinsic
def _hash_index(typing_context: Any, key: Any, index: Any) -> Any:
    """Apply the MurmurHash3 finalizer to `index`, adding half of `key` before each multiplication.

    Written in LLVM IR because Numba widens every operation to 64 bits, which AVX2 cannot multiply.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32 = ir.IntType(32)
        addends = values[0], builder.lshr(values[0], values[0].type(32))
        bits = builder.trunc(values[1], int32)
        for addend, shift, factor in zip(addends, (16, 13), (0x85EBCA6B, 0xC2B2AE35), strict=True):
            bits = builder.add(bits, builder.trunc(addend, int32))
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, int32(shift))), int32(factor))
        return builder.xor(bits, builder.lshr(bits, int32(16)))

    return types.uint32(types.uint64, types.uint64), generate_code


@parallel_kernel
def _sample_quantiles(key: np.uint64, quantiles: np.ndarray, noise: np.ndarray) -> None:
    for i in prange(len(noise)):
        noise[i] = quantiles[_hash_index(key, i) >> np.uint32(16)]


@jitable_no_alloc
def drop_rows(x_ND: np.ndarray, first_row: int, rate: float, key: np.uint64) -> None:
    """Apply dropout in place to `x_ND`, the rows of a larger matrix from `first_row` on."""
    threshold, scale = np.uint32(rate * 2.0**32), np.float32(1 / (1 - rate))
    x, offset = x_ND.reshape(x_ND.size), first_row * x_ND.shape[1]
    for i in range(len(x)):
        x[i] *= scale if _hash_index(key, offset + i) >= threshold else ZERO


@parallel_kernel
def _drop_in_place(x_ND: np.ndarray, rate: float, key: np.uint64) -> None:
    for row in prange(len(x_ND)):
        n = np.int64(row)
        drop_rows(x_ND[n : n + 1], n, rate, key)
