"""Counter-based random numbers, which do not depend on the order of the draws or on the thread."""

from typing import Any

import numpy as np

from distmc.runtime.jit import jitable_inline


@jitable_inline
def mix_bits(state: Any) -> Any:
    """Apply one SplitMix64 step (Steele, Lea and Flood, 2014) to a uint64 scalar or array."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@jitable_inline
def draw_uniform_float(state: Any, counter: int) -> Any:
    """Return the uniform sample in [0, 1) at index `counter` of the random stream `state`."""
    return (mix_bits(state + np.uint64(counter)) >> np.uint64(11)) / 2.0**53


@jitable_inline
def seed_stream(seed: Any, first: Any, second: Any) -> Any:
    """Derive the state of a random stream from `seed` and two 32-bit keys."""
    return mix_bits(mix_bits(seed) ^ (np.uint64(first) << np.uint64(32) | np.uint64(second)))


def draw_pair_uniforms(user_B: np.ndarray, item_B: np.ndarray, count: int) -> np.ndarray:
    """Return `count` uniform samples in [0, 1) per pair, determined only by its user and item."""
    state_B = seed_stream(np.zeros(len(user_B), np.uint64), user_B, item_B)
    return draw_uniform_float(state_B[:, None] + np.arange(count, dtype=np.uint64), 0)
