"""Quantization of float32 features to int8."""

import numpy as np

from distmc.runtime.jit import jitable_inline

# Features are quantized to int8 multiples of this step, which covers the range -4 to 4.
FEATURE_STEP = 1 / 32


@jitable_inline
def quantize_features(features: np.ndarray, output: np.ndarray) -> None:
    """Write the first `len(output)` `features` to `output` as int8 multiples of FEATURE_STEP."""
    limit = np.float32(127)
    for f in range(len(output)):
        steps = np.rint(features[f] * np.float32(1 / FEATURE_STEP))
        steps = steps if steps > -limit else -limit
        output[f] = np.int32(steps if steps < limit else limit)
