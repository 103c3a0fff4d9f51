"""One training step: forward pass, backward pass and optimizer update."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from distmc.config import TrainingSettings
from distmc.models.batch import Batch, TableBatch, compute_masked_sum
from distmc.models.network import Network, Output
from distmc.ops.precision import cpu_has_bfloat16, use_bfloat16_matmul, use_tf32_matmul
from distmc.runtime import collectives
from distmc.training.adam import Adam, AdamOptions
from distmc.training.partition import RowPartition
from distmc.training.sparse_adam import ROW_STATE, SparseAdamW

MAX_PENDING_STEPS = 16
# The size of DDP's first bucket. DDP cannot overlap smaller gradients with the backward pass, so
# they are exchanged in one plain all-reduce, which saves its hooks.
DDP_BUCKET_BYTES = 1 << 20


def shard_table(network: Network) -> RowPartition | None:
    """Keep only this rank's rows of `network.table`, if there is one, and return its partition."""
    if (table_CD := network.table) is None:
        return None
    (name,) = (name for name, weight in network.named_parameters() if weight is table_CD)
    partition = RowPartition(len(table_CD), frozenset({name, *(f"table.{n}" for n in ROW_STATE)}))
    table_CD.data = partition.take_local_rows(table_CD.data)
    return partition


class TrainStep:
    """Trains on one batch per call, and accumulates metrics on the device without synchronizing.

    With `padded` batches, a step updates all of its state in place and keeps none on the host, so
    that a CUDA graph can replay it. `partition` is the result of `shard_table`.
    """

    def __init__(
        self,
        network: Network,
        settings: TrainingSettings,
        steps_per_pass: int,
        epoch_steps: int,
        padded: bool = False,
        partition: RowPartition | None = None,
    ) -> None:
        self.network, self.padded = network, padded
        pass_decay = settings.sweep_decay / (settings.learning_rate * steps_per_pass)
        is_auto, on_gpu = settings.precision == "auto", network.device.type == "cuda"
        # On a GPU, prefer TF32: conversions to bfloat16 cost more than they save at these sizes.
        self._use_precision = use_tf32_matmul if is_auto and on_gpu else nullcontext
        self._use_bfloat16 = settings.precision == "bfloat16" or (
            is_auto and not on_gpu and cpu_has_bfloat16()
        )
        options = AdamOptions(settings.weight_decay + pass_decay, settings.l2)
        self.table_optimizer = None
        if network.table is not None:  # frozen, to exclude it from dense Adam and DDP
            table_CD = network.table.requires_grad_(False)
            self.table_optimizer = SparseAdamW(table_CD, options, epoch_steps, partition)
        weights: list[Tensor] = [weight for weight in network.parameters() if weight.requires_grad]
        self._adam = Adam(weights, options)
        is_small = sum(weight.nbytes for weight in weights) <= DDP_BUCKET_BYTES
        self._bypasses_ddp = padded or (is_small and network.uses_every_weight)
        self.forward: Callable[[Batch], Output] = network
        if collectives.get_world_size() > 1 and not self._bypasses_ddp:
            self.forward = DistributedDataParallel(
                network,
                init_sync=partition is None,  # it would overwrite the shards with that of rank 0
                gradient_as_bucket_view=True,
                find_unused_parameters=not network.uses_every_weight,
            )
            self.forward.broadcast_buffers = False  # all buffers are constant
        self._names: list[str] = []
        self._sums = torch.zeros(0, dtype=torch.float64, device=network.device)
        self._pending: list[tuple[Tensor, Batch, list[Tensor]]] = []

    def __call__(self, batch: Batch, learning_rate: float | Tensor) -> None:
        if self.table_optimizer and isinstance(batch, TableBatch):
            batch = replace(batch, gathered_ID=self.table_optimizer.gather_rows(batch.index_I))
        with self._use_precision():
            with use_bfloat16_matmul(self._use_bfloat16):
                output = self.forward(batch)
            assert output.loss is not None and output.terms is not None
            # `output.loss` is this worker's part of the global loss, so gradients must be summed.
            # Multiplying by `world_size` cancels their averaging over the workers.
            world_size = collectives.get_world_size()
            (output.loss * world_size if world_size > 1 else output.loss).backward()
        self._adam.step(learning_rate, all_reduce=self._bypasses_ddp)
        if self.table_optimizer:
            self.table_optimizer.step(learning_rate)
        terms = {"loss": output.loss} | {f"loss_{k}": v for k, v in output.terms.items()}
        self._set_names(["squared", "ratings", *terms])
        targets = Batch(
            batch.offset, batch.total, batch.rating_B, batch.level_B, mask_B=batch.mask_B
        )
        self._pending.append((output.prediction_B, targets, [t.detach() for t in terms.values()]))
        if self.padded or len(self._pending) == MAX_PENDING_STEPS:
            self._accumulate_pending_steps()

    def predict_batch(self, batch: Batch) -> Output:
        """Run the network between epochs. All ranks must call this, since it fetches table rows."""
        if self.table_optimizer and isinstance(batch, TableBatch):
            batch = replace(batch, gathered_ID=self.table_optimizer.read_rows(batch.index_I))
        return self.network(batch)

    def _set_names(self, names: list[str]) -> None:
        """Allocate one sum for each of `names`, only once: a CUDA graph captures the address."""
        if not self._names:
            self._names, self._sums = names, self._sums.new_zeros(len(names))
        elif names != self._names:  # a checkpoint may list the names in another order
            self._sums = self._sums[[self._names.index(name) for name in names]]
            self._names = names

    def _accumulate_pending_steps(self) -> None:
        """Add the pending steps to the sums. Batching them avoids instruction cache misses."""
        for prediction_B, batch, losses in self._pending:
            squared_B = (prediction_B - batch.rating_B).square()
            value_2B = torch.stack([squared_B, torch.ones_like(squared_B)])
            errors = compute_masked_sum(value_2B, batch.mask_B)
            self._sums += torch.cat([errors, torch.stack(losses).double() * batch.total])
        self._pending.clear()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimizers' state tensors by reference."""
        table_state = self.table_optimizer.state_dict() if self.table_optimizer else {}
        states = {"adam": self._adam.state_dict(), "table": table_state}
        return {f"{key}.{name}": t for key, state in states.items() for name, t in state.items()}

    def reduce_sums(self) -> dict[str, float]:
        """Return the sums over all workers since `reset_sums`.

        The keys are "squared" (error), "ratings" (count), "loss" and each loss term.
        """
        self._accumulate_pending_steps()
        return dict(zip(self._names, collectives.all_reduce_sum(self._sums).tolist(), strict=True))

    def reset_sums(self) -> None:
        self._pending.clear()
        self._sums.zero_()

    def restore_sums(self, sums: dict[str, float]) -> None:
        """Restore a result of `reduce_sums`. Must be called before the first step."""
        self._names = list(sums)
        self._sums = self._sums.new_tensor([*sums.values()]) * (collectives.get_rank() == 0)
