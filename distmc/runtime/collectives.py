"""Collective operations over all workers. Without a process group, each is the identity."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_distributed() -> bool:
    """Return whether a process group exists. A group of one worker still runs the collectives."""
    return dist.is_initialized()


def can_capture_graph() -> bool:
    """Return whether a CUDA graph can capture the collectives; gloo runs them on the host."""
    return not is_distributed() or "nccl" in dist.get_backend()


class PendingSum:
    """Starts one differentiable all-reduce of `tensors`, which must have the same dtype.

    On a CPU, it overlaps with the computation between the constructor and `wait`. The backward pass
    sums the gradients over all workers, and overlaps with the backward pass of that computation.
    """

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = list(tensors)
        self._work: list[Any] = []  # the all-reduce in progress, shared by both autograd nodes
        if is_distributed():
            self._flat = _StartSum.apply(_flatten_tensors(self._tensors), self._work)

    def wait(self) -> list[Tensor]:
        """Return the sum of each tensor over all workers. Call this only once."""
        if not is_distributed():
            return self._tensors
        return _unflatten_tensors(_FinishSum.apply(self._flat, self._work), self._tensors)


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all workers. The backward pass sums the gradient over all workers."""
    return PendingSum(tensor).wait()[0]


def all_reduce_mean(tensor: Tensor) -> Tensor:
    return all_reduce_sum(tensor) / get_world_size() if get_world_size() > 1 else tensor


def pad_rows(rows: Tensor, offset: int, size: int) -> Tensor:
    """Pad `rows` with zeros, so that their sum over all workers is that of `all_gather_rows`."""
    if not is_distributed():
        return rows
    before, after = (
        rows.new_zeros(n, *rows.shape[1:]) for n in (offset, size - offset - len(rows))
    )
    return torch.cat([before, rows, after])


def all_gather_rows(rows: Tensor, offset: int, size: int) -> Tensor:
    """Return the `size` rows of the global batch, in which the local `rows` start at `offset`."""
    return all_reduce_sum(pad_rows(rows, offset, size))


def average_gradients(gradients: list[Tensor]) -> list[Tensor]:
    """Average `gradients` over all workers in one all-reduce, without DDP's host-side state."""
    if not is_distributed():
        return gradients
    dist.all_reduce(flat := _flatten_tensors(gradients))
    return _unflatten_tensors(flat.div_(get_world_size()), gradients)


def broadcast_values(*values: float) -> list[float]:
    """Return rank 0's `values` on every worker."""
    if get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.broadcast(tensor, 0, _get_host_group())
    return tensor.tolist()


def find_maximum(values: list[int], group: Any = None) -> list[int]:
    """Return the elementwise maximum of `values` over all workers, optionally through `group`."""
    maximum = torch.tensor(values)
    if get_world_size() > 1:
        dist.all_reduce(maximum, dist.ReduceOp.MAX, group or _get_host_group())
    return maximum.tolist()


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
    """Send the next `send_counts[r]` of `rows` to each rank r; return those received, by rank."""
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    group = _get_host_group() if rows.is_cpu else None
    dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group)
    return received


def create_background_group() -> Any:
    """Return a gloo group for a background thread, whose calls are unordered with the others.

    All ranks must call this.
    """
    return dist.new_group(backend="gloo") if get_world_size() > 1 else None


def _get_host_group() -> Any:
    """Return a gloo group of all ranks, whose collectives do not wait for a GPU."""
    return None if dist.get_backend() == "gloo" else _create_gloo_group(dist.group.WORLD)


@cache
def _create_gloo_group(world: dist.ProcessGroup) -> Any:
    return dist.new_group(dist.get_process_group_ranks(world), backend="gloo")


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _unflatten_tensors(flat: Tensor, templates: list[Tensor]) -> list[Tensor]:
    chunks = flat.split([template.numel() for template in templates])
    return [chunk.view_as(template) for chunk, template in zip(chunks, templates, strict=True)]


def _start_sum(tensor: Tensor, work: list[Any]) -> Tensor:
    summed = tensor.clone(memory_format=torch.contiguous_format)
    work.append(dist.all_reduce(summed, async_op=summed.is_cpu))  # NCCL does not block the host
    return summed


def _finish_sum(summed: Tensor, work: list[Any]) -> Tensor:
    if (handle := work.pop()) is not None:
        handle.wait()
    return summed


class _StartSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, work: list[Any]) -> Tensor:
        ctx.work = work
        return _start_sum(tensor, work)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _finish_sum(grad, ctx.work), None


class _FinishSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summed: Tensor, work: list[Any]) -> Tensor:
        ctx.work = work
        return _finish_sum(summed, work)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _start_sum(grad, ctx.work), None
