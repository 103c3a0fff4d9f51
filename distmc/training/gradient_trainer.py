"""The trainer for all networks that are fitted by gradient descent."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmc.config.schema import RANKING_METRICS
from distmc.dataset.batch_sampler import DistributedBatchSampler
from distmc.errors import DivergedError
from distmc.evaluation.ranking import sum_ranking_metrics
from distmc.evaluation.ratings import compute_error_metrics, sum_errors
from distmc.models.base import EpochRecord
from distmc.models.registry import build_network
from distmc.ops.backend import uses_numba
from distmc.runtime import collectives
from distmc.runtime.executor import TimedIterator
from distmc.runtime.progress import Progress
from distmc.training.batch_source import BatchSource, CachedLoader, HostLoader
from distmc.training.budget import compute_rate_factor, find_cycle
from distmc.training.cuda_graphs import StepRunner
from distmc.training.device_loader import DeviceLoader
from distmc.training.device_memory import DeviceMemory, get_free_bytes
from distmc.training.job import Job
from distmc.training.step import TrainStep, shard_table

NAN_CHECK_INTERVAL = 100


class GradientTrainer:
    """Implements `Trainer` for the network of `job`, on one rank.

    `get_time_left` returns the unspent fraction of the time limit, identically on all ranks.
    """

    def __init__(
        self,
        job: Job,
        device: torch.device,
        progress: Progress,
        get_time_left: Callable[[], float] = lambda: 1.0,
    ) -> None:
        self._get_time_left = get_time_left
        self._job, self._settings, self._progress = job, job.config.training, progress
        ratings, settings = job.data.ratings, self._settings
        torch.manual_seed(job.config.seed)
        network = build_network(job.config, ratings.scale, ratings.users, ratings.items)
        if job.initial_weights:
            network.load_initial_weights(job.initial_weights)
        network.initialize_from_data(job.data)
        padded = job.config.gpu.fast_path and network.supports_padding
        padded &= not uses_numba(torch.empty(0, device=device))
        # A CUDA graph needs static shapes, but the row count that two ranks exchange varies.
        self.partition = None if padded else shard_table(network)
        self._network = network.to(device)
        sampler = self._create_sampler("train", settings.batch_size, job.config.seed)
        self._train_sampler = sampler
        self._epoch_steps, self._epoch = sampler.count_epoch_steps(settings.epoch_examples), 0
        pass_count = settings.epochs * self._epoch_steps / sampler.steps_per_pass
        coverage = f"{pass_count:.2%} of" if pass_count < 1 else f"{pass_count:.3g} passes over"
        progress.log_message(f"{settings.epochs} epochs cover {coverage} the training ratings")
        self._peak_rate = settings.learning_rate * network.learning_rate_factor
        self._step = TrainStep(
            network, settings, sampler.steps_per_pass, self._epoch_steps, padded, self.partition
        )
        self._run_step: Callable[[Any, float], None] = (
            StepRunner(self._step) if padded else self._step
        )
        # Subgraphs are self-contained, so a worker that reads stored shards fetches no graph.
        graph: Any = None if job.data.has_subgraphs else job.data.graph
        collate, device = partial(network.collate, graph=graph), network.device
        memory = DeviceMemory(device, job.config.gpu.cache_share * get_free_bytes(device))
        self._train_source: BatchSource = (
            DeviceLoader(sampler, collate, memory)
            if padded
            else HostLoader(sampler, collate, device)
        )
        # Shared by a cycle's epochs, so that prefetching continues across their boundaries.
        self._train_batches: Iterator | None = None
        self._valid_sampler = None
        if "valid" in ratings.sizes:
            batch_size = network.scoring_batch_size * collectives.get_world_size()
            self._valid_sampler = sampler = self._create_sampler("valid", batch_size, None)
            self._valid_source = CachedLoader(HostLoader(sampler, collate, device), memory)
        self._generator = torch.default_generator
        if device.type == "cuda":
            self._generator = torch.cuda.default_generators[device.index]
        self._has_rng_state = False  # whether the RNG state was restored from a checkpoint

    def train_epoch(
        self, epoch: int, start_step: int, on_step_end: Callable[[int], None]
    ) -> EpochRecord:
        self._epoch, step = epoch, self._step
        self._network.train()
        if not start_step:
            step.reset_sums()
        if not (start_step and self._has_rng_state):
            entropy = [self._job.config.seed, epoch, collectives.get_rank(), start_step]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        start, stop = (epoch - 1) * self._epoch_steps, epoch * self._epoch_steps
        cycle = find_cycle(self._settings, epoch)
        cycle_steps = range((cycle[0] - 1) * self._epoch_steps, cycle[-1] * self._epoch_steps)
        sampler, step_index = self._train_sampler, start + start_step
        if self._train_batches is None or step_index == cycle_steps.start:
            self._train_batches = self._train_source.iterate_batches(step_index, cycle_steps.stop)
        batches = TimedIterator(islice(self._train_batches, stop - step_index))
        remaining_count = sampler.count_examples(step_index, stop)
        for batch in self._track_progress(f"epoch {epoch}", batches, remaining_count):
            if not (time_left := self._get_time_left()):
                break
            cycle_progress = (step_index - cycle_steps.start + 0.5) / len(cycle_steps)
            factor = compute_rate_factor(self._settings, cycle_progress, time_left)
            self._run_step(batch, self._peak_rate * factor)
            step_index += 1
            if (step_index - start) % NAN_CHECK_INTERVAL == 0:
                self._check_finite(step.reduce_sums()["loss"])
            on_step_end(step_index - start)
        if step.table_optimizer:
            step.table_optimizer.flush_updates()
        sums = self._reduce_finite_sums()
        example_count = sampler.count_examples(start, step_index)
        rating_count = sums.pop("ratings")
        return {
            "examples": rating_count,
            "data_passes": step_index / sampler.steps_per_pass,
            "waiting_share": batches.wait_fraction,
            "train_rmse": math.sqrt(sums.pop("squared") / max(rating_count, 1)),
        } | {f"train_{name}": value / example_count for name, value in sums.items()}

    @torch.no_grad()
    def run_validation(self, on_step_end: Callable[[], None]) -> EpochRecord:
        if (sampler := self._valid_sampler) is None:
            return {}
        network = self._network.eval()
        sums = torch.zeros(6, dtype=torch.float64, device=network.device)
        batches = self._valid_source.iterate_batches(0, sampler.steps_per_pass)
        for batch in self._track_progress("validating", batches, sum(sampler.shards.sizes)):
            output = self._step.predict_batch(batch)
            level_B = network.levels_R[output.level_B]
            sums[:3] += sum_errors(batch.rating_B, output.prediction_B, level_B)
            if output.score_BC is not None:
                sums[3:] += sum_ranking_metrics(output.score_BC)
            on_step_end()
        sums = collectives.all_reduce_sum(sums)
        error_sums = sums[:3] + sums.new_tensor(self._job.fallback_errors)
        metrics = compute_error_metrics(error_sums, network.scale)
        self._check_finite(metrics["rmse"])
        if self._job.config.model.has_ranker:
            metrics |= dict(zip(RANKING_METRICS, (sums[3:] / sums[2]).tolist(), strict=True))
        return metrics

    def get_weights(self) -> dict[str, Tensor]:
        return self._network.state_dict()

    def get_optimizer_state(self) -> dict[str, Tensor]:
        state = self._step.state_dict()
        for n, (name, value) in enumerate(self._reduce_finite_sums().items()):
            state[f"sum.{n:02d}.{name}"] = torch.tensor(value, dtype=torch.float64)
        device = self._network.device
        rank, world_size = collectives.get_rank(), collectives.get_world_size()
        rng_state = self._generator.get_state()[None].to(device)
        rows = collectives.all_gather_rows(rng_state, rank, world_size).cpu()
        return state | {f"noise.{r}.{device.type}": row.clone() for r, row in enumerate(rows)}

    def restore_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]) -> None:
        self._network.load_state_dict(weights)
        for name, tensor in self._step.state_dict().items():
            tensor.copy_(optimizer_state[name])
        keys = sorted(key for key in optimizer_state if key.startswith("sum."))
        self._step.restore_sums({key.split(".")[2]: float(optimizer_state[key]) for key in keys})
        # There is no saved RNG state for a new rank or a different device type.
        rng_key = f"noise.{collectives.get_rank()}.{self._network.device.type}"
        if rng_key in optimizer_state:
            self._generator.set_state(optimizer_state[rng_key])
            self._has_rng_state = True

    def _reduce_finite_sums(self) -> dict[str, float]:
        sums = self._step.reduce_sums()
        # Include the weights: the last update may have diverged without affecting the loss yet.
        weights: Any = sum(weight.detach().sum() for weight in self._network.parameters())
        self._check_finite(sums["loss"] + collectives.all_reduce_sum(weights))
        return sums

    def _create_sampler(self, split: str, size: int, seed: int | None) -> DistributedBatchSampler:
        rank, world_size = collectives.get_rank(), collectives.get_world_size()
        shards = self._job.data.get_shards(split)
        return DistributedBatchSampler(shards, size, seed, rank, world_size)

    def _track_progress(self, task: str, batches: Iterable, total: int) -> Iterator:
        """Yield each of `batches`, then report its examples as completed."""
        completed = 0
        self._progress.update_task(task, completed, total)
        for batch in batches:
            yield batch
            self._progress.update_task(task, completed := completed + batch.total, total)

    def _check_finite(self, value: float | Tensor) -> None:
        if not math.isfinite(value):
            raise DivergedError(
                f"the loss became NaN or infinite in epoch {self._epoch}; "
                "lower training.learning_rate or the loss coefficients"
            )
