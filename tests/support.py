"""Shared test helpers: small datasets, fast model settings and assertions."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from unittest.mock import patch

import numba
import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

import distmc
from distmc.config import load_config
from distmc.config.models import PaperMCCLSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.build import build_graph
from distmc.io.column_inference import ROLES
from distmc.io.synthetic import generate_batches
from distmc.models.mccl.paper import PaperMCCL
from distmc.models.registry import build_network
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.sampling.uniform import UniformSubgraphSampler
from distmc.storage.directory import StorageDirectory
from distmc.training.checkpoint_manager import CheckpointManager

REPOSITORY = Path(__file__).parent.parent
SHARED = REPOSITORY.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared directory")
# Each Ray process spends seconds on imports, so these tests take minutes on a loaded host.
USES_RAY = [
    pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores"),
    pytest.mark.timeout(900),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

STARS = RatingScale((1.0, 2.0, 3.0, 4.0, 5.0), (1, 2, 4, 6, 3), (1.0, 2.0, 3.0, 4.0, 5.0))
_SMALL_HISTORY_MODEL = {"model.rank": 8, "model.width": 16, "training.epoch_examples": 2560}
SMALL = {
    "mccl-paper": {"model.width": 16, "sampling.neighbours": 12},
    "deep-mmmf-paper": {"model.tower": [16, 16, 8], "training.batch_size": 128},
    "mccl": {"model.width": 8, "sampling.passes": 2, "sampling.negatives": 7},
    "deep-mmmf": _SMALL_HISTORY_MODEL,
    "bpmf": {"model.sweeps": 5},
}
SMALL["best"] = {
    f"model.members.{member}.{name}": value
    for member in ("mccl", "deep-mmmf", "bpmf")
    for name, value in SMALL[member].items()
}
FAST_PATH = {"gpu.fast_path": True}
# Five steps per epoch: over more steps, rounding errors flip a ReLU or a max and runs diverge.
SHORT_EPOCHS = {
    "training.epoch_examples": 5 * 128,
    "training.batch_size": 128,
    "training.precision": "float32",
}
NOISELESS = {
    "mccl-paper": SHORT_EPOCHS | {"model.noise": False},
    "deep-mmmf-paper": SHORT_EPOCHS | {"model.dropout": 0},
    "mccl": SHORT_EPOCHS | {"model.noise": False},
    "deep-mmmf": SHORT_EPOCHS | {"model.noise": False, "model.dropout": 0},
}
_SMALL_BATCHES = {"training.batch_size": 128, "training.learning_rate": 0.02}
_LOW_RANK = _SMALL_BATCHES | {"model.rank": 4, "model.penalty": 2}
_SMALL_GNN = {"model.width": 8, "model.layers": 2, "sampling.neighbours": 20}
TRAINED_BASELINES = {
    **dict.fromkeys(("igmc", "kgmc"), _SMALL_BATCHES | _SMALL_GNN | {"sampling.passes": 1}),
    **dict.fromkeys(("sgl", "simgcl"), _SMALL_BATCHES | {"model.rank": 8, "model.contrast": 0.01}),
    **dict.fromkeys(("mmmf", "e-mmmf", "hmf", "pmf", "ncf"), _LOW_RANK),
    "autorec": {"model.width": 8, "training.epoch_examples": 5120, "training.learning_rate": 0.02},
    "dmf": _SMALL_BATCHES | {"model.tower": [8, 8]},
}
BASELINES = ["biases", "popularity", "trending", "ease", *TRAINED_BASELINES]
CUSTOM_MODEL = "examples.own_model:Net"
TRUSTED = {"device": "cpu", "allow_code": True}
EDGE_CASE_IDS = {"u0": "007", "u1": "7", "u2": "=1+1", "u3": 'a,"b"', "u4": "NA", "u5": "<script>"}
each_model = pytest.mark.parametrize("config", SMALL)
each_network = pytest.mark.parametrize("config", NOISELESS)
each_default = pytest.mark.parametrize("config", ["mccl", "deep-mmmf", "bpmf", "best"])


def make_demo_frame(rating_count, seed=0):
    frame = pa.Table.from_batches(generate_batches(rating_count, seed)).to_pandas()
    return frame.assign(user="u" + frame.user.astype(str), item="i" + frame.item.astype(str))


def add_reviews(frame):
    """Add a `review` column, in which two words encode the rating and one encodes the item."""
    words = np.array(["awful", "poor", "fair", "good", "great"])[frame.rating.astype(int) - 1]
    topics = frame.item.str.translate(str.maketrans("0123456789", "abcdefghij"))
    return frame.assign(review="The " + words + " and " + words + "ish topic" + topics)


def train_small_model(ratings, config="mccl-paper", settings=None, **options):
    options = {"epochs": 2, "quiet": True, "device": "cpu"} | options
    return distmc.train(
        ratings,
        config=config,
        settings=(SMALL | TRAINED_BASELINES).get(config, {"sampling.passes": 1}) | (settings or {}),
        **options,
    )


def prepare_network(ratings, preset, settings, directory):
    """Return the prepared dataset and an untrained network initialized from it."""
    config = load_config(preset, settings)
    data = prepare_dataset(Inputs(ratings), config, StorageDirectory(directory), Progress())
    torch.manual_seed(0)
    network = build_network(config, data.ratings.scale, data.ratings.users, data.ratings.items)
    network.initialize_from_data(data)
    return data, network


def load_trusted(uri):
    return distmc.load(uri, **TRUSTED)


@contextmanager
def interrupt_at(epoch, step_count=0):
    """Raise SIGINT in `epoch` of the enclosed run, after `step_count` train or validation steps."""
    on_step_end, remaining = CheckpointManager.on_step_end, [step_count]

    def interrupt_step(manager, *arguments):
        if len(manager._state.history) + 1 == epoch:
            if remaining[0] == 0:
                signal.raise_signal(signal.SIGINT)
                manager._until_check = 1  # otherwise the stopping step depends on timing
            remaining[0] -= 1
        on_step_end(manager, *arguments)

    with (
        patch.object(CheckpointManager, "on_step_end", interrupt_step),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def read_run_history(run, key=None):
    lines = StorageDirectory(run).read_bytes("history.jsonl").splitlines()
    records = [json.loads(line) for line in lines]
    return [record[key] for record in records] if key else records


def read_curves(run):
    """Return the per-epoch values of each training and validation metric, without timings."""
    records = read_run_history(run)
    names = {name for record in records for name in record if name.startswith(("train_", "valid_"))}
    return {name: [record[name] for record in records if name in record] for name in names}


def assert_same_curves(first, second, tolerance):
    first, second = read_curves(first), read_curves(second)
    assert first.keys() == second.keys()
    for name in first:
        # These metrics are discrete: one differently rounded prediction changes them by a step.
        is_discrete = "mae" in name or "mrr" in name
        # Later epochs get more tolerance: runs diverge once rounding flips a ReLU or a max.
        for epochs, factor in ((slice(1), 1), (slice(None), 10)):
            bounds = {"abs": 0.015} if is_discrete else {"rel": tolerance * factor}
            assert first[name][epochs] == pytest.approx(second[name][epochs], **bounds), name


def call_serial_and_parallel(function, *arguments):
    """Return the results of `function(*arguments)` on one Numba thread and on several.

    Numba's pool cannot grow, so if it has one thread, the calls run in a subprocess.
    """
    if (pool_size := numba.config.NUMBA_NUM_THREADS) == 1:
        with (
            patch.dict(os.environ, NUMBA_NUM_THREADS="3"),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        ):
            return executor.submit(call_serial_and_parallel, function, *arguments).result()
    original_count, results = numba.get_num_threads(), []
    try:
        for thread_count in (1, pool_size):
            numba.set_num_threads(thread_count)
            results.append(function(*arguments))
    finally:
        numba.set_num_threads(original_count)
    return results


def read_directory(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def to_cli_options(settings):
    return [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "distmc", *map(str, arguments)]
    # On a timeout, `subprocess.run` would kill only the driver and orphan its Ray processes.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, **pipes, **options)
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def is_loopback(address):
    address = ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def find_running_processes(processes, timeout_seconds):
    """Wait up to `timeout_seconds` for `processes` to exit; return the others' command lines."""

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    with suppress(TimeoutError):
        wait_until(lambda: not any(map(is_running, processes)), timeout_seconds)
    return [process.cmdline() for process in processes if is_running(process)]


