"""Captures a training step as a CUDA graph, since kernel launch overhead dominates its time."""

from collections.abc import Hashable
from contextlib import nullcontext

import torch
from torch import Tensor

from distmc.ops.backend import has_triton, use_backend
from distmc.runtime import collectives
from distmc.training.packing import PackedBatch
from distmc.training.step import TrainStep


class StepRunner:
    """Runs `step` on packed batches, with one CUDA graph per bucket (padded batch shape).

    A bucket's first step runs eagerly, to compile its kernels and open NCCL's connections. All
    workers use the same buckets, so they capture at the same step, as NCCL requires.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step, device = step, step.network.device
        self._learning_rate = torch.zeros((), device=device)  # CUDA graphs capture its address
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda" and collectives.can_capture_graph():
            self._stream = torch.cuda.Stream(device)
            self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, packed: PackedBatch, learning_rate: float) -> None:
        self._learning_rate.fill_(learning_rate)
        if packed.bucket in self._graphs:
            graph, static_data = self._graphs[packed.bucket]
            static_data.copy_(packed.data)
            graph.replay()
        elif self._stream is None:
            self._run_eagerly(packed)
        else:
            self._run_and_capture(packed._replace(data=packed.data.clone()), self._stream)

    def _run_eagerly(self, packed: PackedBatch) -> None:
        batch = packed.unpack_tensors()  # on every call, as a batch caches derived tensors
        with use_backend("triton") if packed.data.is_cuda and has_triton() else nullcontext():
            self._step(batch, self._learning_rate)

    def _run_and_capture(self, static: PackedBatch, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            self._run_eagerly(static)
        graph = torch.cuda.CUDAGraph()
        # Graphs share a memory pool, as no tensor outlives its step. Thread-local capture lets
        # other threads continue to upload batches.
        with torch.cuda.graph(graph, self._memory_pool, stream, "thread_local"):
            self._run_eagerly(static)
        self._graphs[static.bucket] = graph, static.data
