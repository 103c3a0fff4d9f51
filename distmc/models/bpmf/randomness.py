"""Random numbers for the Gibbs sampler, generated on its device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class RandomSource:
    """A random generator: NumPy's on a CPU, where it is faster, and otherwise PyTorch's."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._host, self._device = np.random.default_rng(seeds), device
        self._generator = None if device.type == "cpu" else self._create_generator()

    def draw_normal_samples(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if self._generator is not None:
            return torch.randn(shape, generator=self._generator, dtype=dtype, device=self._device)
        host_dtype = np.float32 if dtype == torch.float32 else np.float64
        return torch.from_numpy(self._host.standard_normal(shape, host_dtype))

    def draw_uniform_samples(self, count: int) -> Tensor:
        if self._generator is not None:
            return torch.rand(
                count, generator=self._generator, dtype=torch.float64, device=self._device
            )
        return torch.from_numpy(self._host.random(count))

    def draw_precision(self, count: Tensor | int, squares: Tensor, prior: float = 1) -> Tensor:
        """Draw the precision of `count` zero-mean Gaussian values whose squares sum to `squares`.

        Elementwise, in float32. `prior` is the pseudo-count of unit-variance values in the prior.
        """
        if self._generator is not None:
            concentration = torch.full_like(squares, prior / 2).add_(count, alpha=0.5)
            # torch.distributions.Gamma calls this too, but takes no generator.
            gamma = torch._standard_gamma(concentration, self._generator)
            return (2 * gamma / (prior + squares)).float()
        precision = self._host.gamma((prior + np.asarray(count)) / 2, 2 / (prior + squares.numpy()))
        return torch.from_numpy(np.asarray(precision, np.float32))

    def _create_generator(self) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(int(self._host.integers(2**63)))
