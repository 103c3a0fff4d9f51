import numpy as np
import pytest

from distmc.graph.build import build_graph
from distmc.graph.csr import Graph
from distmc.sampling.negatives import compute_oov_weight, sample_negatives
from tests.support import STARS, make_encoded_table

ITEM_COUNT, PAIR_COUNT, NEGATIVE_COUNT = 12, 300, 30


def test_negatives_are_uniform_over_unrated_items_with_weighted_oov_index():
    ratings = make_encoded_table([(0, item, 3) for item in range(4)])
    graph = build_graph(ratings, 1, ITEM_COUNT, STARS)
    oov_weight = compute_oov_weight(graph.by_item)
    assert oov_weight == 5

    graph = Graph(graph.by_user.add_oov_row(), graph.by_item.add_oov_row(), graph.clock)
    users, states = np.zeros(PAIR_COUNT, np.int32), np.arange(PAIR_COUNT, dtype=np.uint64) << 9
    candidates = np.full((PAIR_COUNT, 1 + NEGATIVE_COUNT), 4, np.int32)
    sample_negatives(graph, oov_weight, users, states, candidates)
    assert (candidates[:, 0] == 4).all()
    weights = np.array([0] * 5 + [1] * 7 + [oov_weight])
    expected = PAIR_COUNT * NEGATIVE_COUNT * weights / weights.sum()
    assert np.bincount(candidates[:, 1:].ravel()) == pytest.approx(expected, rel=0.1)
