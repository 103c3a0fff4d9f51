"""Reparameterized sampling for a variational encoder, fused with the KL divergence."""

from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.cpu.gaussian_sample import MAX_LOG_STD, GaussianSample
from distmc.ops.random import sample_gaussian_like


def sample_latent(moments_N2H: Tensor, noise: bool) -> tuple[Tensor, Tensor]:
    r"""Return a sample `z_NH` and each node's KL divergence from the standard normal.

    .. math:: z = \mu + \epsilon \sigma, \quad
              KL = \tfrac12 \sum (\mu^2 + \sigma^2 - 1) - \sum \log \sigma

    `moments_N2H` concatenates μ and log σ, which is clamped to `MAX_LOG_STD`. If `noise` is false,
    ε is zero.
    """
    mean_NH = moments_N2H.chunk(2, dim=1)[0]
    noise_NH = sample_gaussian_like(mean_NH) if noise else mean_NH.new_zeros(mean_NH.shape)
    return _transform_noise(moments_N2H, noise_NH)


@register_kernels(numba=GaussianSample.apply)
def _transform_noise(moments_N2H: Tensor, noise_NH: Tensor) -> tuple[Tensor, Tensor]:
    mean_NH, log_std_NH = moments_N2H.chunk(2, dim=1)
    log_std_NH = log_std_NH.clamp(max=float(MAX_LOG_STD))
    std_NH = log_std_NH.exp()
    divergence_N = (0.5 * (mean_NH.square() + std_NH.square() - 1) - log_std_NH).sum(1)
    return mean_NH.addcmul(noise_NH, std_NH), divergence_N
