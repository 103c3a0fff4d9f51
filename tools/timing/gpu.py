"""Single-GPU benchmarks: parity with the CPU, throughput, accuracy, and a profile of each step.

The parity check runs the CUDA tests, and trains each preset for PARITY_STEPS without noise on both
devices. Each preset then runs by itself as a full command, with its kernels already compiled.
Throughput is `examples_per_s`, without the first and last epochs, of a run on stored shards; the
command time is of a run that samples them. The reference implementations get batches that are
already on the GPU, and report their best of three passes.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from distmc.config import load_config
from timing.gpu_profile import measure_limits, profile_step
from timing.harness import (
    Benchmark,
    CommandResult,
    compute_steady_mean,
    create_temp_directory,
    print_heading,
    print_row,
    read_history,
    run_python,
)

PARITY_STEPS = 200
TESTS = ("ops", "models", "training")
# Runs the CLI, then prints the peak memory reserved by PyTorch's allocator.
COMMAND = """
import atexit, torch
from distmc.cli import main
atexit.register(lambda: print(torch.cuda.max_memory_reserved()))
main()
"""


class Case(NamedTuple):
    split: str
    preset: str
    has_reference: bool = False

    def __str__(self) -> str:
        return f"`{self.preset}`, `{self.split}`"


STEP_CASES = (
    Case("office", "mccl-paper", has_reference=True),
    Case("ml-100k", "mccl-paper", has_reference=True),
    Case("ml-1m", "deep-mmmf-paper", has_reference=True),
    Case("ml-100k", "mccl"),
    Case("ml-1m", "deep-mmmf"),
)
GIBBS_CASE = Case("ml-1m", "bpmf")


def run_benchmark(bench: Benchmark) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report_parity(bench)
    report_runs(bench)
    report_profiles(bench)


def report_parity(bench: Benchmark) -> None:
    for case in STEP_CASES:
        bench.get_split(case.split)
    jobs = [(case, device) for case in STEP_CASES for device in ("cuda", "cpu")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        errors = dict(
            zip(jobs, pool.map(lambda job: _measure_parity_rmse(bench, *job), jobs), strict=True)
        )
    print_heading(f"Test RMSE after {PARITY_STEPS} steps without noise", "Case", "GPU", "CPU")
    for case in STEP_CASES:
        print_row(case, *(f"{errors[case, device]:.4f}" for device in ("cuda", "cpu")))
    paths = (Path(__file__).parents[2] / "tests" / name for name in TESTS)
    tests = run_python("-m", "pytest", "-q", "-k", "cuda", "--numprocesses=12", *paths, threads=1)
    print(f"\nCUDA tests: {tests.stdout.splitlines()[-1]}")


def report_runs(bench: Benchmark) -> None:
    columns = ("Reference, per s", "distmc, per s", "Ratio", "Epochs", "Command, s", "Test RMSE")
    print_heading("Whole runs", "Case", *columns, "Peak GiB")
    for case in (*STEP_CASES, Case("ml-1m", "mccl"), GIBBS_CASE):
        reference = _measure_reference_rate(bench, case)
        with create_temp_directory() as run:
            command = _run_training(bench, case, run)
            results = (
                len(read_history(run)),
                f"{command.seconds:.0f}",
                f"{_read_test_rmse(run):.4f}",
            )
            if case.preset == "mccl":  # other presets finish sampling within the first epoch
                _run_training(bench, case, run, "--overwrite")
            rate = compute_steady_mean(run, "examples_per_s")
        rates = (
            [f"{reference:,.0f}", f"{rate:,.0f}", f"{rate / reference:.1f}"]
            if reference
            else ["", f"{rate:,.0f}", ""]
        )
        print_row(case, *rates, *results, f"{int(command.stdout.splitlines()[-1]) / 2**30:.1f}")


def report_profiles(bench: Benchmark) -> None:
    flop_rate, byte_rate = measure_limits()
    title = f"Steps, against {flop_rate / 1e12:.0f} TFLOP/s in TF32 and {byte_rate / 1e12:.1f} TB/s"
    print_heading(
        title, "Case", "ms", "Kernels", "GPU busy", "Arithmetic", "Bandwidth", "Longest kernel"
    )
    for case in STEP_CASES:
        step = profile_step(bench.get_split(case.split), case.preset)
        seconds, busy = step.milliseconds / 1e3, step.kernel_microseconds.total()
        min_seconds = busy / 1e6, step.flop_count / flop_rate, step.byte_count / byte_rate
        ((name, microseconds),) = step.kernel_microseconds.most_common(1)
        print_row(
            case,
            f"{step.milliseconds:.2f}",
            f"{step.kernel_count:.0f}",
            *(f"{limit / seconds:.1%}" for limit in min_seconds),
            f"`{name.removeprefix('void ').partition('<')[0]}`, {microseconds / busy:.0%}",
        )


def _measure_reference_rate(bench: Benchmark, case: Case) -> float | None:
    """Measure the reference implementation on the GPU, or for `bpmf` distmc on two CPU cores."""
    if case == GIBBS_CASE:
        with create_temp_directory() as run:
            _run_training(bench, case, run, "--epochs=3", device="cpu", threads=2)
            return compute_steady_mean(run, "examples_per_s")
    if not case.has_reference:
        return None
    script, steps = ("plain_mccl.py", 20) if "mccl" in case.preset else ("plain_mmmf.py", 300)
    options = (bench.get_split(case.split), "--steps", steps, "--device", "cuda")
    output = run_python("-B", bench.yardstick / script, *options).stdout
    return json.loads(output.splitlines()[-1])["trained_per_s"]


def _measure_parity_rmse(bench: Benchmark, case: Case, device: str) -> float:
    config = load_config(case.preset)
    settings = {"model.noise": "false", "model.dropout": 0}
    settings["training.epoch_examples"] = PARITY_STEPS * config.training.batch_size
    known = config.to_flat_dict()
    options = [f"--set={name}={value}" for name, value in settings.items() if name in known]
    with create_temp_directory() as run:
        _run_training(bench, case, run, "--epochs=1", *options, device=device, threads=2)
        return _read_test_rmse(run)


def _run_training(
    bench: Benchmark,
    case: Case,
    run: Path,
    *options: str,
    device: str = "cuda",
    threads: int | None = None,
) -> CommandResult:
    inputs = *bench.get_inputs(case.split), "--test", bench.get_split(case.split) / "test.csv"
    placement = "--out", run, "--device", device, "--workers", 1, "--set=gpu.fast_path=true"
    arguments = "train", *inputs, "--config", case.preset, *placement, *options
    return run_python("-c", COMMAND, *arguments, threads=threads)


def _read_test_rmse(run: Path) -> float:
    return json.loads((run / "metrics.json").read_text())["test"]["rmse"]
