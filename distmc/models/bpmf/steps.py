"""The sampler's steps over the ratings: Numba kernels on a CPU, batched PyTorch on any device.

The PyTorch implementations never synchronize with the host. Suffixes: E ratings; N nodes of one
type, M of the other; D factors, then the bias; C chunks; L slots per chunk.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular, vecdot
from torch.nn.functional import embedding, pad

from distmc.models.bpmf import kernels
from distmc.models.bpmf.kernels import FactorInputs, ImplicitInputs
from distmc.models.bpmf.layouts import BATCH_SLOTS, RatingLayout
from distmc.models.bpmf.randomness import RandomSource
from distmc.ops.backend import uses_numba
from distmc.ops.cpu.launch import to_numpy

# Partial sums per rating level, so that a GPU's atomic additions rarely contend.
ACCUMULATOR_COUNT = 1024
# Conjugate gradient iterations. On MovieLens 1M, the median error is under a tenth of the posterior
# standard deviation.
CG_ITERATIONS = 8
EPSILON = 1e-30  # replaces a zero denominator once conjugate gradients have converged


def compute_scores(users: RatingLayout, user_ND: Tensor, item_MD: Tensor) -> Tensor:
    if uses_numba(user_ND):
        arrays = to_numpy(user_ND), to_numpy(item_MD)
        return torch.from_numpy(kernels.compute_scores(users.rows, *arrays))
    left_NK = pad(user_ND, (0, 1), value=1)
    right_MK = torch.cat([_build_design_matrix(item_MD), item_MD[:, -1:]], 1)
    pairs = zip(users.node_E.split(BATCH_SLOTS), users.neighbor_E.split(BATCH_SLOTS), strict=True)
    return torch.cat([embedding(u, left_NK).mul_(embedding(i, right_MK)).sum(1) for u, i in pairs])


def add_effects(target_E: Tensor, effect_G: Tensor, group_E: Tensor) -> None:
    """Compute `target_E += effect_G[group_E]`."""
    if uses_numba(target_E):
        kernels.add_effects(*map(to_numpy, (target_E, effect_G, group_E)))
    else:
        target_E += effect_G.index_select(0, group_E)


def sum_groups(values_E: Tensor, group_E: Tensor, group_count: int) -> Tensor:
    """Sum `values_E` by `group_E`.

    Sums are float64, so that rounding from the order of GPU atomics is below float32 precision.
    """
    if uses_numba(values_E):
        arrays = to_numpy(values_E), to_numpy(group_E)
        return torch.from_numpy(kernels.sum_groups(*arrays, group_count))
    total_G = values_E.new_zeros(group_count, dtype=torch.float64)
    return total_G.index_add_(0, group_E, values_E.double())


def draw_latents(
    level_E: Tensor, bounds: Tensor, score_E: Tensor, weight_E: Tensor, uniform_E: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the latent noise and the likelihood derivatives, as `kernels.draw_latents` does."""
    if uses_numba(score_E):
        arrays = map(to_numpy, (level_E, bounds, score_E, weight_E, uniform_E))
        errors, sums = kernels.draw_latents(*arrays)
        return torch.from_numpy(errors), torch.from_numpy(sums)
    error_E, level_count = torch.empty_like(score_E), len(bounds) - 1
    totals = bounds.new_zeros(5, level_count * ACCUMULATOR_COUNT)
    for first in range(0, len(level_E), BATCH_SLOTS):
        batch = slice(first, first + BATCH_SLOTS)
        level_B = level_E[batch].long()
        error_E[batch], terms_5B = _draw_truncated_normals(
            level_B, bounds, score_E[batch], weight_E[batch], uniform_E[batch]
        )
        accumulator_B = torch.arange(len(level_B), device=level_B.device) % ACCUMULATOR_COUNT
        totals.index_add_(1, accumulator_B.add_(level_B, alpha=ACCUMULATOR_COUNT), terms_5B)
    by_level = totals.view(5, level_count, ACCUMULATOR_COUNT).sum(2)
    return error_E, pad(by_level[:3], (0, 1)) + pad(by_level[3:], (1, 0, 0, 1))


