"""Roofline efficiency of each CPU op, forward and backward.

The compute bound is the op's FLOPs at the best measured float32 matmul rate. The memory bound is
the time of a copy that moves as many bytes as the op's inputs and outputs. "Share" is the larger
bound divided by the measured time. Graph ops get a batch of 128 subgraphs of `ml-100k`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from distmc.config import load_config
from distmc.models.batch import build_edges
from distmc.ops.attention import compute_edge_attention
from distmc.ops.cpu.activation import LEAKY_RELU
from distmc.ops.cpu.gemm import add_product
from distmc.ops.dense import apply_dense
from distmc.ops.edge_dot import compute_edge_dot
from distmc.ops.gaussian_sample import sample_latent
from distmc.ops.relational_conv import apply_relational_conv
from distmc.ops.sparse import CsrIndex, sddmm, spmm
from distmc.ops.subgraph_batch import Edges
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.runtime.threads import configure_process
from distmc.storage.directory import StorageDirectory
from timing.harness import (
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
)

WIDTH, REPEATS = 64, 30


class Case(NamedTuple):
    name: str
    op: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    flops: int  # forward and backward
    index_bytes: int = 0


@configure_process()
def run_benchmark(bench: Benchmark) -> None:
    rates = {
        "float32 products, PyTorch": _measure_torch_flops(torch.float32),
        "float32 products, distmc's, within the cache": _measure_gemm_flops(),
        "bfloat16 products, PyTorch": _measure_torch_flops(torch.bfloat16),
    }
    flops_per_s = max(list(rates.values())[:2])
    print_heading("Limits", "Work", "Rate")
    for name, rate in rates.items():
        print_row(name, f"{rate / 1e9:.0f} GFLOP/s")
    print_row("Copying 512 MB, read plus written", f"{1.024 / _time_copy(1_024_000_000):.0f} GB/s")
    print_heading("Kernels", "Op", "ms", "GFLOP/s", "GB/s", "Limit", "Share")
    for case in _build_cases(_sample_edges(bench)):
        seconds, byte_count = _time_case(case)
        bounds = {"products": case.flops / flops_per_s, "memory": _time_copy(byte_count)}
        limit = max(bounds, key=bounds.get)
        cells = (f"{amount / seconds / 1e9:.0f}" for amount in (case.flops, byte_count))
        print_row(
            case.name, f"{1e3 * seconds:.2f}", *cells, limit, f"{bounds[limit] / seconds:.0%}"
        )


def _build_cases(edges: Edges) -> Iterator[Case]:
    n, e, w = edges.node_count, len(edges.user_E), WIDTH
    aggregator_count = int(np.diff(edges.partition.level_offsets_BR).sum())
    layer = [(n, w), (edges.level_count, w, w), (w, w), (w,)]
    flops = 6 * (2 * aggregator_count + n) * w * w

    def apply_conv(x: Tensor, *weights: Tensor) -> Tensor:
        return apply_relational_conv(x, edges, *weights)

    def apply_attention(x: Tensor, *weights: Tensor) -> Tensor:
        return compute_edge_attention(x, edges, *weights)

    yield Case("Relational layer", apply_conv, layer, flops + 8 * e * w, 8 * e)
    yield Case("The same, weighted", apply_conv, [*layer, (e,)], flops + 12 * e * w, 8 * e)
    scoring = [(n, w), (2, w, w), (w,), (w,)]
    yield Case("Attention", apply_attention, scoring, 6 * n * w * w + 6 * e * w, 8 * e)
    yield Case("Edge decoder", lambda z: compute_edge_dot(z, edges), [(n, w)], 6 * e * w, 8 * e)
    yield Case("Latent sample", lambda m: sample_latent(m, True)[0], [(n, 2 * w)], 16 * n * w)
    for rows, d, h, dropout in ((n, w, 2 * w, 0), (512, 256, 128, 0.2)):
        yield Case(
            f"Dense, {rows:,} by {d} by {h}" + ", with dropout" * bool(dropout),
            lambda *tensors, dropout=dropout: apply_dense(*tensors, LEAKY_RELU, dropout),
            [(rows, d), (d, h), (h,)],
            6 * rows * d * h,
        )
    users, items, e = 256, 3000, 256 * 128  # as in a batch of `deep-mmmf` on MovieLens
    index = CsrIndex(torch.arange(0, e + 1, e // users), torch.randint(items, (e,)).int())
    table = (items, w + 1)
    yield Case("Pooling histories", lambda *t: spmm(*t, index), [table, (e,)], 6 * e * w, 8 * e)
    queries = (users, w + 1)
    yield Case("Scoring histories", lambda *t: sddmm(*t, index), [queries, table], 6 * e * w, 8 * e)


def _time_case(case: Case) -> tuple[float, int]:
    """Return seconds and bytes moved. Both passes read the inputs; every tensor has a gradient."""
    tensors = [(0.1 * torch.randn(shape)).requires_grad_() for shape in case.shapes]
    grad = torch.randn_like(case.op(*tensors))
    seconds = measure_min_seconds(
        lambda: torch.autograd.grad(case.op(*tensors), tensors, grad), REPEATS
    )
    return seconds, 3 * sum(t.nbytes for t in tensors) + 2 * (grad.nbytes + case.index_bytes)


def _sample_edges(bench: Benchmark) -> Edges:
    split, config = bench.get_split("ml-100k"), load_config("mccl-paper", {})
    with create_temp_directory() as root:
        data = prepare_dataset(
            Inputs(split / "train.csv"), config, StorageDirectory(root), Progress()
        )
        rows = data.get_shards("train").read_shard(0, 0).take(np.arange(128))
        return build_edges(rows, np.arange(len(data.ratings.scale)))


def _measure_torch_flops(dtype: torch.dtype, size: int = 1536) -> float:
    left, right, out = torch.randn(3, size, size).to(dtype)
    return 2 * size**3 / measure_min_seconds(lambda: torch.mm(left, right, out=out), 5)


def _measure_gemm_flops(rows: int = 48, repeats: int = 2000) -> float:
    @numba.njit(parallel=True)
    def repeat_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        for thread in numba.prange(len(out)):
            for _ in range(repeats):
                add_product(out[thread], left, right)

    threads = numba.get_num_threads()
    shapes = ((threads, rows, WIDTH), (rows, WIDTH), (WIDTH, WIDTH))
    arrays = [torch.randn(shape).numpy() for shape in shapes]
    seconds = measure_min_seconds(lambda: repeat_product(*arrays), REPEATS)
    return 2 * threads * repeats * rows * WIDTH**2 / seconds


def _time_copy(byte_count: int) -> float:
    source = torch.ones(byte_count // 8)
    copy = source.clone()
    return measure_min_seconds(lambda: copy.copy_(source), REPEATS)
