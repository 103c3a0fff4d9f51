import pytest
import scipy.stats
import torch

from distmc.ops.random import apply_dropout, sample_gaussian_like
from tests.support import call_serial_and_parallel


def test_noise_is_gaussian_and_independent(device):
    torch.manual_seed(0)
    first, second = (
        sample_gaussian_like(torch.empty(2000, 64, device=device)).cpu() for _ in range(2)
    )
    assert scipy.stats.kstest(first.ravel(), "norm").pvalue > 0.01
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert abs((first * other).mean()) < 0.01


def test_dropout_preserves_mean_and_masks_gradients(device):
    torch.manual_seed(0)
    x = torch.ones(1000, 100, device=device, requires_grad=True)
    out = apply_dropout(x, 0.2)
    out.sum().backward()
    assert out.unique().tolist() == [0, 1.25]
    assert out.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(x.grad, out)
    assert not torch.equal(apply_dropout(x, 0.2), out)


def sample_seeded_noise():
    torch.manual_seed(3)
    return apply_dropout(sample_gaussian_like(torch.empty(100, 9)), 0.2).tolist()


def test_seeded_noise_is_independent_of_thread_count():
    serial, parallel = call_serial_and_parallel(sample_seeded_noise)
    assert serial == parallel
