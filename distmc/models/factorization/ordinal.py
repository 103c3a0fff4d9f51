r"""The ordinal likelihood shared by the trained factor models:

.. math:: P(r_{ui} \le t) = \sigma\big((\theta_{ut} - p_u \cdot q_i) / \sqrt{a_u \cdot b_i}\big)

Suffixes: U users, I items, B pairs, D factors, T thresholds, S terms of the variance.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distmc.graph.csr import Graph


class UserFactors(NamedTuple):
    vector_UD: Tensor
    threshold_UT: Tensor
    variance_US: Tensor


class ItemFactors(NamedTuple):
    vector_ID: Tensor
    variance_IS: Tensor


class FactorModel(Protocol):
    """A model that computes the factors of users and items from their indices.

    Callers pass an unknown id as the OOV index, which follows the last trained index.
    """

    def compute_user_factors(
        self, user_U: np.ndarray, time_U: np.ndarray, graph: Graph
    ) -> UserFactors: ...

    def compute_item_factors(self, item_I: np.ndarray) -> ItemFactors: ...


def compute_probabilities(users: UserFactors, items: ItemFactors) -> Tensor:
    """Return each level's probability for the row-wise pairs of `users` and `items`."""
    score_B1 = (users.vector_UD * items.vector_ID).sum(1, keepdim=True)
    inverse_std_B1 = (users.variance_US * items.variance_IS).sum(1, keepdim=True).rsqrt()
    cdf_BT = ((users.threshold_UT - score_B1) * inverse_std_B1).sigmoid()
    return cdf_BT.diff(prepend=torch.zeros_like(score_B1), append=torch.ones_like(score_B1))


def compute_gaps_to_max(users: UserFactors, items: ItemFactors, gap_T: list[float]) -> Tensor:
    """Return a users-by-items matrix of the highest level minus the expected rating.

    `gap_T` holds the differences between adjacent rating levels.
    """
    inverse_std_UI = (users.variance_US @ items.variance_IS.T).rsqrt_()
    score_UI = (users.vector_UD @ items.vector_ID.T).mul_(inverse_std_UI).neg_()
    total_UI, cdf_UI = torch.zeros_like(score_UI), torch.empty_like(score_UI)
    for threshold_U1, gap in zip(users.threshold_UT.split(1, dim=1), gap_T, strict=True):
        torch.addcmul(score_UI, threshold_U1, inverse_std_UI, out=cdf_UI)
        total_UI.add_(cdf_UI.sigmoid_(), alpha=gap)
    return total_UI
