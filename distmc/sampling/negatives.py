"""Negative sampling for the ranking loss. Suffixes: G pairs, C candidates."""

import numpy as np

from distmc.graph.csr import Adjacency, Graph
from distmc.graph.lookup import find_edge
from distmc.runtime.jit import kernel
from distmc.runtime.random import draw_uniform_float, mix_bits

MAX_ATTEMPTS = 8  # draws per negative to find an item that the user has not rated


def compute_oov_weight(by_item: Adjacency) -> int:
    """Return 1 plus the number of items with exactly one rating.

    Such an item has the features of an unknown item while its rating is hidden. Unless negatives
    are unknown items as often as positives, the ranker learns to rank unknown items first.
    """
    return 1 + int((by_item.degrees == 1).sum())


@kernel
def sample_negatives(
    graph: Graph, oov_weight: int, user_G: np.ndarray, state_G: np.ndarray, candidate_GC: np.ndarray
) -> None:
    """Fill `candidate_GC`, after its first column, with other items that the user has not rated.

    Draws are uniform, except that the last item of `graph`, the OOV index, has weight `oov_weight`.
    """
    oov_index = len(graph.by_item.indptr) - 2
    for g, user in enumerate(user_G):
        state = mix_bits(state_G[g])
        for c in range(1, candidate_GC.shape[1]):
            candidate_GC[g, c] = oov_index
            for attempt in range(MAX_ATTEMPTS):
                draw = draw_uniform_float(state, c * MAX_ATTEMPTS + attempt)
                item = min(int(draw * (oov_index + oov_weight)), oov_index)
                if item != candidate_GC[g, 0] and find_edge(graph.by_user, user, item) < 0:
                    candidate_GC[g, c] = item
                    break
