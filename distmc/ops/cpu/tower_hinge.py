"""The training loss of the published Deep MMMF and its three towers, fused into one autograd node.

The unfused ops are too small to parallelize, and dispatch overhead dominates their cost.
Shape suffixes: B pairs, D factors, T thresholds, R levels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distmc.ops.cpu.launch import ZERO, to_numpy
from distmc.ops.cpu.tower import TowerInputs, TowerPass
from distmc.runtime.jit import parallel_kernel


def compute_tower_hinge(
    towers: Sequence[TowerInputs],
    level_B: Tensor,
    levels_R: Tensor,
    logit_per_margin: float,
    global_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the expected ratings and the predicted levels.

    The loss is `compute_smooth_hinge` of θ − u · v, divided by `global_size`. `towers` produce u, v
    and θ, in that order, and each must satisfy `fits_kernels`.
    """
    weights = (weight for tower in towers for weight in (tower.table_CD, *tower.parameters))
    options = towers, to_numpy(level_B), to_numpy(levels_R), logit_per_margin, global_size
    return _TowerHinge.apply(options, *weights)


class _TowerHinge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple, *weights: Tensor) -> tuple[Tensor, ...]:
        towers, level_B, levels_R, logit_per_margin, ctx.global_size = options
        ctx.passes = [TowerPass(tower) for tower in towers]
        for tower in ctx.passes:
            tower.run_forward()
        outputs = (tower.out_NH for tower in ctx.passes)
        ctx.grad_BT, loss_B, *predictions = _forward(*outputs, level_B, levels_R, logit_per_margin)
        loss = np.array(loss_B.sum() / ctx.global_size, np.float32)
        results = tuple(map(torch.from_numpy, (loss, *predictions)))
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        user, item, _ = ctx.passes
        grads, buffers = zip(*(tower.allocate_gradients() for tower in ctx.passes), strict=True)
        grad_BT = ctx.grad_BT * np.float32(grad.item() / ctx.global_size)
        grad_outputs = *_backward(user.out_NH, item.out_NH, grad_BT), grad_BT
        for tower, buffer, grad_output in zip(ctx.passes, buffers, grad_outputs, strict=True):
            tower.run_backward(buffer, grad_output)
        return None, *(tensor for tensors in grads for tensor in tensors)


@parallel_kernel
def _forward(
    user_BD: np.ndarray,
    item_BD: np.ndarray,
    threshold_BT: np.ndarray,
    level_B: np.ndarray,
    levels_R: np.ndarray,
    logit_per_margin: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    grad_BT, loss_B = np.empty_like(threshold_BT), np.empty(len(level_B))
    prediction_B, predicted_level_B = np.empty(len(level_B)), np.empty(len(level_B), np.int64)
    for b in prange(len(level_B)):
        score, loss, prediction, predicted_level = ZERO, 0.0, levels_R[0], 0
        for d in range(user_BD.shape[1]):
            score += user_BD[b, d] * item_BD[b, d]
        for t in range(threshold_BT.shape[1]):
            margin, sign = threshold_BT[b, t] - score, 1.0 if t >= level_B[b] else -1.0
            z = sign * margin
            violation = 0.0 if z >= 1 else 1.0 if z <= 0 else 1 - z
            loss += 0.5 - z if z <= 0 else 0.5 * violation * violation
            grad_BT[b, t] = -sign * violation
            gap = levels_R[t + 1] - levels_R[t]
            prediction += gap / (1 + math.exp(logit_per_margin * margin))
            predicted_level += margin <= 0
        loss_B[b], prediction_B[b], predicted_level_B[b] = loss, prediction, predicted_level
    return grad_BT, loss_B, prediction_B, predicted_level_B


@parallel_kernel
def _backward(
    user_BD: np.ndarray, item_BD: np.ndarray, grad_BT: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    grad_user_BD, grad_item_BD = np.empty_like(user_BD), np.empty_like(item_BD)
    for b in prange(len(grad_BT)):
        grad_score = ZERO
        for t in range(grad_BT.shape[1]):
            grad_score -= grad_BT[b, t]
        for d in range(user_BD.shape[1]):
            grad_user_BD[b, d] = grad_score * item_BD[b, d]
        for d in range(user_BD.shape[1]):
            grad_item_BD[b, d] = grad_score * user_BD[b, d]
    return grad_user_BD, grad_item_BD
