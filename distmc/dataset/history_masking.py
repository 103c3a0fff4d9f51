"""Splits users' rating histories into a model's inputs and its prediction targets."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distmc.dataset.batch_sampler import compute_shard_sizes
from distmc.graph.csr import Adjacency
from distmc.graph.lookup import find_edge
from distmc.runtime.jit import kernel
from distmc.runtime.random import draw_uniform_float, mix_bits

MIN_PASS_HISTORIES = 10_000  # with fewer users, each is split several times per data pass
MAX_HISTORY_LENGTH = 4096  # a longer history is randomly subsampled to about this length
FOLD_COUNT = 16
MAX_TRUNCATED_LENGTH = 12  # maximum expected length of a history that training truncates
ROW_BYTES = 64


class UserShards:
    """Shards with the columns `user` and `draw`, which seeds the split of the user's history."""

    pass_count = None

    def __init__(self, user_count: int) -> None:
        self._user_count, self.copy_count = user_count, -(-MIN_PASS_HISTORIES // user_count)
        self.sizes = compute_shard_sizes(user_count * self.copy_count, ROW_BYTES)

    def read_shard(self, shard: int, data_pass: int) -> pa.RecordBatch:
        # Stride over all user indices in every shard, since adjacent ids are often correlated.
        row = np.arange(self.sizes[shard]) + sum(self.sizes[:shard])
        row_count = self._user_count * self.copy_count
        copy, user = np.divmod(row * _find_coprime_stride(row_count) % row_count, self._user_count)
        draw = data_pass * self.copy_count + copy
        return pa.record_batch({"user": user.astype(np.int32), "draw": draw})


def _find_coprime_stride(modulus: int) -> int:
    """Return a stride near 0.618 * `modulus` that visits every residue once."""
    return next(n for n in range(int(0.618 * modulus), modulus + 2) if np.gcd(n, modulus) == 1)


class CsrRatings(NamedTuple):
    """The ratings of several users, one CSR row each."""

    indptr: np.ndarray
    items: np.ndarray
    levels: np.ndarray


def draw_skips(
    degree_U: np.ndarray, state_U: np.ndarray, target_fraction: float, truncated_fraction: float
) -> np.ndarray:
    """Return a `skip_U` with which `split_histories` truncates `truncated_fraction` of histories.

    Half of the truncated histories become empty, to simulate cold-start users, which dense data
    does not contain.
    """
    draw_U = draw_uniform_float(~state_U, 0)
    kept_count_U = MAX_TRUNCATED_LENGTH * (2 * draw_U / max(truncated_fraction, 1e-9) - 1).clip(0)
    skip_U = (1 - target_fraction - kept_count_U / degree_U.clip(1)).clip(0)
    return np.where(draw_U < truncated_fraction, skip_U, 0)


def mask_target_folds(
    by_user: Adjacency, user_B: np.ndarray, item_B: np.ndarray
) -> tuple[CsrRatings, np.ndarray]:
    """Return input histories that exclude each pair's own rating, and each pair's history index.

    One history per rated pair would be quadratic in the user's degree. Instead, each history is
    hashed into FOLD_COUNT folds, and a rated pair gets the history without the fold of its item.
    """
    draw_B = draw_uniform_float(np.zeros(len(user_B), np.uint64), item_B)
    is_unrated_B = find_edges(by_user, user_B, item_B) < 0
    fold_B = np.where(is_unrated_B, FOLD_COUNT, (FOLD_COUNT * draw_B).astype(int))
    keys, history_B = np.unique(user_B.astype(int) * (FOLD_COUNT + 1) + fold_B, return_inverse=True)
    user_U, fold_U = np.divmod(keys, FOLD_COUNT + 1)
    users = user_U.astype(np.int32)
    zero_U = np.zeros(len(keys))
    inputs, _ = split_histories(
        by_user, users, zero_U.astype(np.uint64), fold_U / FOLD_COUNT, 1 / FOLD_COUNT, zero_U
    )
    return inputs, history_B


@kernel
def find_edges(rows: Adjacency, node_B: np.ndarray, neighbor_B: np.ndarray) -> np.ndarray:
    """Return the edge index of each (node, neighbor) pair, or -1 if there is none."""
    edge_B = np.empty(len(node_B), np.int64)
    for b, node in enumerate(node_B):
        edge_B[b] = find_edge(rows, node, neighbor_B[b])
    return edge_B


@kernel
def split_histories(
    by_user: Adjacency,
    user_U: np.ndarray,
    state_U: np.ndarray,
    low_U: np.ndarray,
    fraction: float,
    skip_U: np.ndarray,
) -> tuple[CsrRatings, CsrRatings]:
    """Split the history of each of `user_U` into inputs and targets, and return both.

    Each rating draws a uniform value, seeded by `state_U`. The rating is a target if the value is
    in `[low_U, low_U + fraction)`, is dropped if the value is in the next interval of width
    `skip_U`, and is an input otherwise.
    """
    capacity = 0
    for user in user_U:
        capacity += min(by_user.indptr[user + 1] - by_user.indptr[user], 2 * MAX_HISTORY_LENGTH)
    indptr = np.zeros((2, len(user_U) + 1), np.int64)
    items, levels = np.empty((2, capacity + 1), np.int32), np.empty((2, capacity + 1), np.uint8)
    input_count = target_count = np.uint64(0)
    for u, user in enumerate(user_U):
        state, start, end = state_U[u], by_user.indptr[user], by_user.indptr[user + 1]
        for edge in range(np.uint64(start), np.uint64(end)):
            item, level = by_user.neighbours[edge], by_user.levels[edge]
            if (
                end - start > MAX_HISTORY_LENGTH
                and draw_uniform_float(mix_bits(state), item) * (end - start) >= MAX_HISTORY_LENGTH
            ):
                continue
            # Branchless: write to both outputs, and advance at most one.
            items[0, input_count] = items[1, target_count] = item
            levels[0, input_count] = levels[1, target_count] = level
            draw = draw_uniform_float(state, item) - low_U[u]
            target_count += np.uint64((draw >= 0) & (draw < fraction))
            input_count += np.uint64((draw < 0) | (draw >= fraction + skip_U[u]))
        indptr[0, u + 1], indptr[1, u + 1] = input_count, target_count
    return (
        CsrRatings(indptr[0], items[0, :input_count], levels[0, :input_count]),
        CsrRatings(indptr[1], items[1, :target_count], levels[1, :target_count]),
    )


@kernel
def factorize_indices(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique `indices` in order of appearance, and the inverse, in linear time."""
    mask = 1
    while mask < 2 * len(indices):
        mask = 2 * mask + 1
    slots = np.zeros(mask + 1, np.uint32)  # hash table of 1 + the position in `unique`; 0 if empty
    unique, inverse, count = np.empty(len(indices), np.int64), np.empty(len(indices), np.int32), 0
    for n, index in enumerate(indices):
        slot = np.uint64(index * 0x9E3779B1 >> 16 & mask)
        while slots[slot] and unique[slots[slot] - np.uint32(1)] != index:
            slot = np.uint64(np.int64(slot) + 1 & mask)
        if not slots[slot]:
            unique[count], slots[slot], count = index, count + 1, count + 1
        inverse[n] = slots[slot] - 1
    return unique[:count], inverse
