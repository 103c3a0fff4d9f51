"""A running summary of the sampler's draws, whose size is independent of their count.

Factors are identified only up to rotation, so they cannot be averaged over many draws. Instead,
the summary stores the mean score matrix as a truncated SVD. Each node type has one extra row, for
ids with no ratings. In the saved keys, `doubt` is a posterior variance and `steadiness` a noise
precision.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distmc.graph.csr import Graph
from distmc.models.bpmf.gibbs import GibbsSampler, State
from distmc.models.bpmf.temporal_effects import TIME_WINDOWS, compute_window_keys
from distmc.models.factorization.ordinal import ItemFactors, UserFactors

RANK_MULTIPLIER = 3  # the summary's rank, as a multiple of the sampler's
# An uncertain variance gives the latent value heavier tails than a Gaussian. A logistic CDF of
# this slope has such tails, and otherwise stays close to the normal CDF.
LOGITS_PER_STD = 1.74


def summarize_iterations(sampler: GibbsSampler, iterations: Iterable[State]) -> State:
    """Average consecutive `iterations`, the results of `sampler.run_iteration`.

    `iterations` must be lazy, because `sampler.state` is read after each one.
    """
    sums: State = {}
    count = 0
    for means in iterations:
        count += 1
        for name, values in _summarize_draw(sampler, means).items():
            sums[name] = sums[name] + values if name in sums else values
    keys = {f"{effects.name}.keys": effects.keys for effects in sampler.temporal_effects}
    return {name: (total / count).float() for name, total in sums.items()} | keys


def _summarize_draw(sampler: GibbsSampler, means: State) -> State:
    drawn, summary = sampler.state, {"cutpoints": means["cutpoints"]}
    for layout in sampler.layouts:
        name = layout.name
        mean_ND, drawn_ND = means[f"{name}.factors"], drawn[f"{name}.factors"]
        # A factor's variance is scaled by the mean square of the other node type's factor that
        # multiplies it. Only users take that from the draws, so that the product of the user and
        # item variances is counted once.
        source = drawn if name == "user" else means
        scale_D = source[f"{layout.other}.factors"].square().mean(0)
        scale_D[-1:].fill_(1)
        # An unknown id is most similar to low-degree nodes, so weight by inverse degree.
        weight_N = layout.degree_N.reciprocal()
        weight_N /= weight_N.sum()
        default_D, precision_N = weight_N @ mean_ND, drawn[f"{name}.steadiness"]
        variance_N = (drawn_ND - mean_ND).square_() @ scale_D
        default_variance = weight_N @ (drawn_ND - default_D).square_() @ scale_D
        summary |= {
            f"{name}.vectors": _append_row(mean_ND[:, :-1], default_D[:-1]),
            f"{name}.bias": _append_row(mean_ND[:, -1], default_D[-1]),
            f"{name}.doubt": _append_row(variance_N, default_variance),
            f"{name}.steadiness": _append_row(precision_N, weight_N @ precision_N),
        }
    for name in (effects.name for effects in sampler.temporal_effects):
        mean_G, drawn_G = means[f"{name}.effects"], drawn[f"{name}.effects"]
        variances = torch.stack([drawn_G, drawn_G - mean_G]).square_().mean(1)  # unseen, seen keys
        summary |= {f"{name}.effects": mean_G, f"{name}.doubt": variances}
    return summary


def _append_row(rows: Tensor, row: Tensor) -> Tensor:
    return torch.cat([rows, row[None]])


def merge_summaries(running: State, latest: State, weight: float) -> State:
    """Return the weighted mean of two summaries, in which `latest` has the weight `weight`."""
    merged = {}
    for name, values in latest.items():
        if name.endswith(".keys"):
            merged[name] = values
        elif name.endswith(".vectors"):
            merged[name] = torch.hstack([(1 - weight) ** 0.5 * running[name], weight**0.5 * values])
        else:
            merged[name] = (1 - weight) * running[name] + weight * values
    rank = RANK_MULTIPLIER * latest["user.vectors"].shape[1]
    user_NK, item_MK = _truncate_rank(merged["user.vectors"], merged["item.vectors"], rank)
    return merged | {"user.vectors": user_NK, "item.vectors": item_MK}


def _truncate_rank(left_NK: Tensor, right_MK: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the best rank-`rank` factors of `left_NK @ right_MK.T`, without forming it."""
    (left_NK, left_KK), (right_MK, right_KK) = torch.linalg.qr(left_NK), torch.linalg.qr(right_MK)
    # Run on the CPU: the matrix is small, and a GPU's Jacobi SVD is less accurate.
    decomposition = torch.linalg.svd((left_KK @ right_KK.T).cpu(), full_matrices=False)
    u, singular_values, vt = (part.to(left_NK.device) for part in decomposition)
    root = singular_values[:rank].sqrt()
    return left_NK @ (u[:, :rank] * root), right_MK @ (vt[:rank].T * root)


@dataclass(frozen=True)
class Posterior:
    """The `FactorModel` of a posterior summary. The vectors' last two entries hold the biases.

    Rows are looked up on the host, and the factors are returned on `device`.
    """

    state: dict[str, np.ndarray]
    device: torch.device

    def compute_user_factors(
        self, user_U: np.ndarray, time_U: np.ndarray, graph: Graph
    ) -> UserFactors:
        state, one_U = self.state, np.ones(len(user_U), np.float32)
        vector_UD, bias_U, precision_U, variance_U = self._get_rows("user", user_U)
        for window in (window for window in TIME_WINDOWS if f"{window}.keys" in state):
            keys_G, key_U = state[f"{window}.keys"], compute_window_keys(window, user_U, time_U)
            index_U = keys_G.searchsorted(key_U).clip(max=len(keys_G) - 1)
            seen_U = (keys_G[index_U] == key_U) & np.isfinite(time_U)
            bias_U += seen_U * state[f"{window}.effects"][index_U]
            variance_U += state[f"{window}.doubt"][seen_U.astype(int)]
        return UserFactors(
            self._stack_columns(vector_UD, bias_U, one_U),
            torch.from_numpy(state["cutpoints"]).to(self.device).expand(len(user_U), -1),
            self._stack_columns(1 / precision_U, variance_U, one_U) / LOGITS_PER_STD**2,
        )

    def compute_item_factors(self, item_I: np.ndarray) -> ItemFactors:
        vector_ID, bias_I, precision_I, variance_I = self._get_rows("item", item_I)
        one_I = np.ones(len(item_I), np.float32)
        return ItemFactors(
            self._stack_columns(vector_ID, one_I, bias_I),
            self._stack_columns(1 / precision_I, one_I, variance_I),
        )

    def _get_rows(self, node_type: str, indices: np.ndarray) -> list[np.ndarray]:
        names = ("vectors", "bias", "steadiness", "doubt")
        return [self.state[f"{node_type}.{name}"][indices] for name in names]

    def _stack_columns(self, *columns: np.ndarray) -> Tensor:
        return torch.from_numpy(np.column_stack(columns)).float().to(self.device)
