"""Checks each Gibbs step against NumPy and SciPy, and the full sampler on synthetic ratings."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import distmc
from distmc.graph.build import build_graph
from distmc.graph.timeline import DAY
from distmc.models.bpmf import layouts, posterior, steps
from distmc.models.bpmf.gibbs import GibbsSampler, limit_step
from distmc.models.bpmf.kernels import FactorInputs, ImplicitInputs
from distmc.models.bpmf.randomness import RandomSource
from distmc.ops.cpu.launch import to_numpy
from tests.support import (
    FAST_PATH,
    STARS,
    call_serial_and_parallel,
    interrupt_at,
    make_demo_frame,
    make_encoded_table,
    read_curves,
    train_small_model,
)
from tests.training.test_devices import MixedDeviceRecorder

CPU = torch.device("cpu")
USER_COUNT, ITEM_COUNT = 9, 600  # so that a user's ratings span several chunks


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def graph(rng):
    cells = np.argwhere(
        rng.random((USER_COUNT, ITEM_COUNT)) < np.linspace(0.01, 1, USER_COUNT)[:, None]
    )
    ratings = np.c_[cells, rng.integers(1, 6, len(cells)), DAY * rng.random(len(cells)) * 9]
    return build_graph(make_encoded_table(ratings), USER_COUNT, ITEM_COUNT, STARS)


@pytest.fixture
def small_batches(monkeypatch):
    for module in (layouts, steps):
        monkeypatch.setattr(module, "BATCH_SLOTS", 700)


def to_tensors(device, *arrays):
    return [torch.tensor(values, device=device) for values in arrays]


def draw_floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def test_scores_equal_dot_products_plus_biases(graph, rng, device, small_batches):
    users, _ = layouts.build_layouts(graph, device)
    factors, other = draw_floats(rng, USER_COUNT, 6), draw_floats(rng, ITEM_COUNT, 6)
    expected = factors[:, :-1] @ other[:, :-1].T + factors[:, -1:] + other[:, -1]
    scores = steps.compute_scores(users, *to_tensors(device, factors, other))
    pairs = to_numpy(users.node_E), graph.by_user.neighbours
    assert to_numpy(scores) == pytest.approx(expected[pairs], abs=1e-5)


def test_sum_groups_and_add_effects_match_expected_values(device):
    values, groups = to_tensors(device, np.float32([1, 2, 4, 8]), np.int32([2, 0, 2, 0]))
    totals = steps.sum_groups(values, groups, 4)
    steps.add_effects(values, totals.float(), groups)
    assert (totals.tolist(), values.tolist()) == ([10, 0, 5, 0], [6, 12, 9, 18])


@pytest.mark.parametrize("size", [2, 9, 12])
@pytest.mark.parametrize("node_type", [0, 1])
def test_factor_draws_match_conditional_gaussian(
    graph, rng, size, node_type, device, small_batches
):
    layout = layouts.build_layouts(graph, device)[node_type]
    rows, rating_count = layout.rows, len(graph.by_user.levels)
    factors, prior_mean, noise = draw_floats(rng, 3, rows.node_count, size)
    other, error = draw_floats(rng, layout.columns.node_count, size), draw_floats(rng, rating_count)
    weight, precision = np.exp(draw_floats(rng, rating_count)), np.exp(draw_floats(rng, size))
    tensors = to_tensors(device, factors, other, prior_mean, precision, noise, error, weight)
    means = to_numpy(steps.draw_factors(layout, FactorInputs(*tensors)))
    drawn, residual = to_numpy(tensors[0]), to_numpy(tensors[-2])
    for node in range(rows.node_count):
        indices = layout.rating_indices[rows.get_row_slice(node)]
        design = np.c_[other[rows.get_neighbors(node), :-1], np.ones(len(error[indices]))]
        target = error[indices] + design @ factors[node]
        gram = design.T * weight[indices] @ design + np.diag(precision)
        mean = np.linalg.solve(
            gram, design.T * weight[indices] @ target + precision * prior_mean[node]
        )
        draw = mean + np.linalg.solve(np.linalg.cholesky(gram).T, noise[node])
        assert means[node] == pytest.approx(mean, abs=1e-4)
        assert drawn[node] == pytest.approx(draw, abs=1e-4)
        assert residual[indices] == pytest.approx(target - design @ draw, abs=1e-3)


def test_latents_match_truncated_normal_and_likelihood_derivatives(
    graph, rng, device, small_batches
):
    level, cutpoints = graph.by_user.levels, np.array([-1.5, -0.7, 0.1, 1.2])
    score, weight = 2 * draw_floats(rng, len(level)), np.exp(draw_floats(rng, len(level)) / 2)
    uniform, root = rng.random(len(level)), np.sqrt(weight.astype(float))

    def standardize_bounds(cutpoints):
        bounds = np.r_[-np.inf, cutpoints, np.inf]
        return (bounds[level] - score) * root, (bounds[level + 1] - score) * root

    def draw_latents(cutpoints):
        tensors = to_tensors(
            device, level, np.r_[-np.inf, cutpoints, np.inf], score, weight, uniform
        )
        return [to_numpy(result) for result in steps.draw_latents(*tensors)]

    def compute_log_likelihood(cutpoints):
        inside = np.clip(0, *standardize_bounds(cutpoints))
        return (
            stats.norm.logpdf(inside)
            - stats.truncnorm.logpdf(inside, *standardize_bounds(cutpoints))
        ).sum()

    error, (gradient, diagonal, off_diagonal) = draw_latents(cutpoints)
    assert error * root == pytest.approx(
        stats.truncnorm.ppf(uniform, *standardize_bounds(cutpoints)), abs=1e-3
    )
    assert gradient[1:-1] == pytest.approx(
        optimize.approx_fprime(cutpoints, compute_log_likelihood, 1e-6), rel=1e-3
    )
    hessian = optimize.approx_fprime(
        cutpoints, lambda cutpoints: draw_latents(cutpoints)[1][0, 1:-1], 1e-6
    )
    assert -diagonal[1:-1] == pytest.approx(np.diag(hessian), rel=1e-3)
    assert -off_diagonal[1:-2] == pytest.approx(np.diag(hessian, 1), rel=1e-3)


def test_latents_are_finite_for_extreme_scores(device):
    level, score = np.uint8([0, 1, 2]).repeat(4), np.float32([-99, -99, 99, 99] * 3)
    bounds, uniform = np.array([-np.inf, 0, 1, np.inf]), np.array([0, 1 - 2**-53] * 6)
    tensors = to_tensors(device, level, bounds, score, np.ones_like(score), uniform)
    assert all(result.isfinite().all() for result in steps.draw_latents(*tensors))


@pytest.mark.parametrize(
    ("cutpoints", "step", "factor"),
    [([0], [9], 1), ([0, 1], [0.25, -0.25], 1), ([0, 1, 2], [0, 3, 0], 1 / 8)],
)
def test_limit_step_preserves_half_of_each_gap(cutpoints, step, factor, device):
    cutpoints, step = to_tensors(device, np.float64(cutpoints), np.float64(step))
    assert to_numpy(limit_step(cutpoints, step)) == pytest.approx(to_numpy(step) * factor)


def test_implicit_factor_draws_match_ridge_posterior(graph, rng, device):
    chain_count = 4000  # each column is an independent chain on the same problem
    layout, source = layouts.build_layouts(graph, device)[1], RandomSource([0], device)
    target, precision, implicit_precision = draw_floats(rng, ITEM_COUNT), 2, 5
    arrays = target, np.zeros(USER_COUNT), precision, implicit_precision
    targets, implicit, *precisions = to_tensors(
        device, *(np.float32(np.multiply.outer(a, np.ones(chain_count))) for a in arrays)
    )
    for _ in range(25):
        noise = source.draw_normal_samples(implicit.shape)
        inputs = ImplicitInputs(targets.clone(), implicit, *precisions, noise)
        residual = steps.draw_implicit_factors(layout, inputs, source)
    design = np.array(
        [
            np.isin(np.arange(USER_COUNT), graph.by_item.get_neighbors(item))
            for item in range(ITEM_COUNT)
        ]
    )
    design = design / np.sqrt(design.sum(1, keepdims=True))
    gram = precision * design.T @ design + implicit_precision * np.eye(USER_COUNT)
    mean = np.linalg.solve(gram, precision * design.T @ target)
    whitened = np.linalg.cholesky(gram).T @ (to_numpy(implicit) - mean[:, None])
    assert whitened.mean(1) == pytest.approx(0, abs=0.07)
    assert np.cov(whitened) == pytest.approx(np.eye(USER_COUNT), abs=0.09)
    assert np.abs(to_numpy(residual) - (target[:, None] - design @ to_numpy(implicit))).max() < 1e-4


@pytest.mark.parametrize("torch_generator", [False, True])
def test_precisions_are_gamma_distributed(device, torch_generator):
    source = RandomSource([0], device)
    if torch_generator:
        source._generator = source._create_generator()
    drawn = source.draw_precision(7, torch.full([5000], 3.0, device=device), prior=2)
    assert stats.kstest(to_numpy(drawn), stats.gamma(4.5, scale=0.4).cdf).pvalue > 1e-3


def test_merge_summaries_averages_score_matrices_at_bounded_rank(rng, device):
    shapes = {"user.vectors": (30, 2), "item.vectors": (20, 2), "user.bias": (30,)}
    summaries = [{k: draw_floats(rng, *shape) for k, shape in shapes.items()} for _ in range(4)]
    tensors = [dict(zip(s, to_tensors(device, *s.values()), strict=True)) for s in summaries]
    merged = tensors[0]
    for count, summary in enumerate(tensors[1:], start=2):
        merged = posterior.merge_summaries(merged, summary, 1 / count)
    merged = {name: to_numpy(tensor) for name, tensor in merged.items()}
    u, singular_values, vt = np.linalg.svd(
        np.mean([s["user.vectors"] @ s["item.vectors"].T for s in summaries], 0)
    )
    assert merged["user.vectors"].shape == (30, 6)
    actual = merged["user.vectors"] @ merged["item.vectors"].T
    assert actual == pytest.approx(u[:, :6] * singular_values[:6] @ vt[:6], abs=1e-4)
    assert merged["user.bias"] == pytest.approx(
        np.mean([s["user.bias"] for s in summaries], 0), abs=1e-6
    )


def run_seeded_sampler(graph):
    sampler = GibbsSampler(graph, STARS, 8, np.random.default_rng(0), CPU)
    source = RandomSource([0], CPU)
    state = [sampler.run_iteration(source) for _ in range(3)][-1]
    return {name: tensor.tolist() for name, tensor in state.items()}


def test_sampler_is_independent_of_thread_count(graph):
    serial, parallel = call_serial_and_parallel(run_seeded_sampler, graph)
    assert serial == parallel


def test_iteration_does_not_synchronize_with_host(graph, monkeypatch):
    """Tensors on `meta` have no values, so any op that needs one on the host fails."""

    def build_dense_matrix(rows, values, column_count, device):  # `meta` has no CSR product
        return torch.empty(rows.node_count, column_count, device=device)

    monkeypatch.setattr(layouts, "_build_csr", build_dense_matrix)
    monkeypatch.setattr(RandomSource, "_create_generator", lambda _: torch.Generator())
    meta = torch.device("meta")
    sampler = GibbsSampler(graph, STARS, 8, np.random.default_rng(0), meta)
    source = RandomSource([0], meta)
    schema = {name: (t.dtype, t.shape) for name, t in sampler.state.items()}
    with MixedDeviceRecorder() as recorder:
        summary = posterior.summarize_iterations(
            sampler, (sampler.run_iteration(source) for _ in range(2))
        )
    assert not recorder.ops
    assert all(tensor.is_meta for tensor in summary.values())
    assert {name: (t.dtype, t.shape) for name, t in sampler.state.items()} == schema


def test_resumed_run_matches_uninterrupted_run(ratings, device, tmp_path):
    options = {"epochs": 4, "device": device.type}
    with interrupt_at(epoch=3, step_count=2):
        train_small_model(ratings, "bpmf", FAST_PATH, out=tmp_path / "resumed", **options)
    for name in ("resumed", "uninterrupted"):
        model = train_small_model(ratings, "bpmf", FAST_PATH, out=tmp_path / name, **options)
    resumed, expected = (
        read_curves(tmp_path / name)["valid_rmse"] for name in ("resumed", "uninterrupted")
    )
    assert resumed == pytest.approx(expected, abs=1e-4 if device.type == "cuda" else 0)
    on_cpu = distmc.load(tmp_path / "uninterrupted", device="cpu").predict(ratings).prediction
    assert model.predict(ratings).prediction.to_numpy() == pytest.approx(on_cpu, abs=1e-4)


def test_checkpoint_resumes_on_another_device(ratings, device, tmp_path):
    options = {"epochs": 6, "out": tmp_path / "resumed"}
    for epoch, name in ((3, "cpu"), (5, device.type)):
        with interrupt_at(epoch=epoch):
            train_small_model(ratings, "bpmf", FAST_PATH, device=name, **options)
    resumed = train_small_model(ratings, "bpmf", FAST_PATH, **options)
    expected = train_small_model(ratings, "bpmf", epochs=6)
    assert resumed.metrics["test"]["rmse"] == pytest.approx(
        expected.metrics["test"]["rmse"], abs=0.03
    )


def test_bpmf_learns_factors_and_day_effects(device):
    frame = make_demo_frame(30_000)
    day = frame.timestamp // DAY
    frame["rating"] = (frame.rating + day % 2).clip(upper=5)
    model = train_small_model(frame, "bpmf", FAST_PATH, epochs=10, device=device.type)
    assert model.metrics["test"]["rmse"] < 0.9 * model.metrics["biases"]["test"]["rmse"]
    odd, even = (model.predict(frame.assign(timestamp=DAY * (day // 2 * 2 + n))) for n in (1, 0))
    assert (odd.prediction - even.prediction).mean() == pytest.approx(0.75, abs=0.2)
