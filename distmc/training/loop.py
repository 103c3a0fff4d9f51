"""The epoch loop for all models, run in a single process or on each rank of a group."""

from collections.abc import Callable
from time import perf_counter

import torch

from distmc.config import TrainingSettings
from distmc.models.base import EpochRecord, Trainer
from distmc.models.registry import load_implementation
from distmc.ops.precision import use_float32
from distmc.runtime import collectives
from distmc.runtime.progress import Progress
from distmc.runtime.threads import configure_process
from distmc.training.budget import compute_time_left, find_cycle, find_stop_reason, is_best_epoch
from distmc.training.checkpoint import Checkpoint
from distmc.training.checkpoint_manager import CheckpointManager, TrainingStopped, copy_to_host
from distmc.training.gradient_trainer import GradientTrainer
from distmc.training.job import Job


@configure_process()
@use_float32()
def fit(
    job: Job,
    device: torch.device,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
    on_epoch_end: Callable[[EpochRecord], None] = lambda record: None,
) -> None:
    """Train `job` from its latest checkpoint until it finishes or `should_stop` returns true.

    The result is written to `job.checkpoint_store`. Only rank 0 reports to `progress`, but every
    rank calls `on_epoch_end`.
    """
    settings = job.config.training
    progress = progress if collectives.get_rank() == 0 else Progress()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        # The trainer comes first, because its partition selects the rows to load.
        trainer = _create_trainer(job, device, progress, lambda: compute_time_left(settings, state))
        partition = trainer.partition if isinstance(trainer, GradientTrainer) else None
        state: Checkpoint = job.checkpoint_store.load_latest_checkpoint(partition) or Checkpoint()
        if state.latest:
            trainer.restore_state(state.latest, state.memory)
            state.latest, state.memory = {}, {}
            progress.log_message(f"Resuming after {state}")
        try:
            with CheckpointManager(job, trainer, state, should_stop, partition) as manager:
                while (reason := find_stop_reason(settings, state)) is None:
                    _run_epoch(settings, trainer, state, manager, progress)
                    on_epoch_end(state.history[-1])
        except TrainingStopped:
            is_saved = state.history or state.steps
            message = f"Stopped, with a checkpoint after {state}" if is_saved else "Stopped"
            progress.log_message(message)
            return
    if reason != "training.epochs":
        progress.log_message(f"Stopped early ({reason}): best epoch {state.best_epoch}")


def _create_trainer(
    job: Job, device: torch.device, progress: Progress, get_time_left: Callable[[], float]
) -> Trainer:
    if job.config.model.uses_gradients:
        return GradientTrainer(job, device, progress, get_time_left)
    implementation = load_implementation(job.config)
    return implementation.create_trainer(job.data, job.initial_weights, device, progress)


def _run_epoch(
    settings: TrainingSettings,
    trainer: Trainer,
    state: Checkpoint,
    manager: CheckpointManager,
    progress: Progress,
) -> None:
    epoch, start_time = len(state.history) + 1, perf_counter() - state.seconds
    if (cycle := find_cycle(settings, epoch)).start == epoch > 1:
        progress.log_message(f"Continuing to epoch {cycle[-1]} (training.min_passes)")

    def on_step_end(step_count: int) -> None:
        state.steps = step_count
        manager.on_step_end(perf_counter() - start_time)

    metrics = trainer.train_epoch(epoch, state.steps, on_step_end)
    training_seconds = perf_counter() - start_time
    throughput = metrics.pop("examples") / training_seconds
    validation = trainer.run_validation(lambda: manager.on_step_end(training_seconds))
    metrics |= {f"valid_{name}": value for name, value in validation.items()}
    (seconds,) = collectives.broadcast_values(perf_counter() - start_time)
    state.history.append(
        {"epoch": epoch, "seconds": seconds, "examples_per_s": throughput} | metrics
    )
    state.steps, state.seconds = 0, 0.0
    if is_best := is_best_epoch(settings, state.history):
        state.best_epoch = epoch
        state.best = copy_to_host(trainer.get_weights())
    manager.save_checkpoint()
    progress.log_message(_format_epoch(state.history[-1], settings.monitor, is_best))
    progress.report_epoch(state.history, state.best_epoch)


def _format_epoch(record: EpochRecord, monitor: str, is_best: bool) -> str:
    line = f"epoch {record['epoch']:<3} train rmse {record['train_rmse']:.4f}"
    if names := [n for n in dict.fromkeys(("rmse", monitor, "mrr")) if f"valid_{n}" in record]:
        metrics = " ".join(f"{name} {record[f'valid_{name}']:.4f}" for name in names)
        line += f"  valid {metrics} {'*' if is_best else ' '}"
    return f"{line}  {record['examples_per_s']:,.0f}/s  {record['seconds']:.1f} s"
