"""The Numba kernel for `compute_smooth_hinge`, on unpadded batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmc.ops.cpu.launch import to_numpy
from distmc.runtime.jit import exact_kernel


class SmoothHinge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, margin_BT: Tensor, level_B: Tensor, mask_B: None = None) -> Tensor:
        assert mask_B is None, "the Numba backend does not support padded batches"
        grad_BT = margin_BT.new_empty(margin_BT.shape)
        loss = _compute_loss_and_grad(to_numpy(margin_BT), to_numpy(level_B), to_numpy(grad_BT))
        ctx.save_for_backward(grad_BT)
        return margin_BT.new_tensor(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.saved_tensors[0], None, None


@exact_kernel
def _compute_loss_and_grad(
    margin_BT: np.ndarray, level_B: np.ndarray, grad_BT: np.ndarray
) -> float:
    loss = 0.0
    for b in range(margin_BT.shape[0]):
        for t in range(margin_BT.shape[1]):
            sign = 1.0 if t >= level_B[b] else -1.0
            z = sign * margin_BT[b, t]
            violation = 0.0 if z >= 1 else 1.0 if z <= 0 else 1 - z
            loss += 0.5 - z if z <= 0 else 0.5 * violation * violation
            grad_BT[b, t] = -sign * violation
    return loss