def wait_until(condition, timeout_seconds=400):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return result


def make_encoded_table(rows):
    """Build a table from (user, item, rating[, time]) `rows`. A NaN time becomes null."""
    user, item, rating, *time = np.array(rows, float).T
    time = pa.array(time[0] if time else np.nan * user, from_pandas=True)
    return pa.table([user.astype("i4"), item.astype("i4"), rating, time], list(ROLES))


def extract_subgraphs(
    triples, pairs, user_count, item_count, max_neighbors=100, seed=0, pass_index=0
):
    graph = build_graph(make_encoded_table(triples), user_count, item_count, STARS)
    sampler = UniformSubgraphSampler(graph, 5, max_neighbors, seed, graph.extent)
    return sampler.extract_subgraphs(make_encoded_table(pairs).to_batches()[0], pass_index)


def make_edge_case_subgraphs(seed=0):
    """Return dense, sparse, star-shaped (equal leaves) and edgeless subgraphs, with no rating 2."""
    rng = np.random.default_rng(seed)
    probability = np.outer(rng.random(30), rng.random(20)) ** 0.5
    cells = np.argwhere(rng.random((30, 20)) < probability)
    triples = [(user, item, rng.choice([1, 3, 4, 5])) for user, item in cells]
    triples += [(31, 20, 4), (32, 20, 4), (33, 20, 4)]
    pairs = [*rng.permutation(triples)[:9], (30, 20, 3), (30, 21, 5), (0, 21, 1)]
    return extract_subgraphs(triples, pairs, 34, 22, max_neighbors=15)


def collate_rows(network, rows, graph=None):
    return network.collate(LocalBatch(rows, 0, len(rows)), graph).to(network.device)


def make_edge_case_edges(device="cpu"):
    network = PaperMCCL(PaperMCCLSettings(), STARS).to(device)
    return collate_rows(network, make_edge_case_subgraphs()).edges
