"""Runs the training loop on three Gloo ranks, with so few shards that one rank has none.

All cases share one test, because starting the ranks takes most of its time.
"""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from distmc.config import GPUSettings, load_config
from distmc.distributed.local_cluster import LOOPBACK_INTERFACE
from distmc.errors import ResourceError
from distmc.ops.backend import use_backend
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.training.budget import scale_to_workers
from distmc.training.checkpoint import list_checkpoints
from distmc.training.history import History
from distmc.training.job import Job
from distmc.training.loop import fit
from tests.support import (
    NOISELESS,
    SHORT_EPOCHS,
    SMALL,
    TRAINED_BASELINES,
    add_reviews,
    assert_same_curves,
)

WORKERS = 3
NOISELESS_BASELINES = {
    "kgmc": SHORT_EPOCHS | {"model.dropout": 0, "model.edge_dropout": 0, "model.smoothing": 0.1},
    "e-mmmf": SHORT_EPOCHS,
    "autorec": SHORT_EPOCHS,
    # Masking the target rating leaves gradients that are pure rounding error, which Adam amplifies.
    "dmf": SHORT_EPOCHS | {"model.dropout": 0, "training.weight_decay": 0, "training.l2": 1e-3},
}


def run_rank(rank, jobs, rendezvous_file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous_file.as_uri(), rank=rank, world_size=WORKERS)
    for n, job in enumerate(jobs["ragged"]):  # every other job uses DDP despite its small network
        with patch("distmc.training.step.DDP_BUCKET_BYTES", n % 2 << 20):
            fit(job, torch.device("cpu"), Progress())
    with use_backend("torch"):  # supports padded batches, unlike the Numba backend
        for job in jobs["padded"]:
            fit(job, torch.device("cpu"), Progress())
    interrupt_sharded_job(jobs["resharded"], rank)
    dist.destroy_process_group()
    if rank < 2:
        dist.init_process_group("gloo", f"{rendezvous_file.as_uri()}-2", rank=rank, world_size=2)
        assert train_one_step(jobs["resharded"]) == "step 3 of epoch 1"
        dist.destroy_process_group()


def train_one_step(job):
    """Resume `job` for one step, and return the position of its latest checkpoint."""
    fit(job, torch.device("cpu"), Progress(), should_stop=lambda: True)
    if dist.is_initialized():
        dist.barrier()
    return str(job.checkpoint_store.load_latest_checkpoint())


def interrupt_sharded_job(job, rank):
    """Advance `job` from step 1 to step 2, and leave a corrupt checkpoint of step 3."""
    assert train_one_step(job) == "step 2 of epoch 1"
    if rank == 1:
        with (
            patch.object(StorageDirectory, "write_bytes", side_effect=ResourceError("disk full")),
            pytest.raises(ResourceError, match="disk full"),
        ):
            train_one_step(job)
    else:
        fit(job, torch.device("cpu"), Progress(), should_stop=lambda: True)
    dist.barrier()
    assert job.checkpoint_store.list_files()[-1].stem.endswith("steps-000000002")
    assert train_one_step(job) == "step 3 of epoch 1"
    if rank == 0:
        shards = list(Path(job.checkpoints.path).glob("*-steps-000000003-memory-*"))
        assert len(shards) == WORKERS
        min(shards).write_bytes(b"truncated")  # of two ranks, only rank 0 reads this one
    dist.barrier()


def make_scaled_jobs(ratings, preset, directory):
    """Return two equivalent jobs: one scaled by explicit settings, one by `scale_to_workers`."""
    settings = SMALL[preset] | NOISELESS[preset] | {"training.epochs": 2}
    del settings["training.batch_size"]  # an explicit value disables the scaling
    base = load_config(
        preset, settings | {"training.epoch_examples": 2000, "training.min_steps": 1}
    )
    explicit = base.replace_training(
        batch_size=WORKERS * base.training.batch_size,
        learning_rate=WORKERS**0.5 * base.training.learning_rate,
    )
    data = prepare_dataset(Inputs(ratings), base, StorageDirectory(directory), Progress())
    data.store_shards(Progress())
    configs = {"explicit": explicit, "scaled": scale_to_workers(data, WORKERS)}
    return [make_job(data.with_config(c), directory / name) for name, c in configs.items()]


def make_job(data, path):
    directory = StorageDirectory(path)
    return Job(data, directory, History(directory), fallback_errors=(0, 0, 1))


def test_uneven_and_empty_local_batches_match_single_worker(ratings, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    jobs = {"single_worker": [], "ragged": [], "padded": []}
    for preset, noiseless in (NOISELESS | NOISELESS_BASELINES).items():
        large_weights = dict.fromkeys(("model.alpha", "model.beta", "model.contrast"), 0.1)
        settings = (
            (SMALL | TRAINED_BASELINES)[preset]
            | noiseless
            | (large_weights if "mccl" in preset else {})
        )
        config = load_config(preset, settings | {"training": {"batch_size": 17, "epochs": 2}})
        for size in (80, 170):  # these give two shards and five shards
            data = prepare_dataset(
                Inputs(add_reviews(ratings[:size])), config, StorageDirectory(tmp_path), Progress()
            )
            data.store_shards(Progress())
            for name, job_list in jobs.items():
                if name == "padded" and preset not in NOISELESS:
                    continue
                gpu = GPUSettings(fast_path=name == "padded")
                data = data.with_config(config.model_copy(update={"gpu": gpu}))
                job_list.append(make_job(data, tmp_path / f"{name}-{preset}-{size}"))
    for preset in ("mccl", "deep-mmmf"):
        explicit, scaled = make_scaled_jobs(ratings, preset, tmp_path / preset)
        jobs["single_worker"].append(explicit)
        jobs["ragged"].append(scaled)
    for job in jobs["single_worker"]:
        fit(job, torch.device("cpu"), Progress())
    uninterrupted = jobs["single_worker"][-1]
    jobs["resharded"] = resharded = make_job(uninterrupted.data, tmp_path / "resharded")
    assert train_one_step(resharded) == "step 1 of epoch 1"
    torch.multiprocessing.spawn(run_rank, (jobs, tmp_path / "rendezvous"), WORKERS)
    for name in ("ragged", "padded"):
        for expected, actual in zip(jobs["single_worker"], jobs[name], strict=False):
            assert_same_curves(str(expected.checkpoints), str(actual.checkpoints), 1e-4)

    fit(resharded, torch.device("cpu"), Progress())
    assert_same_curves(str(uninterrupted.checkpoints), str(resharded.checkpoints), 1e-4)
    assert len(list_checkpoints(resharded.checkpoints)) == 2  # obsolete shards are removed
    for job in (resharded, jobs["ragged"][-1]):
        actual, expected = job.load_result().best, uninterrupted.load_result().best
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
