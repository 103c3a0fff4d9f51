"""Numba kernels for the Gibbs sampler's loops over the ratings.

Random numbers are passed in as arrays, and sums are taken over fixed blocks, so that no result
depends on the thread count. The last of a node's factors is its bias.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from distmc.graph.csr import Adjacency
from distmc.ops.cpu.launch import ONE, ZERO
from distmc.runtime.jit import exact_kernel, jitable, jitable_inline, parallel_kernel

BLOCK_COUNT = 64  # node n is in block n mod BLOCK_COUNT, which balances high-degree nodes
CHUNK_SIZE = 256  # ratings gathered at a time


class FactorInputs[Array](NamedTuple):
    """The arrays or tensors that a draw of one node type's factors reads and updates."""

    factors_ND: Array  # updated in place
    other_MD: Array  # the factors of the other node type
    prior_mean_ND: Array
    precision_D: Array
    noise_ND: Array  # standard normal samples
    error_E: Array  # updated in place
    weight_E: Array


class ImplicitInputs[Array](NamedTuple):
    """The arrays or tensors that a draw of one node type's implicit factors reads and updates."""

    target_ND: Array  # the centered factors; may be overwritten
    implicit_MD: Array  # updated in place
    precision_D: Array
    implicit_precision_D: Array
    noise_MD: Array  # standard normal samples


@parallel_kernel
def compute_scores(by_user: Adjacency, user_ND: np.ndarray, item_MD: np.ndarray) -> np.ndarray:
    indptr, items, rank = by_user.indptr, by_user.neighbours, user_ND.shape[1] - 1
    score_E = np.empty(len(items), np.float32)
    for block in prange(BLOCK_COUNT):
        for user in range(np.int64(block), len(user_ND), BLOCK_COUNT):
            for edge in range(indptr[user], indptr[user + 1]):
                item = np.uint32(items[edge])
                total = user_ND[user, rank] + item_MD[item, rank]
                for d in range(rank):
                    total += user_ND[user, d] * item_MD[item, d]
                score_E[edge] = total
    return score_E


@exact_kernel
def add_effects(target_E: np.ndarray, effect_G: np.ndarray, group_E: np.ndarray) -> None:
    for edge in range(len(target_E)):
        target_E[edge] += effect_G[np.uint32(group_E[edge])]


@exact_kernel
def sum_groups(values_E: np.ndarray, group_E: np.ndarray, group_count: int) -> np.ndarray:
    total_G = np.zeros(group_count)
    for edge in range(len(values_E)):
        total_G[np.uint32(group_E[edge])] += values_E[edge]
    return total_G


@jitable_inline
def _compute_normal_cdf(x: float) -> float:
    # `draw_latents` clips the infinite outer bounds to -30 (after mirroring). Skip erfc there,
    # since it is slow.
    return 0.5 * math.erfc(-x / math.sqrt(2)) if x > -30 else 0.0


@jitable_inline
def compute_tail_quantile(t: Any) -> Any:
    """Approximate the normal quantile of upper tail probability exp(-`t`² / 2) within 4.5e-4.

    The source is Abramowitz and Stegun, 26.2.23. `t` is a scalar in a Numba kernel; Python callers
    may pass a tensor.
    """
    numerator = 2.515517 + t * (0.802853 + t * 0.010328)
    return t - numerator / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))


@jitable_inline
def _compute_normal_quantile(p: float) -> float:
    x = compute_tail_quantile(math.sqrt(-2 * math.log(max(min(p, 1 - p), 1e-300))))
    return x if p > 0.5 else -x


