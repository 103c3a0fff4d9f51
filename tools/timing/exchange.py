"""Measures the time of a training step, and the bytes that workers exchange over loopback.

    python tools/timing/exchange.py RATINGS PRESET WORKERS SHARDS

Prints a JSON line for each of a few short epochs.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from distmc.config import load_config
from distmc.distributed.local_cluster import LOOPBACK_INTERFACE
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.executor import get_thread_count
from distmc.runtime.progress import Progress
from distmc.runtime.threads import configure_process, set_thread_count
from distmc.storage.directory import StorageDirectory
from distmc.training.gradient_trainer import GradientTrainer
from distmc.training.job import Job

EPOCHS, STEPS = 3, 100


def run_rank(rank: int, workers: int, job: Job, init_method: str) -> None:
    set_thread_count(max(1, get_thread_count() // workers))
    with configure_process():
        _time_steps(rank, workers, job, init_method)


def _time_steps(rank: int, workers: int, job: Job, init_method: str) -> None:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=workers)
    trainer, marks = GradientTrainer(job, torch.device("cpu"), Progress()), {}

    def record_step(done: int) -> None:
        if done in (1, STEPS):
            sent = psutil.net_io_counters(pernic=True)[LOOPBACK_INTERFACE].bytes_sent
            marks[done] = {"seconds_per_step": time.perf_counter(), "bytes_per_step": sent}

    for epoch in range(1, EPOCHS + 1):
        trainer.train_epoch(epoch, 0, record_step)
        if rank == 0:
            print(json.dumps({k: (marks[STEPS][k] - v) / (STEPS - 1) for k, v in marks[1].items()}))
    dist.destroy_process_group()


def main() -> None:
    ratings, preset, workers, shards = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    config = load_config(preset)
    size = int(workers) * config.training.batch_size
    config = config.replace_training(epochs=EPOCHS, batch_size=size, epoch_examples=STEPS * size)
    data = prepare_dataset(Inputs(ratings), config, StorageDirectory(shards), Progress())
    data.store_shards(Progress())
    with tempfile.TemporaryDirectory() as directory:
        job = Job(data, StorageDirectory(directory), None)
        arguments = int(workers), job, Path(directory, "rendezvous").as_uri()
        torch.multiprocessing.spawn(run_rank, arguments, int(workers))


if __name__ == "__main__":
    main()
