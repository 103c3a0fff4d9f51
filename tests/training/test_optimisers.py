"""Compares the dense and sparse Adam implementations with `torch.optim`."""

import numpy as np
import pytest
import torch

from distmc.training.adam import Adam, AdamOptions
from distmc.training.sparse_adam import SparseAdamW


@pytest.mark.parametrize("options", [AdamOptions(0, 0), AdamOptions(0.1, 0), AdamOptions(0, 0.01)])
def test_adam_matches_torch_optim(options):
    torch.manual_seed(0)
    actual = [torch.randn(5, 3, requires_grad=True), torch.randn(7, requires_grad=True)]
    expected = [weight.detach().clone().requires_grad_() for weight in actual]
    adam = Adam(actual, options)
    optimizer_class = torch.optim.AdamW if options.weight_decay else torch.optim.Adam
    reference = optimizer_class(
        expected, lr=0.05, weight_decay=options.weight_decay or 2 * options.l2
    )
    for _ in range(20):
        reference.zero_grad()
        sum(weight.sin().sum() for weight in actual + expected).backward()
        adam.step(0.05)
        reference.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("weight_decay", "tolerance"), [(0, 1e-4), (0.05, 5e-3)])
def test_deferred_updates_match_dense_adamw(weight_decay, tolerance, device):
    rng, step_count = np.random.default_rng(0), 300
    initial, target = torch.from_numpy(rng.normal(size=(2, 40, 6))).float().to(device)
    probability = np.r_[0, np.geomspace(0.002, 1, 39)]  # the probability that a step reads each row
    table, dense = initial.clone(), initial.clone().requires_grad_()
    optimizer = SparseAdamW(table, AdamOptions(weight_decay, 0), step_count)
    reference = torch.optim.AdamW([dense], weight_decay=weight_decay)
    for epoch in range(2):
        for step in range(step_count):
            rate = reference.param_groups[0]["lr"] = 0.01 * (1 + np.sin(step / 20) / 2)
            indices = rng.permutation(np.flatnonzero(rng.random(40) < probability))
            noisy = target[indices] + target.new_tensor(rng.normal(size=(len(indices), 6)))
            reference.zero_grad()
            gathered = optimizer.gather_rows(indices)
            torch.testing.assert_close(gathered, dense[indices], rtol=0, atol=tolerance)
            sum((rows - noisy).square().sum() for rows in (gathered, dense[indices])).backward()
            optimizer.step(rate)
            reference.step()
            if (epoch, step) == (0, 100):  # simulate resuming from a checkpoint
                state = optimizer.state_dict()
                optimizer = SparseAdamW(table, AdamOptions(weight_decay, 0), step_count)
                for name, tensor in optimizer.state_dict().items():
                    tensor.copy_(state[name])
        optimizer.flush_updates()
        torch.testing.assert_close(table, dense.detach(), rtol=0, atol=tolerance)
    assert (table - initial).abs().mean() > 0.3
