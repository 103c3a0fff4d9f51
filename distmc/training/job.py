"""The specification of a training job."""

from dataclasses import dataclass, replace

from distmc.config import Config
from distmc.dataset.prepared import PreparedDataset
from distmc.models.initial_weights import InitialWeights
from distmc.storage.directory import StorageDirectory
from distmc.training.budget import find_stop_reason
from distmc.training.checkpoint import Checkpoint, CheckpointStore
from distmc.training.history import History


@dataclass(frozen=True)
class Job:
    """A worker's inputs for training. Without a validation split, the last epoch is kept."""

    data: PreparedDataset
    checkpoints: StorageDirectory
    history: History | None
    # Error sums of the bias fallback, on the validation pairs that the model cannot score.
    fallback_errors: tuple[float, ...] = (0.0, 0.0, 0.0)
    initial_weights: InitialWeights | None = None

    @property
    def config(self) -> Config:
        return self.data.config

    @property
    def checkpoint_store(self) -> CheckpointStore:
        return CheckpointStore(self.checkpoints, self.data.key)

    def with_config(self, config: Config) -> "Job":
        return replace(self, data=self.data.with_config(config))

    def load_result(self) -> Checkpoint | None:
        """Return the final checkpoint, with `best` as its only tensors, or None if unfinished."""
        state = self.checkpoint_store.load_latest_checkpoint(groups=["best"])
        return state if state and find_stop_reason(self.config.training, state) else None