def _draw_truncated_normals(
    level_B: Tensor, bounds: Tensor, score_B: Tensor, weight_B: Tensor, uniform_B: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each rating's truncated Gaussian draw, and a (5, B) tensor of derivative terms.

    The first three rows belong to the lower bound of `level_B`, and the last two to its upper
    bound.
    """
    root_B = weight_B.double().sqrt()
    low_B = ((bounds[level_B] - score_B) * root_B).clamp_(-30, 25)
    high_B = ((bounds[1:][level_B] - score_B) * root_B).clamp_(-25, 30)
    sign_B = torch.ones_like(low_B).masked_fill_(low_B > -high_B, -1)
    # erfc is precise in the lower tail, unlike torch.special.ndtr.
    start_B, end_B = (torch.stack([low_B, high_B]) * (sign_B * -math.sqrt(0.5))).erfc_() / 2
    mass_B = end_B - start_B
    quantile_B = _compute_normal_quantile(torch.addcmul(start_B, uniform_B, mass_B))
    density_B = root_B / math.sqrt(2 * math.pi) / mass_B.abs().clamp_(min=1e-300)
    lower_B, upper_B = (density_B * (x_B.square() / -2).exp_() for x_B in (low_B, high_B))
    lower = -lower_B, lower_B * (lower_B - low_B * root_B), -lower_B * upper_B
    upper = upper_B, upper_B * (upper_B + high_B * root_B)
    return sign_B * quantile_B / root_B, torch.stack([*lower, *upper])


def _compute_normal_quantile(p: Tensor) -> Tensor:
    """Approximate `torch.special.ndtri(p)`, which CUDA would compile at run time."""
    t = (-2 * torch.minimum(p, 1 - p).clamp_(min=1e-300).log_()).sqrt_()
    x = kernels.compute_tail_quantile(t)
    return x.where(p > 0.5, -x)


def draw_factors(layout: RatingLayout, inputs: FactorInputs[Tensor]) -> Tensor:
    """Draw `factors_ND` in place and update `error_E`. Returns the conditional means."""
    factors_ND, other_MD, prior_mean_ND, precision_D, noise_ND, error_E, weight_E = inputs
    if uses_numba(factors_ND):
        arrays = FactorInputs(*map(to_numpy, inputs))
        return torch.from_numpy(kernels.draw_factors(layout.rows, layout.rating_indices, arrays))
    # The errors form an extra column, so that one product also gives the right-hand side.
    design_MK, mean_ND = pad(_build_design_matrix(other_MD), (0, 1)), torch.empty_like(factors_ND)
    prior_ND = precision_D * (prior_mean_ND - factors_ND)
    for nodes, offsets, node_C, rating_CL, neighbor_CL, mask_CL in layout.chunk_batches:
        design_CLK = embedding(neighbor_CL, design_MK)
        design_CLK[..., -1] = error_E[rating_CL]
        gram_CKK = (design_CLK * (weight_E[rating_CL] * mask_CL)[..., None]).mT @ design_CLK
        gram_NKK = torch.segment_reduce(gram_CKK, "sum", offsets=offsets, unsafe=True)
        lower_NDD, _ = cholesky_ex(gram_NKK[:, :-1, :-1] + precision_D.diag())
        target_ND1 = (gram_NKK[:, -1, :-1] + prior_ND[nodes])[..., None]
        whitened_ND1 = solve_triangular(lower_NDD, target_ND1, upper=False)
        rhs_ND2 = torch.cat([whitened_ND1, whitened_ND1 + noise_ND[nodes, :, None]], 2)
        shift_ND, change_ND = solve_triangular(lower_NDD.mT, rhs_ND2, upper=True).unbind(2)
        mean_ND[nodes] = factors_ND[nodes] + shift_ND
        factors_ND[nodes].add_(change_ND)
        change_CL = design_CLK.mul_(pad(change_ND, (0, 1))[node_C, None]).sum(2) * mask_CL
        error_E.index_add_(0, rating_CL.flatten(), change_CL.flatten(), alpha=-1)
    return mean_ND


def draw_implicit_factors(
    layout: RatingLayout, inputs: ImplicitInputs[Tensor], rng: RandomSource
) -> Tensor:
    r"""Draw `implicit_MD` in place. Returns the residual of `target_ND`, which it may overwrite.

    The Numba kernel draws one row at a time. The torch backend draws them jointly, as the solution
    of a ridge regression whose data and prior are perturbed (Papandreou and Yuille, 2010). For one
    factor, with target t, precision λ, implicit precision μ and A from `layout.implicit_design`:

    .. math:: (\lambda A^T A + \mu) y = A^T (\lambda t + \sqrt\lambda \epsilon) + \sqrt\mu \eta
    """
    target_ND, implicit_MD, precision_D, implicit_precision_D, noise_MD = inputs
    if uses_numba(target_ND):
        arrays = ImplicitInputs(*map(to_numpy, inputs))
        return torch.from_numpy(kernels.draw_implicit_factors(layout.rows, layout.columns, arrays))
    design_NM, design_MN, *_ = layout.implicit_design
    penalty_D = implicit_precision_D / precision_D
    perturbed_ND = target_ND.addcdiv(rng.draw_normal_samples(target_ND.shape), precision_D.sqrt())
    residual_MD = design_MN @ (perturbed_ND - design_NM @ implicit_MD)
    residual_MD.addcmul_(noise_MD, (penalty_D / precision_D).sqrt())
    residual_MD.addcmul_(implicit_MD, penalty_D, value=-1)
    _refine_ridge_solution(layout, penalty_D, implicit_MD, residual_MD)
    return target_ND - design_NM @ implicit_MD


def _refine_ridge_solution(
    layout: RatingLayout, penalty_D: Tensor, solution_MD: Tensor, residual_MD: Tensor
) -> None:
    """Run preconditioned conjugate gradients on each column of `solution_MD`, in place.

    Popularity gives AᵀA one dominant eigenvalue, which would amplify rounding errors. So the
    preconditioner is that rank-one term plus a diagonal, inverted by the Sherman-Morrison formula.
    """
    design_NM, design_MN, diagonal_M1, leading_M1 = layout.implicit_design
    diagonal_MD = diagonal_M1 + penalty_D
    correction_MD = leading_M1 / diagonal_MD
    correction_MD *= (1 + (leading_M1 * correction_MD).sum(0)).rsqrt()
    direction_MD, previous_D = torch.zeros_like(solution_MD), torch.ones_like(penalty_D)
    for _ in range(CG_ITERATIONS):
        overlap_D = vecdot(correction_MD, residual_MD, dim=0)
        scaled_MD = (residual_MD / diagonal_MD).addcmul_(correction_MD, overlap_D, value=-1)
        norm_D = vecdot(residual_MD, scaled_MD, dim=0)
        direction_MD = scaled_MD.addcmul_(direction_MD, norm_D / previous_D)
        product_MD = (design_MN @ (design_NM @ direction_MD)).addcmul_(direction_MD, penalty_D)
        step_D = norm_D / vecdot(direction_MD, product_MD, dim=0).clamp_(min=EPSILON)
        solution_MD.addcmul_(direction_MD, step_D)
        residual_MD.addcmul_(product_MD, step_D, value=-1)
        previous_D = norm_D.clamp_(min=EPSILON)


def _build_design_matrix(factors_MD: Tensor) -> Tensor:
    """Return `factors_MD` with ones in the bias column, as the other node type's regressors."""
    return pad(factors_MD[:, :-1], (0, 1), value=1)
