"""Weights that decrease with a time difference."""

from typing import Any

import numpy as np

from distmc.runtime.jit import jitable_inline


@jitable_inline
def compute_proximity(seconds: float) -> float:
    """Map a time difference to [0, 2]: 2 at zero, falling logarithmically to 0 at 15 years."""
    return max(0.0, 2 - np.log(1 + abs(seconds)) / 10)


@jitable_inline
def compute_decay(age: Any) -> Any:
    """Approximate `exp(-age)`, faster and with a heavier tail. `age` may be a SIMD vector."""
    return 1 / (1 + age * (1 + age * (0.5 + age * (1 / 6))))