@parallel_kernel
def draw_latents(
    level_E: np.ndarray,
    bounds: np.ndarray,
    score_E: np.ndarray,
    weight_E: np.ndarray,
    uniform_E: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw each rating's latent noise from a Gaussian truncated to the `bounds` of its level.

    Returns that noise, and an array of shape (3, len(`bounds`)) with derivatives with respect to
    `bounds`: the gradient of the log likelihood, then the diagonal and the superdiagonal of its
    negated Hessian.
    """
    error_E, sums = np.empty(len(level_E), np.float32), np.zeros((BLOCK_COUNT, 3, len(bounds)))
    size = len(level_E) // BLOCK_COUNT + 1
    for block in prange(BLOCK_COUNT):
        for edge in range(block * size, min((block + 1) * size, len(level_E))):
            level, root = level_E[edge], math.sqrt(weight_E[edge])
            low = min(max((bounds[level] - score_E[edge]) * root, -30.0), 25.0)
            high = max(min((bounds[level + 1] - score_E[edge]) * root, 30.0), -25.0)
            sign = -1.0 if low + high > 0 else 1.0  # the CDF is precise in the lower tail
            start = _compute_normal_cdf(sign * low)
            mass = _compute_normal_cdf(sign * high) - start
            error_E[edge] = sign * _compute_normal_quantile(start + uniform_E[edge] * mass) / root
            density = root / math.sqrt(2 * math.pi) / max(abs(mass), 1e-300)
            lower = density * math.exp(-low * low / 2)
            upper = density * math.exp(-high * high / 2)
            sums[block, 0, level] -= lower
            sums[block, 0, level + 1] += upper
            sums[block, 1, level] += lower * (lower - low * root)
            sums[block, 1, level + 1] += upper * (upper + high * root)
            sums[block, 2, level] -= lower * upper
    for block in range(1, BLOCK_COUNT):
        for row in range(3):
            for bound in range(len(bounds)):
                sums[0, row, bound] += sums[block, row, bound]
    return error_E, sums[0]


@parallel_kernel
def draw_factors(rows: Adjacency, rating_indices: np.ndarray, inputs: FactorInputs) -> np.ndarray:
    """Draw `inputs.factors_ND` in place, and update `inputs.error_E`.

    All factors of one node are drawn jointly. Returns their conditional means.
    """
    mean_ND = np.empty(inputs.factors_ND.shape, np.float32)
    for block in prange(BLOCK_COUNT):
        _draw_block_factors(np.int64(block), rows, rating_indices, inputs, mean_ND)
    return mean_ND


@jitable
def _draw_block_factors(
    block: int,
    rows: Adjacency,
    rating_indices: np.ndarray,
    inputs: FactorInputs,
    mean_ND: np.ndarray,
) -> None:
    factors_ND, other_MD, prior_mean_ND, precision_D, noise_ND, error_E, weight_E = inputs
    indptr, neighbors = rows.indptr, rows.neighbours
    size = factors_ND.shape[1]
    rank = size - 1
    # The errors form an extra row, so that one product also gives the right-hand side.
    gram = np.empty((size + 1, size + 1), np.float32)
    chunk = np.empty((size + 1, CHUNK_SIZE), np.float32)
    shift_D, change_D = np.empty(size, np.float32), np.empty(size, np.float32)
    for node in range(block, len(factors_ND), BLOCK_COUNT):
        first, end = indptr[node], indptr[node + 1]
        gram[:] = 0
        for start in range(first, end, CHUNK_SIZE):
            count = min(CHUNK_SIZE, end - start)
            for k in range(count):
                edge, other = rating_indices[start + k], np.uint32(neighbors[start + k])
                root = np.sqrt(weight_E[edge])
                for d in range(rank):
                    chunk[d, k] = root * other_MD[other, d]
                chunk[rank, k], chunk[size, k] = root, root * error_E[edge]
            _accumulate_gram_matrix(gram, chunk, count)
        for d in range(size):
            gram[d, d] += precision_D[d]
            gram[size, d] += precision_D[d] * (prior_mean_ND[node, d] - factors_ND[node, d])
        _factorize_cholesky(gram, size)
        for d in range(size):
            shift_D[d], change_D[d] = gram[size, d], gram[size, d] + noise_ND[node, d]
        for d in range(rank, -1, -1):
            shift, change = shift_D[d] / gram[d, d], change_D[d] / gram[d, d]
            for k in range(d):
                shift_D[k] -= gram[d, k] * shift
                change_D[k] -= gram[d, k] * change
            change_D[d], mean_ND[node, d] = change, factors_ND[node, d] + shift
            factors_ND[node, d] += change
        for entry in range(first, end):
            other, total = np.uint32(neighbors[entry]), change_D[rank]
            for d in range(rank):
                total += change_D[d] * other_MD[other, d]
            error_E[rating_indices[entry]] -= total


@jitable_inline
def _accumulate_gram_matrix(gram: np.ndarray, chunk: np.ndarray, count: int) -> None:
    """Add the lower triangle of `chunk @ chunk.T` to `gram`, in 2x4 tiles that reuse each load."""
    last = len(gram) - 1
    for i in range(0, last + 1, 2):
        a, b = np.uint32(i), np.uint32(min(i + 1, last))
        for j in range(0, i + 2, 4):
            p, q = np.uint32(j), np.uint32(min(j + 1, last))
            r, s = np.uint32(min(j + 2, last)), np.uint32(min(j + 3, last))
            ap = aq = ar = as_ = bp = bq = br = bs = ZERO
            for k in range(count):
                x, y = chunk[a, k], chunk[b, k]
                ap, aq = ap + x * chunk[p, k], aq + x * chunk[q, k]
                ar, as_ = ar + x * chunk[r, k], as_ + x * chunk[s, k]
                bp, bq = bp + y * chunk[p, k], bq + y * chunk[q, k]
                br, bs = br + y * chunk[r, k], bs + y * chunk[s, k]
            for row, totals in enumerate(((ap, aq, ar, as_), (bp, bq, br, bs))):
                for column, total in enumerate(totals):
                    if j + column <= i + row <= last:
                        gram[i + row, j + column] += total


@jitable_inline
def _factorize_cholesky(gram: np.ndarray, size: int) -> None:
    """Cholesky-factorize `gram[:size, :size]` in place, using only its lower triangle.

    The rows from `size` on are right-hand sides, which are solved by forward substitution.
    """
    for j in range(size):
        pivot = ONE
        for i in range(j, len(gram)):
            total = gram[i, j]
            for k in range(j):
                total -= gram[np.uint32(i), k] * gram[j, k]
            if i == j:
                pivot = np.sqrt(max(total, np.float32(1e-6)))
            gram[i, j] = total / pivot


@parallel_kernel
def draw_implicit_factors(
    rows: Adjacency, columns: Adjacency, inputs: ImplicitInputs
) -> np.ndarray:
    """Regress each node's `target_ND` row on the `implicit_MD` rows of its neighbors.

    Draws `implicit_MD` in place, one row at a time, and returns `target_ND`, overwritten with the
    residuals.
    """
    residual_ND, implicit_MD, precision_D, implicit_precision_D, noise_MD = inputs
    indptr, neighbors, size = rows.indptr, rows.neighbours, residual_ND.shape[1]
    root_N = np.empty(len(residual_ND), np.float32)
    for block in prange(BLOCK_COUNT):
        for node in range(np.int64(block), len(residual_ND), BLOCK_COUNT):
            root_N[node] = root = np.float32(1 / math.sqrt(indptr[node + 1] - indptr[node]))
            for edge in range(indptr[node], indptr[node + 1]):
                for d in range(size):
                    residual_ND[node, d] -= root * implicit_MD[np.uint32(neighbors[edge]), d]
    change_D = np.empty(size, np.float32)
    for other in range(len(implicit_MD)):
        nodes, squares = columns.neighbours[columns.indptr[other] : columns.indptr[other + 1]], ZERO
        for d in range(size):
            change_D[d] = ZERO
        for node in nodes:
            root = root_N[np.uint32(node)]
            squares += root * root
            for d in range(size):
                change_D[d] += root * residual_ND[np.uint32(node), d]
        for d in range(size):
            precision = implicit_precision_D[d] + precision_D[d] * squares
            prior_term = implicit_precision_D[d] * implicit_MD[other, d]
            gradient = precision_D[d] * change_D[d] - prior_term
            change_D[d] = gradient / precision + noise_MD[other, d] / np.sqrt(precision)
            implicit_MD[other, d] += change_D[d]
        for node in nodes:
            root = root_N[np.uint32(node)]
            for d in range(size):
                residual_ND[np.uint32(node), d] -= root * change_D[d]
    return residual_ND
