"""The interface between a model and the rest of distmc.

A model's settings class names its implementation, which is a subclass of `Network` if it is trained
by gradient descent, and otherwise any class that satisfies `Model`.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from distmc.config import Config
from distmc.dataset.prepared import PreparedDataset
from distmc.models.context import InferenceContext
from distmc.models.initial_weights import InitialWeights
from distmc.models.scorer import Scorer, Weights
from distmc.runtime.progress import Progress

EpochRecord = dict[str, float]  # a line of history.jsonl


class Trainer(Protocol):
    """The model-specific part of training, which the training loop drives."""

    def train_epoch(
        self, epoch: int, start_step: int, on_step_end: Callable[[int], None]
    ) -> EpochRecord:
        """Run `epoch` from `start_step`, and return its metrics, including the `examples` count.

        Calls `on_step_end(step)` regularly, where `step` is the `start_step` for resuming from a
        checkpoint saved during that call. A resumed run reproduces an uninterrupted one, including
        its random draws.
        """

    def run_validation(self, on_step_end: Callable[[], None]) -> EpochRecord:
        """Return the validation metrics, or an empty record if there is no validation split."""

    def get_weights(self) -> dict[str, Tensor]:
        """Return the current model weights, in the form that `Model.create_scorer` takes."""

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the state needed to resume, other than the weights. All ranks must call this."""

    def restore_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]) -> None:
        """Load the results of `get_weights` and `get_optimizer_state` from a checkpoint."""


class Model(Protocol):
    @classmethod
    def create_trainer(
        cls,
        data: PreparedDataset,
        initial_weights: InitialWeights | None,
        device: torch.device,
        progress: Progress,
    ) -> Trainer:
        """Return a trainer for `data.config`. `initial_weights` is set for a warm start."""

    @classmethod
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> Scorer:
        """Return a scorer that applies the trained `weights` to the ratings in `context`."""
