"""The mapping between raw user or item ids and integer indices."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distmc.data.encoding import UNKNOWN

SEARCH_COST = 1000  # cost of one binary search, in hash table insertions


@dataclass(frozen=True)
class Vocabulary:
    """Raw ids in index order, stored as consecutive sorted segments.

    The segments are the training ids, the held-out ids, and the ids of each `add_ids` call.
    """

    raw_ids: pa.ChunkedArray
    segment_offsets: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.raw_ids)

    def __contains__(self, raw_id: str) -> bool:
        return self._find_index(raw_id) != UNKNOWN

    def encode_ids(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the index of each raw id, or UNKNOWN if it is not in the vocabulary."""
        if len(ids) * SEARCH_COST < len(self):
            return np.array([self._find_index(raw or "") for raw in ids.to_pylist()], np.int32)
        return np.array(pc.index_in(ids, value_set=self.raw_ids).fill_null(UNKNOWN))

    def decode_ids(self, indices: np.ndarray | pa.Array) -> pa.Array:
        """Return the raw id of each of `indices`."""
        if self.raw_ids.num_chunks == 1:
            return self.raw_ids.chunk(0).take(indices)
        return self.raw_ids.take(indices).combine_chunks()

    def add_ids(self, ids: pa.ChunkedArray) -> "Vocabulary":
        """Return a vocabulary with the unknown `ids` appended. Existing indices are unchanged."""
        unique_ids = ids.unique()
        new_ids = unique_ids.filter(self.encode_ids(unique_ids) == UNKNOWN).sort()
        if not len(new_ids):
            return self
        raw_ids = pa.chunked_array([*self.raw_ids.chunks, new_ids], pa.string())
        return Vocabulary(raw_ids, (*self.segment_offsets, len(self)))

    def _find_index(self, raw_id: str) -> int:
        for start, end in pairwise([*self.segment_offsets, len(self)]):
            index = bisect_left(self.raw_ids, raw_id, start, end, key=lambda value: value.as_py())
            if index < end and self.raw_ids[index].as_py() == raw_id:
                return index
        return UNKNOWN
