"""Additive effects of a rating's time: per day, per (user, day) and per (user, 2-minute window)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distmc.graph.csr import Adjacency
from distmc.graph.timeline import DAY
from distmc.models.bpmf.randomness import RandomSource
from distmc.models.bpmf.steps import add_effects, sum_groups

# Name: (window length in seconds, whether the effect is per user).
TIME_WINDOWS = {"day": (DAY, False), "user-day": (DAY, True), "user-minute": (120.0, True)}
NO_TIME = -1
INITIAL_PRECISION = 30.0  # used while all effects are zero, as before the first draw


def compute_window_keys(window: str, user: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the key `user << 32 | period` of each rating in `window`.

    The user is 0 if `window` is global, and the key is `NO_TIME` if `time` is NaN.
    """
    seconds, is_per_user = TIME_WINDOWS[window]
    has_time = np.isfinite(time)
    period = (np.where(has_time, time, 0) // seconds % 2**32).astype(np.int64)
    return np.where(has_time, (user.astype(np.int64) * is_per_user) << 32 | period, NO_TIME)


@dataclass(frozen=True)
class TemporalEffects:
    """The training ratings, grouped by their keys for one entry of `TIME_WINDOWS`."""

    name: str
    keys: Tensor  # ascending
    group_E: Tensor

    @classmethod
    def from_ratings(cls, by_user: Adjacency, device: torch.device) -> list["TemporalEffects"]:
        """Return one instance per time window, or none if `by_user` has no timestamps."""
        user_E = np.arange(by_user.node_count, dtype=np.int32).repeat(by_user.degrees)
        effects = []
        for window in TIME_WINDOWS if len(by_user.times) else ():
            key_E = compute_window_keys(window, user_E, by_user.times)
            keys, group_E = np.unique(key_E, return_inverse=True)
            arrays = keys, group_E.astype(np.int32)
            effects.append(cls(window, *(torch.from_numpy(array).to(device) for array in arrays)))
        return effects

    def draw_effects(
        self, effect_G: Tensor, error_E: Tensor, weight_E: Tensor, rng: RandomSource
    ) -> tuple[Tensor, Tensor]:
        """Return the effects' conditional means and a new draw, and update `error_E` in place."""
        count, squares = len(effect_G), effect_G.square().sum(dtype=torch.float64)
        prior = rng.draw_precision(count, squares).masked_fill_(squares == 0, INITIAL_PRECISION)
        weight_G = sum_groups(weight_E, self.group_E, count)
        total_G = sum_groups(weight_E * error_E, self.group_E, count) + weight_G * effect_G
        variance_G = (self.keys != NO_TIME) / (weight_G + prior)
        mean_G = total_G * variance_G
        noise_G = rng.draw_normal_samples([count], torch.float64)
        drawn_G = (mean_G + noise_G * variance_G.sqrt()).float()
        add_effects(error_E, effect_G - drawn_G, self.group_E)
        return mean_G.float(), drawn_G
