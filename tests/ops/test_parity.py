"""Checks the outputs and gradients of each op and backend against PyG or a reference equation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.nn import RGCNConv

from distmc.ops.attention import compute_edge_attention
from distmc.ops.cpu.activation import LEAKY_RELU, LINEAR, RELU, TANH
from distmc.ops.dense import apply_dense
from distmc.ops.edge_dot import compute_edge_dot
from distmc.ops.gaussian_sample import sample_latent
from distmc.ops.losses import compute_smooth_hinge
from distmc.ops.random import apply_dropout, sample_gaussian_like
from distmc.ops.relational_conv import apply_relational_conv
from distmc.ops.sparse import CsrIndex, sddmm, spmm
from tests.support import make_edge_case_edges

WIDTHS = pytest.mark.parametrize(("in_width", "width"), [(4, 64), (64, 64), (7, 13)])


def assert_parity(compute_actual, compute_expected, tensors, device):
    """Compare outputs and gradients, running `compute_expected` in float64 on the CPU."""
    results = []
    for function, conversion in (
        (compute_actual, {"device": device}),
        (compute_expected, {"dtype": torch.float64}),
    ):
        leaves = [tensor.to(**conversion, copy=True).requires_grad_() for tensor in tensors]
        output = function(*leaves)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, leaves, weights.to(output))])
    for actual, expected in zip(*results, strict=True):
        magnitude = expected.abs().max().item()
        assert magnitude > 0
        torch.testing.assert_close(
            actual.cpu().double(), expected, rtol=1e-4, atol=5e-5 * magnitude
        )


@pytest.fixture
def device(kernel_device):
    return kernel_device


@pytest.fixture
def edges():
    torch.manual_seed(0)
    return make_edge_case_edges()


@pytest.fixture
def device_edges(device, monkeypatch):
    # Gives several blocks, each with several subgraphs.
    monkeypatch.setattr("distmc.ops.cpu.edge_partition.BLOCK_SIZE", 500)
    return make_edge_case_edges(device)


def to_bidirectional(edges):
    ends = torch.stack([edges.user_E, edges.item_E]).long()
    return torch.cat([ends, ends.flip(0)], dim=1), edges.level_E.long().repeat(2)


def create_layer_tensors(edges, in_width, width):
    shapes = [
        (edges.node_count, in_width),
        (edges.level_count, in_width, width),
        (in_width, width),
        (width,),
    ]
    return [0.2 * torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 7, 13), (200, 100, 33), (67, 64, 128), (3, 400, 400)]
)
@pytest.mark.parametrize(
    ("activation", "function"),
    [(LINEAR, torch.clone), (TANH, torch.tanh), (RELU, F.relu), (LEAKY_RELU, F.leaky_relu)],
)
def test_dense_matches_torch(device, shape, activation, function):
    torch.manual_seed(1)
    row_count, in_width, width = shape
    tensors = [
        torch.randn(row_count, in_width),
        torch.randn(in_width, width) / in_width,
        torch.rand(width),
    ]
    assert_parity(
        lambda *t: apply_dense(*t, activation), lambda x, w, b: function(x @ w + b), tensors, device
    )


def test_dense_backward_is_thread_safe():
    torch.manual_seed(0)
    weight, bias = torch.randn(64, 64, requires_grad=True), torch.randn(64)

    def compute_gradient(x):
        return torch.autograd.grad(apply_dense(x, weight, bias, TANH).sum(), weight)[0]

    inputs = list(torch.randn(40, 2000, 64))
    with ThreadPoolExecutor(4) as executor:
        concurrent = list(executor.map(compute_gradient, inputs))
    torch.testing.assert_close(
        concurrent, list(map(compute_gradient, inputs)), rtol=1e-3, atol=1e-3
    )


def test_fused_dropout_matches_separate_dropout(device):
    torch.manual_seed(0)
    tensors = [torch.randn(200, 50), torch.randn(50, 40), torch.randn(40)]
    torch.manual_seed(5)
    mask = apply_dropout(torch.ones(200, 50, device=device), 0.3).cpu()

    def compute_actual(*tensors):
        torch.manual_seed(5)
        return apply_dense(*tensors, dropout_rate=0.3)

    assert_parity(compute_actual, lambda x, w, b: (x * mask) @ w + b, tensors, device)


@WIDTHS
@pytest.mark.parametrize("targets_only", [False, True])
def test_conv_matches_pyg(edges, device_edges, device, in_width, width, targets_only, monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", False)
    conv = RGCNConv(in_width, width, edges.level_count, aggr="add")

    def compute_expected(x, *weights):
        weights = dict(zip(("weight", "root", "bias"), weights, strict=True))
        torch.set_default_dtype(torch.float64)
        try:
            out = torch.func.functional_call(conv, weights, (x, *to_bidirectional(edges))).tanh()
        finally:
            torch.set_default_dtype(torch.float32)
        return out[edges.targets] if targets_only else out

    def compute_actual(x, *weights):
        return apply_relational_conv(x, device_edges, *weights, targets_only=targets_only)

    assert_parity(
        compute_actual, compute_expected, create_layer_tensors(edges, in_width, width), device
    )


@WIDTHS
@pytest.mark.parametrize("targets_only", [False, True])
def test_weighted_conv_matches_equation(edges, device_edges, device, in_width, width, targets_only):
    def compute_expected(x, weight, root, bias, attention):
        (source, target), level = to_bidirectional(edges)
        messages = torch.einsum("ed,edh,e->eh", x[source], weight[level], attention.repeat(2))
        out = (x @ root + bias).index_add(0, target, messages).tanh()
        return out[edges.targets] if targets_only else out

    def compute_actual(x, *rest):
        return apply_relational_conv(x, device_edges, *rest, targets_only=targets_only)

    tensors = [*create_layer_tensors(edges, in_width, width), torch.rand(len(edges.user_E))]
    assert_parity(compute_actual, compute_expected, tensors, device)


@WIDTHS
@pytest.mark.parametrize("distinct_count", [1000, 2], ids=["distinct", "tied"])
def test_attention_matches_equation(edges, device_edges, device, in_width, width, distinct_count):
    def normalize_scores(s):
        return (s - s.amin()) / (s.amax() - s.amin()) if s.amax() > s.amin() else s**0

    def compute_expected(x, hidden, bias, score):
        concatenated = torch.cat([x[edges.user_E], x[edges.item_E]], dim=1)
        scores = (
            ((concatenated[:, :, None] * hidden.flatten(0, 1)).sum(1) + bias)
            .relu()
            .mul(score)
            .sum(1)
        )
        groups = [group for group in scores.split(edges.edge_offsets.diff().tolist()) if len(group)]
        return torch.cat([normalize_scores(group) for group in groups])

    x = torch.randn(distinct_count, in_width)[torch.arange(edges.node_count) % distinct_count]
    tensors = [x, torch.randn(2, in_width, width), torch.randn(width), torch.randn(width)]
    assert_parity(
        lambda x, *rest: compute_edge_attention(x, device_edges, *rest),
        compute_expected,
        tensors,
        device,
    )


def test_tied_scores_give_unit_attention_and_zero_gradient(device_edges, device):
    x = (1 + 2e-7 * torch.rand(device_edges.node_count, 8, device=device)).requires_grad_()
    weights = (torch.rand(shape, device=device) for shape in ((2, 8, 8), (8,), (8,)))
    attention = compute_edge_attention(x, device_edges, *weights)
    attention.sum().backward()
    torch.testing.assert_close(attention, torch.ones_like(attention))
    torch.testing.assert_close(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("width", [64, 13])
def test_edge_dot_matches_equation(edges, device_edges, device, width):
    def compute_expected(z):
        return (z @ z.T)[edges.user_E, edges.item_E]

    z = torch.randn(edges.node_count, width)
    assert_parity(lambda z: compute_edge_dot(z, device_edges), compute_expected, [z], device)


@pytest.mark.parametrize("thresholds", [1, 4, 70])
def test_hinge_matches_equation(device, thresholds):
    torch.manual_seed(0)
    level = torch.randint(thresholds + 1, (50,), dtype=torch.uint8)
    margin = 2 * torch.randn(50, thresholds)
    margin[:3, 0] = torch.tensor([0.0, 1.0, -1.0])

    def compute_hinge(z):
        return 0 * z if z >= 1 else (1 - z) ** 2 / 2 if z > 0 else 0.5 - z

    def compute_expected(margin):
        rows = zip(margin, level.tolist(), strict=True)
        return sum(compute_hinge(m if r >= y else -m) for row, y in rows for r, m in enumerate(row))

    assert_parity(
        lambda margin: compute_smooth_hinge(margin, level.to(device)),
        compute_expected,
        [margin],
        device,
    )


def test_hinge_propagates_nan(device):
    margin = torch.full((1, 2), torch.nan, device=device)
    assert compute_smooth_hinge(margin, torch.ones(1, dtype=torch.uint8, device=device)).isnan()


def test_latent_sample_matches_torch_distributions(device):
    torch.manual_seed(0)
    moments = 1.5 * torch.randn(40, 26)
    torch.manual_seed(5)
    noise = sample_gaussian_like(moments[:, :13].to(device)).cpu()

    def compute_actual(moments):
        torch.manual_seed(5)
        z, divergence = sample_latent(moments, noise=True)
        return torch.cat([z, divergence[:, None]], dim=1)

    def compute_expected(moments):
        posterior = torch.distributions.Normal(moments[:, :13], moments[:, 13:].clamp(max=2).exp())
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        z = posterior.mean + noise * posterior.stddev
        return torch.cat([z, divergence.sum(1, keepdim=True)], dim=1)

    assert_parity(compute_actual, compute_expected, [moments], device)


def test_tanh_is_accurate_and_propagates_nan():
    x = F.pad(torch.linspace(-30, 30, 600_001), (0, 3))
    x[-3:] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    actual = apply_dense(x[:, None], torch.ones(1, 1), torch.zeros(1), TANH)[:, 0]
    torch.testing.assert_close(
        actual.double(), x.double().tanh(), rtol=0, atol=1e-6, equal_nan=True
    )


def test_spmm_and_sddmm_match_dense_matmul(device):
    torch.manual_seed(0)
    indptr, row_E = torch.tensor([0, 3, 3, 4, 9]), torch.tensor([0, 5, 2, 2, 1, 2, 3, 5, 0]).int()
    group_E = torch.tensor([0, 0, 0, 2, 3, 3, 3, 3, 3])
    csr = CsrIndex(indptr.to(device), row_E.to(device))
    table, query, weight = torch.randn(7, 13), torch.randn(4, 13), torch.randn(9)

    def compute_dense_spmm(table, weight):
        return weight.new_zeros(4, 7).index_put((group_E, row_E), weight) @ table

    assert_parity(lambda t, w: spmm(t, w, csr), compute_dense_spmm, [table, weight], device)
    assert_parity(
        lambda o, t: sddmm(o, t, csr),
        lambda o, t: (o @ t.T)[group_E, row_E],
        [query, table],
        device,
    )
