"""Gather and scatter of optimizer state rows, outside autograd.

`state` holds three tables: the weights, and Adam's first and second moments.
"""

from collections.abc import Sequence

from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.cpu import sparse_adam


@register_kernels(numba=sparse_adam.gather_updated_rows)
def gather_updated_rows(
    index_U: Tensor, state: Sequence[Tensor], factor_U4: Tensor, epsilon: float
) -> list[Tensor]:
    """Return the rows `index_U` of `state`, with their deferred updates applied.

    Column 0 of `factor_U4` is the step size along Adam's direction. Columns 1 to 3 then scale the
    weights, the first moments and the second moments.
    """
    rows = weight_UD, first_UD, second_UD = [table.index_select(0, index_U) for table in state]
    step_size_U1, *scales = factor_U4.split(1, dim=1)
    weight_UD.addcdiv_(first_UD * step_size_U1, second_UD.sqrt().add_(epsilon), value=-1)
    return [rows_UD.mul_(scale_U1) for rows_UD, scale_U1 in zip(rows, scales, strict=True)]


@register_kernels(numba=sparse_adam.scatter_rows)
def scatter_rows(index_U: Tensor, state: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
    """Write `rows` to the tables in `state` at `index_U`, which must have no duplicates."""
    for table_CD, rows_UD in zip(state, rows, strict=True):
        table_CD.index_copy_(0, index_U, rows_UD)
