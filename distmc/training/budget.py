"""The training budget: how it scales with the workers, and when it is spent.

Training runs in *cycles*, each with a complete learning rate schedule (Loshchilov and Hutter,
2017). The first cycle has `training.epochs` epochs, and each later one twice as many as its
predecessor. Validation thus compares annealed models, whose metrics are far less noisy than those
of mid-cycle models.
"""

import math

from distmc.config import Config, TrainingSettings
from distmc.config.schema import get_metric_sign
from distmc.dataset.prepared import PreparedDataset
from distmc.models.base import EpochRecord
from distmc.training.checkpoint import Checkpoint

WARMUP_FRACTION = 0.05  # of the steps of a cycle
# The final fraction of `training.minutes`, over which the upper bound on the learning rate decays
# linearly to zero.
ANNEALING_FRACTION = 0.5
MIN_CYCLE_GAIN = 0.002  # minimum relative improvement of `training.monitor` for another cycle


def scale_to_workers(data: PreparedDataset, worker_count: int) -> Config:
    """Return `data.config` with its training settings scaled to `worker_count` workers.

    Only members with `grow_with_workers` are scaled. The result has that flag cleared, so scaling
    it again changes nothing.
    """

    def scale_member(config: Config) -> TrainingSettings:
        settings = config.training
        if not settings.grow_with_workers:
            return settings
        example_count = data.with_config(config).count_training_examples()
        if not settings.min_passes:  # the epoch length is fixed
            example_count = min(example_count, settings.epoch_examples)
        max_factor = settings.epochs * example_count // (settings.batch_size * settings.min_steps)
        factor = max(1, min(worker_count, max_factor))
        scaled = {
            "batch_size": settings.batch_size * factor,
            "learning_rate": settings.learning_rate * math.sqrt(factor),
            "epoch_examples": settings.epoch_examples * (factor if settings.min_passes else 1),
        }
        return settings.model_copy(update=scaled | {"grow_with_workers": False})

    return data.config.map_training(scale_member)


def find_cycle(settings: TrainingSettings, epoch: int) -> range:
    """Return the epochs of the cycle that contains `epoch`. Epochs are numbered from 1."""
    cycle = range(1, settings.epochs + 1)
    while epoch >= cycle.stop:
        cycle = range(cycle.stop, cycle.stop + 2 * len(cycle))
    return cycle


def compute_rate_factor(settings: TrainingSettings, progress: float, time_left: float) -> float:
    """Return the multiplier of the peak learning rate, after the fraction `progress` of a cycle.

    `time_left` is the result of `compute_time_left`.
    """
    if settings.schedule == "constant":
        return 1.0
    decay = min((1 - progress) / (1 - WARMUP_FRACTION), time_left / ANNEALING_FRACTION)
    return min(progress / WARMUP_FRACTION, decay)


def compute_time_left(settings: TrainingSettings, state: Checkpoint) -> float:
    """Return the remaining fraction of `training.minutes`, which is 1 if there is no limit."""
    if settings.minutes is None:
        return 1.0
    seconds = state.seconds + sum(record["seconds"] for record in state.history)
    return max(0.0, 1 - seconds / (60 * settings.minutes))


def find_stop_reason(settings: TrainingSettings, state: Checkpoint) -> str | None:
    """Return the name of the setting that ends training at `state`, or None if it continues."""
    if state.steps or not (history := state.history):
        return None
    cycle = find_cycle(settings, len(history))
    if len(history) == cycle[-1] and not _needs_another_cycle(settings, history, cycle):
        return "training.epochs"
    # The previous cycle's best epoch was annealed, so it is no baseline for unannealed epochs.
    patience = settings.patience * len(cycle) // settings.epochs
    if state.best_epoch in cycle and len(history) - state.best_epoch >= patience:
        return "training.patience"
    return None if compute_time_left(settings, state) else "training.minutes"


def is_best_epoch(settings: TrainingSettings, history: list[EpochRecord]) -> bool:
    """Return whether the latest epoch is the best so far, to within `settings.tolerance`."""
    if len(losses := _list_losses(settings, history)) < 2:
        return True
    return losses[-1] < (min_loss := min(losses[:-1])) + abs(min_loss) * settings.tolerance


def _needs_another_cycle(
    settings: TrainingSettings, history: list[EpochRecord], cycle: range
) -> bool:
    if history[-1].get("data_passes", math.inf) >= settings.min_passes:
        return False
    losses = _list_losses(settings, history)
    if not (earlier := losses[: cycle.start - 1]):
        return True
    return min(losses) < min(earlier) - abs(min(earlier)) * MIN_CYCLE_GAIN


def _list_losses(settings: TrainingSettings, history: list[EpochRecord]) -> list[float]:
    key = f"valid_{settings.monitor}"
    return [get_metric_sign(settings.monitor) * record[key] for record in history if key in record]
