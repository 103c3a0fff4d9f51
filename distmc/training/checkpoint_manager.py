"""Checkpoint scheduling, and asynchronous upload to the checkpoint store."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import monotonic
from typing import Self

from torch import Tensor

from distmc.models.base import Trainer
from distmc.runtime import collectives
from distmc.training.checkpoint import Checkpoint
from distmc.training.checkpoint_shards import MAX_SHARD_ROWS
from distmc.training.history import History
from distmc.training.job import Job
from distmc.training.partition import RowPartition

CHECK_INTERVAL_SECONDS = 0.25  # `ray job stop` has a grace period of 3 seconds


class TrainingStopped(Exception):
    """Raised on a stop request, after all progress has been checkpointed."""


class CheckpointManager:
    """Saves `state` on request, periodically and before a stop. All ranks make the same calls.

    With a `partition`, every rank uploads its own rows of the partitioned tensors.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        state: Checkpoint,
        should_stop: Callable[[], bool],
        partition: RowPartition | None = None,
    ) -> None:
        self._job, self._trainer, self._state, self._should_stop = job, trainer, state, should_stop
        is_small = partition and partition.row_count <= MAX_SHARD_ROWS
        self._partition = None if is_small and collectives.get_world_size() == 1 else partition
        self._process_group = collectives.create_background_group() if self._partition else None
        self._uploader = ThreadPoolExecutor(1)
        self._uploads: list[Future[None]] = []
        self._saved_at = self._checked_at = monotonic()
        self._check_steps = self._until_check = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._uploader.shutdown(wait=error_type is not KeyboardInterrupt)
        if error_type in (None, TrainingStopped):
            self._reap_uploads()

    def on_step_end(self, seconds: float) -> None:
        """Save a checkpoint if one is due, and raise `TrainingStopped` on a stop request.

        All ranks must act on the same step, so rank 0 broadcasts whether to stop or save, the
        number of steps until the next check, and `seconds`, its training time in this epoch.
        """
        self._until_check -= 1
        if self._until_check:
            return
        self._reap_uploads()
        now = monotonic()
        is_due = now - self._saved_at >= self._job.config.recovery.checkpoint_seconds
        is_due &= not (self._partition and self._uploads)  # or training would wait for the upload
        factor = CHECK_INTERVAL_SECONDS / max(now - self._checked_at, CHECK_INTERVAL_SECONDS / 2)
        stop, save, step_count, self._state.seconds = collectives.broadcast_values(
            self._should_stop(), is_due, self._check_steps * factor, seconds
        )
        self._checked_at = now
        self._check_steps = self._until_check = max(1, round(step_count))
        if (stop or save) and self._state.steps:
            self.save_checkpoint()
        if stop:
            raise TrainingStopped

    def save_checkpoint(self) -> None:
        job, trainer = self._job, self._trainer
        state = replace(
            self._state, latest=trainer.get_weights(), memory=trainer.get_optimizer_state()
        )
        history = None
        if job.history is not None and collectives.get_rank() == 0:
            history = job.history.add_records(state.history)
        if self._partition:
            # All ranks must upload the same checkpoints, so none is canceled. Waiting also limits
            # the memory to one snapshot.
            wait(self._uploads)
            self._reap_uploads()
            snapshot = _take_snapshot(state), self._partition, history
            self._uploads.append(self._uploader.submit(self._upload_shards, *snapshot))
        elif collectives.get_rank() == 0:
            for upload in self._uploads:
                # Cancel queued uploads, so that a slow store receives only the latest checkpoint.
                upload.cancel()
            self._reap_uploads()
            arguments = job.checkpoint_store.format_stem(state), state.to_bytes(), history
            self._uploads.append(self._uploader.submit(self._upload_checkpoint, *arguments))
        self._saved_at = monotonic()

    def _upload_checkpoint(self, stem: str, content: bytes, history: History | None) -> None:
        self._job.checkpoint_store.write_checkpoint(stem, content)
        if history is not None:
            history.write_file()

    def _upload_shards(
        self, state: Checkpoint, partition: RowPartition, history: History | None
    ) -> None:
        store = self._job.checkpoint_store
        is_complete = store.write_sharded_checkpoint(state, partition, self._process_group)
        if is_complete and history is not None:
            history.write_file()

    def _reap_uploads(self) -> None:
        """Remove finished uploads, and raise the exception of any that failed."""
        for upload in [upload for upload in self._uploads if upload.done()]:
            self._uploads.remove(upload)
            if not upload.cancelled():
                upload.result()


def _take_snapshot(state: Checkpoint) -> Checkpoint:
    """Copy the parts of `state` that training modifies in place, which excludes `best`."""
    latest, memory = copy_to_host(state.latest), copy_to_host(state.memory)
    return replace(state, history=list(state.history), latest=latest, memory=memory)


def copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
