"""Contrastive and ordinal losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.cpu.hinge_loss import SmoothHinge

MASKED_LOGIT = -1e4  # finite, to keep the loss of padding examples finite


def compute_info_nce(
    first_2BH: Tensor,
    second_G2H: Tensor,
    temperature: float,
    offset: int,
    mask_G: Tensor | None = None,
) -> Tensor:
    """Return each local example's InfoNCE loss between two views, summed over users and items.

    `first_2BH` holds one view's user embeddings, then its item embeddings. `second_G2H` holds the
    other view's for all G examples of the global batch, in which the local ones start at `offset`.
    Examples where `mask_G` is zero are excluded from the negatives.
    """
    second_2HG = F.normalize(second_G2H, dim=2).permute(1, 2, 0)
    logit_2BG = (F.normalize(first_2BH, dim=2) / temperature) @ second_2HG
    if mask_G is not None:
        logit_2BG = logit_2BG + MASKED_LOGIT * (1 - mask_G)
    return -logit_2BG.log_softmax(2).diagonal(offset, 1, 2).sum(0)


@register_kernels(numba=SmoothHinge.apply)
def compute_smooth_hinge(
    margin_BT: Tensor, level_B: Tensor, mask_B: Tensor | None = None
) -> Tensor:
    r"""Return the smooth hinge loss, summed over examples and thresholds (Rennie and Srebro, 2005).

    .. math:: \sum_r h(T_r (\theta_r - x)), \quad
              h(z) = \tfrac12 \min(1, \max(0, 1 - z))^2 + \max(0, -z)

    `margin_BT` is θ − x. T is +1 for the thresholds above the example's level, and −1 below it.
    Examples where `mask_B` is zero are ignored.
    """
    above_BT = torch.arange(margin_BT.shape[1], device=margin_BT.device) >= level_B[:, None]
    z_BT = margin_BT.where(above_BT, -margin_BT)
    # For z <= 1, h(z) is the Huber loss of z - 1.
    loss_BT = F.huber_loss(z_BT.clamp(max=1), torch.ones_like(z_BT), reduction="none")
    return (loss_BT if mask_B is None else loss_BT * mask_B[:, None]).sum()
