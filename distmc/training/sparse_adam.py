"""Row-wise AdamW for embedding tables that are too large to update densely at every step."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from distmc.models.batch import move_to_device
from distmc.ops.ragged import find_distinct_values
from distmc.ops.sparse_adam import gather_updated_rows, scatter_rows
from distmc.runtime import collectives
from distmc.training.adam import BETAS, EPSILON, AdamOptions
from distmc.training.partition import RowPartition, RowRequest

# The factor by which Adam's update of a row shrinks in each step without a gradient.
_MOMENTUM_DECAY = BETAS[0] / math.sqrt(BETAS[1])
_TAIL_STEPS = 160  # steps without a gradient, after which a row's update is below float32 precision
_FLUSH_ROWS = 1 << 16
ROW_STATE = ("first", "second", "last")  # the entries of `state_dict` with one row per table row


class SparseAdamW:
    """AdamW whose computation and communication are proportional to the rows that a step reads.

    Dense AdamW also updates rows without a gradient, through weight decay and momentum. Here those
    updates are deferred, and applied in closed form when the row is next read. The result equals
    dense AdamW's, except for the weight decay on the deferred momentum updates. An L2 penalty has
    no closed form, and applies only to the rows that are read.

    All counters are tensors on the table's device, so that a CUDA graph can replay a step.

    With a `partition`, `table_CD` is this rank's shard. Otherwise every rank has the whole table.
    """

    def __init__(
        self,
        table_CD: Tensor,
        options: AdamOptions,
        epoch_steps: int,
        partition: RowPartition | None = None,
    ) -> None:
        self._partition = partition if collectives.get_world_size() > 1 else None
        self._state = table_CD.detach(), torch.zeros_like(table_CD), torch.zeros_like(table_CD)
        self._options, self._device = options, table_CD.device
        with self._device:
            # The total step count, and the count since the last `flush_updates`.
            self._steps = torch.zeros(2, dtype=torch.int64)
            # The value of `_steps[1]` at each row's last update.
            self._last_step_C = torch.zeros(len(table_CD), dtype=torch.int64)
            # Both are indexed by a value t of `_steps[1]`. `_deferred_rate[t]` is the momentum step
            # size accumulated since step t, and `_log_decay[t]` is the log of the cumulative weight
            # decay up to step t.
            self._deferred_rate = torch.zeros(epoch_steps + 1, dtype=torch.float64)
            self._log_decay = torch.zeros_like(self._deferred_rate)
            self._log_beta_2 = torch.tensor(BETAS, dtype=torch.float64).log()
            self._age_T = torch.arange(1, _TAIL_STEPS + 1)
            self._tail_T = _MOMENTUM_DECAY ** self._age_T.double()

    def gather_rows(self, index_I: np.ndarray | Tensor) -> Tensor:
        """Return rows `index_I` with deferred updates applied. All workers must call this."""
        if self._partition:
            self._request = RowRequest(cast(np.ndarray, index_I), self._partition, self._device)
            self._index_U, position_I = self._request.index_U, None
        else:
            self._index_U, position_I = self._find_union(index_I)
        self._rows = self._gather_updated_state(self._index_U)
        weight = self._request.fetch_rows(self._rows[0]) if self._partition else self._rows[0]
        self._leaf = weight.requires_grad_()
        return weight if position_I is None else weight.index_select(0, position_I)

    def read_rows(self, index_I: np.ndarray | Tensor) -> Tensor | None:
        """Fetch rows `index_I` after `flush_updates`; return None if this rank has every row."""
        if not self._partition:
            return None
        request = RowRequest(cast(np.ndarray, index_I), self._partition, self._device)
        return request.fetch_rows(self._state[0].index_select(0, request.index_U))

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """Update the gathered rows. Gradients are averaged over the workers, as in DDP."""
        self._steps += 1
        total_steps, now_1 = self._steps[0], self._steps[1:]
        grad = cast(Tensor, self._leaf.grad)
        reduce = self._request.reduce_gradients if self._partition else collectives.all_reduce_mean
        state = [[rows_UD] for rows_UD in self._rows]
        self._options.apply_update(state, [reduce(grad)], total_steps, learning_rate)
        scatter_rows(self._index_U, self._state, self._rows)
        first_correction, second_correction = -(total_steps * self._log_beta_2).expm1()
        step_size = learning_rate * second_correction.sqrt() / first_correction
        last_T = now_1 - self._age_T
        rate_T = step_size * self._tail_T * (last_T >= 0)
        self._deferred_rate.index_add_(0, last_T.clamp(min=0), rate_T)
        decay = step_size.new_full((), self._options.weight_decay) * learning_rate
        log_decay_1 = self._log_decay[now_1 - 1] + (-decay).clamp(min=EPSILON - 1).log1p()
        self._log_decay.index_copy_(0, now_1, log_decay_1)
        self._last_step_C.index_copy_(0, self._index_U, now_1.expand(len(self._index_U)))

    def flush_updates(self) -> None:
        """Apply the deferred updates of all rows. Must be called at the end of each epoch."""
        for index_U in torch.arange(len(self._last_step_C), device=self._device).split(_FLUSH_ROWS):
            scatter_rows(index_U, self._state, self._gather_updated_state(index_U))
        for counter in (self._steps[1], self._last_step_C, self._deferred_rate):
            counter.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors by reference; copying into them restores the state."""
        counters = (self._last_step_C, self._steps, self._deferred_rate, self._log_decay)
        names = (*ROW_STATE, "steps", "coasted", "shrunk")
        return dict(zip(names, [*self._state[1:], *counters], strict=True))

    def _find_union(self, index_I: np.ndarray | Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the union of all workers' `index_I`, and the positions of the local indices in it.

        The positions are None with a single worker.
        """
        if isinstance(index_I, np.ndarray):  # ragged batches of several workers use `RowRequest`
            return move_to_device(torch.from_numpy(index_I).long(), self._device), None
        if not collectives.is_distributed():
            return index_I, None
        count, row_count = len(index_I), len(self._last_step_C)
        offset, size = collectives.get_rank() * count, collectives.get_world_size() * count
        all_indices = collectives.all_gather_rows(index_I, offset, size)
        index_U, positions = find_distinct_values(all_indices, min(size, row_count), row_count - 1)
        return index_U, positions[offset : offset + count]

    def _gather_updated_state(self, index_U: Tensor) -> list[Tensor]:
        last_U, now_1 = self._last_step_C.index_select(0, index_U), self._steps[1:]
        log_weight_decay_U = self._log_decay[now_1] - self._log_decay.index_select(0, last_U)
        log_moment_decay_2U = self._log_beta_2[:, None] * (now_1 - last_U)
        scale_3U = torch.cat([log_weight_decay_U[None], log_moment_decay_2U]).exp()
        factor_4U = torch.cat([self._deferred_rate.index_select(0, last_U)[None], scale_3U])
        return gather_updated_rows(index_U, self._state, factor_4U.T.float(), EPSILON)
