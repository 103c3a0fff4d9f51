"""Checks the fused tower against an unfused reference implementation."""

from itertools import pairwise

import numba
import pytest
import torch
import torch.nn.functional as F

from distmc.ops.cpu.tower import TowerInputs
from distmc.ops.cpu.tower_hinge import compute_tower_hinge
from distmc.ops.losses import compute_smooth_hinge
from distmc.ops.random import apply_dropout
from distmc.ops.tower import apply_tower

TABLE_ROWS = 23


def create_tensors(widths, seed=0):
    torch.manual_seed(seed)
    layers = [(torch.randn(d, h) / d**0.5, torch.randn(h)) for d, h in pairwise(widths)]
    table = torch.randn(TABLE_ROWS, widths[0])
    table[0] = 0  # a zero embedding must not be mistaken for a dropped input
    return [table, *(tensor for layer in layers for tensor in layer)]


def run_tower(ids, rate, table, *parameters):
    torch.manual_seed(5)
    return apply_tower(TowerInputs(ids, table, list(parameters), rate))


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("row_count", [1, 7, 200])
@pytest.mark.parametrize("widths", [(9, 1), (32, 16, 4), (100, 72, 33, 20), (5, 400, 400)])
def test_tower_matches_unfused_layers(device, widths, row_count, rate):
    tensors, ids = create_tensors(widths), (torch.arange(row_count) * 5 + 3) % TABLE_ROWS
    torch.manual_seed(5)
    masks = [
        apply_dropout(torch.ones(row_count, d, device=device), rate).cpu() for d in widths[:-1]
    ]

    def compute_expected(table, *parameters):
        x = table[ids]
        for mask, weight, bias in zip(masks, parameters[::2], parameters[1::2], strict=True):
            out = (x * mask) @ weight + bias
            x = F.leaky_relu(out)
        return out

    leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in tensors]
    doubles = [tensor.double().requires_grad_() for tensor in tensors]
    actual, expected = run_tower(ids.int().to(device), rate, *leaves), compute_expected(*doubles)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, leaves, grad.to(actual))),
        (expected, *torch.autograd.grad(expected, doubles, grad)),
        rtol=1e-4,
        atol=2e-4,
        check_device=False,
        check_dtype=False,
    )


def test_empty_batch_has_zero_gradients(device):
    tensors = [tensor.to(device).requires_grad_() for tensor in create_tensors((8, 6, 3))]
    out = run_tower(torch.zeros(0, dtype=torch.int32, device=device), 0.2, *tensors)
    assert out.shape == (0, 3)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), tensors))


@pytest.mark.parametrize("invalid_id", [-1, TABLE_ROWS])
def test_out_of_range_id_raises_index_error(invalid_id):
    with pytest.raises(IndexError, match="ids must be from 0 to 22"):
        run_tower(torch.tensor([0, invalid_id]), 0, *create_tensors((8, 3)))


def test_thread_count_affects_only_gradient_rounding():
    tensors = [tensor.requires_grad_() for tensor in create_tensors((20, 40, 5))]
    results = []
    for thread_count in (1, numba.get_num_threads()):
        numba.set_num_threads(thread_count)
        out = run_tower(torch.arange(500) % TABLE_ROWS, 0.2, *tensors)
        results.append((out, *torch.autograd.grad(out.square().mean(), tensors)))
    assert results[0][0].equal(results[1][0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("row_count", [0, 1, 200])
def test_fused_hinge_matches_unfused_ops(row_count):
    towers, leaves, global_size = [], [], 300
    for seed, widths in enumerate([(10, 20, 7), (12, 7), (6, 5, 3)]):
        table, *parameters = (tensor.requires_grad_() for tensor in create_tensors(widths, seed))
        towers.append(TowerInputs(torch.randint(TABLE_ROWS, [row_count]), table, parameters, 0.2))
        leaves += table, *parameters
    level, levels = torch.randint(4, [row_count]), torch.tensor([1, 2, 4, 9]).double()
    torch.manual_seed(5)
    actual = compute_tower_hinge(towers, level, levels, 2.0, global_size)
    torch.manual_seed(5)
    user, item, thresholds = map(apply_tower, towers)
    margin = thresholds - (user * item).sum(1, keepdim=True)
    prediction = 1 + (-2 * margin.double()).sigmoid() @ levels.diff()
    expected = compute_smooth_hinge(margin, level) / global_size, prediction, (margin <= 0).sum(1)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(3 * r[0], leaves) for r in (actual, expected)))
