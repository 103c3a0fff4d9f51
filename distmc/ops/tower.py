"""An embedding lookup followed by an MLP."""

from torch import Tensor

from distmc.ops.cpu.activation import LEAKY_RELU, LINEAR
from distmc.ops.cpu.tower import FusedTower, TowerInputs
from distmc.ops.dense import apply_dense


def apply_tower(tower: TowerInputs) -> Tensor:
    """Embed `tower.id_N` and apply the MLP: dropout before each layer, LeakyReLU between layers."""
    id_N, table_CD, parameters, rate = tower
    if tower.fits_kernels():
        return FusedTower.apply(tower, table_CD, *parameters)
    x_ND = table_CD.index_select(0, id_N)
    for i in range(0, len(parameters), 2):
        activation = LEAKY_RELU if i + 2 < len(parameters) else LINEAR
        x_ND = apply_dense(x_ND, parameters[i], parameters[i + 1], activation, rate)
    return x_ND
