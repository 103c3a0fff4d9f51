"""A fully connected layer, fused with input dropout and the output activation."""

import torch
from torch import Tensor

from distmc.ops.cpu.activation import LINEAR, TORCH_ACTIVATIONS
from distmc.ops.cpu.dense import FusedDense, fits_kernel
from distmc.ops.cpu.random import DropoutMask
from distmc.ops.precision import is_bfloat16_enabled
from distmc.ops.random import apply_dropout


def apply_dense(
    x_ND: Tensor,
    weight_DH: Tensor,
    bias_H: Tensor,
    activation: int = LINEAR,
    dropout_rate: float = 0,
) -> Tensor:
    """Return `activation(dropout(x_ND) @ weight_DH + bias_H)`."""
    if fits_kernel(weight_DH):
        mask = DropoutMask.from_rate(dropout_rate)
        return FusedDense.apply(x_ND, weight_DH, bias_H, activation, mask)
    dtype = torch.bfloat16 if is_bfloat16_enabled() else torch.float32
    input_ND = apply_dropout(x_ND, dropout_rate)
    product_NH = torch.addmm(bias_H.to(dtype), input_ND.to(dtype), weight_DH.to(dtype))
    return TORCH_ACTIVATIONS[activation](product_NH.float())
