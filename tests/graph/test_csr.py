import numpy as np
import pytest
import scipy.sparse

from distmc.errors import DistmcError
from distmc.graph.build import build_graph
from distmc.graph.tables import from_tables, to_tables
from tests.sampling.test_uniform import generate_triples
from tests.support import STARS, make_encoded_table


def test_graph_matches_scipy():
    user, item, rating = np.array(generate_triples(3, 60, 40)).T
    time = np.arange(len(user)) // 50 % 3 * 5000
    graph = build_graph(make_encoded_table(np.c_[user, item, rating, time]), 62, 41, STARS)
    matrix = scipy.sparse.coo_array((1 + np.arange(len(user)), (user, item)), shape=(62, 41))
    for adjacency, rows in zip(graph.adjacencies, (matrix.tocsr(), matrix.tocsc()), strict=True):
        index, row = rows.data - 1, np.repeat(np.arange(adjacency.node_count), adjacency.degrees)
        order = np.lexsort((time[index], row)) - rows.indptr[row]
        np.testing.assert_equal(
            tuple(adjacency), (rows.indptr, rows.indices, rating[index] - 1, time[index], order)
        )
    assert graph.clock.tolist() == [0, 5000, 10000]


def test_graph_round_trips_through_tables_and_is_validated():
    rows = [(0, 1, 5, 9000), (1, 1, 1, 70), (0, 0, 2, np.nan)]
    graph = build_graph(make_encoded_table(rows), 2, 2, STARS)
    by_item = from_tables(to_tables(graph), STARS, "here").by_item
    assert [array.tolist() for array in by_item] == [
        *([0, 1, 3], [0, 0, 1], [1, 4, 0], [-np.inf, 9000, 70], [0, 1, 0])
    ]
    assert graph.clock.tolist() == [70, 9000]

    for field in ("neighbours", "order"):
        invalid = graph.by_item._replace(**{field: np.array([0, 0, 2], np.int32)})
        with pytest.raises(DistmcError, match="graph in here is corrupt"):
            from_tables(to_tables(graph._replace(by_item=invalid)), STARS, "here")
