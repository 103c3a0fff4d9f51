"""The two non-differentiable primitives of the ops over edges, with Numba and Triton kernels.

Both take a row index per edge for each of two matrices, and skip the padding from `offsets[-1]` on.
"""

import numpy as np
from torch import Tensor

from distmc.ops.backend import uses_numba
from distmc.ops.cpu import sparse as cpu
from distmc.ops.cpu.launch import to_numpy

_UNWEIGHTED = np.empty(0, np.float32)


def add_rows(
    into: Tensor,
    to_E: Tensor,
    source: Tensor,
    from_E: Tensor,
    weight_E: Tensor | None,
    offsets: Tensor,
) -> None:
    """Compute `into[to_E[e]] += weight_E[e] * source[from_E[e]]` for each edge e.

    The edge ranges delimited by `offsets` run in parallel, so their `to_E` rows must be disjoint.
    """
    if uses_numba(offsets):
        weights = _UNWEIGHTED if weight_E is None else to_numpy(weight_E)
        cpu.add_rows(*map(to_numpy, (offsets, into, to_E, source, from_E)), weights)
    else:
        from distmc.ops.triton import sparse as gpu

        tensors = (into, to_E, source, from_E, weight_E, offsets[-1:])
        gpu.launch_over_edges(gpu.add_rows, len(to_E), into.shape[1], *tensors)


def add_dots(
    into_E: Tensor, left: Tensor, left_E: Tensor, right: Tensor, right_E: Tensor, offsets: Tensor
) -> None:
    """Compute `into_E[e] += left[left_E[e]] @ right[right_E[e]]` for each edge e."""
    tensors = (into_E, left, left_E, right, right_E)
    if uses_numba(offsets):
        cpu.add_dots(*map(to_numpy, (offsets, *tensors)))
    else:
        from distmc.ops.triton import sparse as gpu

        gpu.launch_over_edges(gpu.add_dots, len(into_E), left.shape[1], *tensors, offsets[-1:])
