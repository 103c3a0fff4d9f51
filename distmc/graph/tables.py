"""Converts a graph to and from Arrow tables, and validates one that was read from storage."""

import numpy as np
import pyarrow as pa

from distmc.data.rating_scale import RatingScale
from distmc.errors import CorruptFileError
from distmc.graph.assembly import iterate_node_ranges
from distmc.graph.csr import Adjacency, Graph, make_readonly
from distmc.runtime.arrow import get_column, get_list_column, to_list_array
from distmc.runtime.kernel_cache import compile_kernel


def to_tables(graph: Graph) -> dict[str, pa.Table]:
    """Return one Arrow table per field of `graph`, keyed by field name."""
    fields = Adjacency._fields[1 : None if len(graph.clock) else 3]
    columns = [{f: to_list_array(a.indptr, getattr(a, f)) for f in fields} for a in graph[:2]]
    return dict(zip(Graph._fields, map(pa.table, [*columns, {"time": graph.clock}]), strict=True))


def from_tables(tables: dict[str, pa.Table], scale: RatingScale, location: object) -> Graph:
    """Build a graph from the result of `to_tables`, and validate it as `validate_graph` does."""
    by_user, by_item, timeline = (tables[name] for name in Graph._fields)
    times = make_readonly(get_column(timeline, "time"))
    graph = Graph(_read_adjacency(by_user), _read_adjacency(by_item), times)
    return validate_graph(graph, scale, location)


def validate_graph(graph: Graph, scale: RatingScale, location: object) -> Graph:
    """Return `graph`, or raise `CorruptFileError`, naming `location`, if its arrays are invalid.

    The kernels do no bounds checking, and a checksum can be forged.
    """
    for csr, other in (graph.adjacencies, graph.adjacencies[::-1]):
        if not (
            csr.indptr[0] == 0
            and (csr.indptr[1:] >= csr.indptr[:-1]).all()
            and csr.indptr[-1] == len(csr.neighbours) == len(csr.levels)
            and len(csr.times) == len(csr.order) == csr.indptr[-1] * bool(len(graph.clock))
            and all(
                rows.neighbours.view(np.uint32).max(initial=0) < other.node_count
                and rows.levels.max(initial=0) < len(scale)
                and _is_valid_order(rows.indptr, rows.order)
                for rows in map(csr.slice_rows, iterate_node_ranges(csr))
            )
        ):
            raise CorruptFileError(f"the graph in {location} is corrupt: invalid CSR arrays")
    return graph


def _read_adjacency(table: pa.Table) -> Adjacency:
    indptr = get_list_column(table, "neighbours")[0]
    arrays = [get_list_column(table, name)[1] for name in table.column_names]
    if "times" not in table.column_names:
        arrays += make_readonly(np.empty(0)), make_readonly(np.empty(0, np.int32))
    return Adjacency(indptr, *arrays)


@compile_kernel(nogil=True)
def _is_valid_order(indptr: np.ndarray, order: np.ndarray) -> bool:
    """Return whether every offset in `order` is within the bounds of its row."""
    for node in range(len(indptr) - 1):
        for offset in order[indptr[node] : indptr[node + 1]]:
            if not 0 <= offset < indptr[node + 1] - indptr[node]:
                return False
    return True
