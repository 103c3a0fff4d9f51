"""Profiles a training step captured as a CUDA graph, against the GPU's roofline.

Kernel counts and times come from PyTorch's profiler, over an epoch of STEPS replays including batch
gathering. FLOPs count matrix products only. Bytes count each operand of each kernel once, in an
epoch without capture. Both include padding. The peak rates are measured in the same process with
a large TF32 product and a large copy.
"""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from triton import JITFunction
from triton.testing import do_bench

from distmc.config import load_config
from distmc.ops.precision import use_tf32_matmul
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.training.gradient_trainer import GradientTrainer
from distmc.training.job import Job
from timing.harness import create_temp_directory

STEPS = 40  # less than one data pass in every case
# These read a few rows of a large first operand.
GATHERS = ("index", "index_select", "gather", "embedding", "index_copy_")


class StepProfile(NamedTuple):
    """Means per training step."""

    milliseconds: float  # wall time, without the profiler
    kernel_count: float
    kernel_microseconds: Counter[str]
    flop_count: float
    byte_count: float


class ByteCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.byte_count = 0

    def add_operands(self, operands: object) -> None:
        tensors = (leaf for leaf in tree_leaves(operands) if torch.is_tensor(leaf))
        self.byte_count += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.__name__.partition(".")[0]
        if name in GATHERS:
            self.add_operands(
                (args[1:], result, result) if name[-1] != "_" else (args[1:], args[-1])
            )
        elif not op.is_view and "empty" not in name:
            self.add_operands(
                result if name.startswith("new_") or "_like" in name else (args, result)
            )
        return result


def measure_limits() -> tuple[float, float]:
    """Return the peak TF32 FLOP/s, and the peak bytes read plus written per second."""
    matrix, source = torch.randn(8192, 8192, device="cuda"), torch.randn(1 << 28, device="cuda")
    with use_tf32_matmul():
        product_seconds = do_bench(lambda: matrix @ matrix, return_mode="median") / 1e3
    copy_seconds = do_bench(source.clone, return_mode="median") / 1e3
    return 2 * len(matrix) ** 3 / product_seconds, 2 * source.nbytes / copy_seconds


def profile_step(split: Path, preset: str, settings: dict[str, Any] | None = None) -> StepProfile:
    with create_temp_directory() as directory:
        run_epoch = _start_training(split, preset, settings or {}, directory)
        seconds = min(run_epoch() for _ in range(6))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            run_epoch()
        kernels = [e for e in profiler.key_averages() if e.self_device_time_total]
        kernels = [event for event in kernels if "HtoD" not in event.key]  # on the copy stream

        run_epoch = _start_training(split, preset, {}, directory)
        with patch("distmc.runtime.collectives.can_capture_graph", return_value=False):
            run_epoch()
        launch, counter = JITFunction.run, ByteCounter()

        def count_launch(kernel: JITFunction, *operands: Any, **options: Any) -> Any:
            counter.add_operands(operands)
            return launch(kernel, *operands, **options)

        flops = FlopCounterMode(display=False)
        with patch.object(JITFunction, "run", count_launch), flops, counter:
            run_epoch()
    return StepProfile(
        1e3 * seconds / STEPS,
        sum(event.count for event in kernels) / STEPS,
        Counter({event.key: event.self_device_time_total / STEPS for event in kernels}),
        flops.get_total_flops() / STEPS,
        counter.byte_count / STEPS,
    )


def _start_training(
    split: Path, preset: str, settings: dict[str, Any], directory: Path
) -> Callable[[], float]:
    """Return a function that trains the next epoch and returns its duration in seconds."""
    example_count = STEPS * load_config(preset).training.batch_size
    fixed = {"training.epoch_examples": example_count, "gpu.fast_path": True}
    config = load_config(preset, settings | fixed)
    inputs = Inputs(split / "train.csv", split / "valid.csv")
    data = prepare_dataset(inputs, config, StorageDirectory(directory), Progress())
    data.store_shards(Progress())
    trainer = GradientTrainer(
        Job(data, StorageDirectory(directory), None), torch.device("cuda"), Progress()
    )
    epochs = iter(range(1, config.training.epochs + 1))

    def run_epoch() -> float:
        started = time.perf_counter()
        trainer.train_epoch(next(epochs), 0, lambda _: None)
        return time.perf_counter() - started

    return run_epoch
