"""Assigns the rows of an embedding table to ranks, and routes a batch's rows between them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmc.runtime import collectives


class RowPartition(NamedTuple):
    """Splits `row_count` rows into one contiguous range per rank."""

    row_count: int
    tensor_names: frozenset[str] = frozenset()  # the weights and optimizer state that are split

    @property
    def bounds(self) -> list[int]:
        world_size = collectives.get_world_size()
        return [rank * self.row_count // world_size for rank in range(world_size + 1)]

    @property
    def ranges(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.bounds)]

    @property
    def local_rows(self) -> range:
        return self.ranges[collectives.get_rank()]

    def take_local_rows(self, table: Tensor) -> Tensor:
        """Return this rank's rows of the complete `table`, without a reference to the others."""
        rows = self.local_rows
        return table if len(rows) == len(table) else table[rows.start : rows.stop].clone()


class RowRequest:
    """Fetches rows `index_I` from the ranks that own them. All ranks must make the same calls.

    Suffixes: I rows that this rank requests, R rows that all ranks request from it, and U distinct
    rows among those. `index_U` indexes this rank's shard.
    """

    def __init__(self, index_I: np.ndarray, partition: RowPartition, device: torch.device) -> None:
        order_I = index_I.argsort()
        sorted_I, ones = index_I[order_I].astype(np.int64), [1] * collectives.get_world_size()
        count_W = torch.from_numpy(np.diff(sorted_I.searchsorted(partition.bounds)))
        self._requested = count_W.tolist()
        self._served = collectives.exchange_rows(count_W, ones, ones).tolist()
        index_R = collectives.exchange_rows(
            torch.from_numpy(sorted_I), self._requested, self._served
        )
        index_U, position_R = (index_R - partition.local_rows.start).unique(return_inverse=True)
        self.index_U, self._position_R = index_U.to(device), position_R.to(device)
        self._order_I = torch.from_numpy(order_I).to(device)

    def fetch_rows(self, rows_UD: Tensor) -> Tensor:
        """Serve `rows_UD`, the shard's rows `index_U`, and return the rows `index_I`."""
        rows_RD = rows_UD.index_select(0, self._position_R)
        sorted_ID = collectives.exchange_rows(rows_RD, self._served, self._requested)
        return torch.empty_like(sorted_ID).index_copy_(0, self._order_I, sorted_ID)

    def reduce_gradients(self, grad_ID: Tensor) -> Tensor:
        """Return the gradients of the rows `index_U`, averaged over all ranks as in DDP."""
        sorted_ID = grad_ID.index_select(0, self._order_I)
        grad_RD = collectives.exchange_rows(sorted_ID, self._requested, self._served)
        grad_UD = grad_RD.new_zeros(len(self.index_U), grad_RD.shape[1])
        return grad_UD.index_add_(0, self._position_R, grad_RD, alpha=1 / len(self._served))
