"""Passes a variable number of tensors to a kernel by address.

Numba recompiles a tuple of arrays for each length, and `Tensor.numpy` costs microseconds per call.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor


def are_addressable(tensors: Sequence[Tensor]) -> bool:
    return all(t.dtype is torch.float32 and t.is_cpu and t.is_contiguous() for t in tensors)


def get_addresses(tensors: Sequence[Tensor]) -> np.ndarray:
    """Return the data pointers of `tensors`, which must pass `are_addressable` and stay alive."""
    return np.array([tensor.data_ptr() for tensor in tensors], np.uint64)


@intrinsic
def as_pointer(typing_context: Any, address: Any) -> Any:
    """Cast an integer `address` to a float32 pointer for `numba.carray`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.uint64), generate_code
