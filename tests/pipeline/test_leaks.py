"""Held-out ratings must not leak into training or model selection."""

import numpy as np
import pytest

from tests.support import (
    SMALL,
    each_default,
    each_model,
    make_demo_frame,
    read_run_history,
    train_small_model,
)

FAST_TRAINING = {"training.learning_rate": 0.005, "training.patience": 99}


def have_equal_weights(first, second):
    first, second = (model.artifact.weights for model in (first, second))
    return all(np.array_equal(first[name], second[name]) for name in first)


def test_mccl_paper_learns_real_but_not_shuffled_ratings(tmp_path):
    real = make_demo_frame(8000)
    shuffled = real.assign(rating=np.random.default_rng(0).permutation(real.rating))
    settings, std = FAST_TRAINING | {"data.test": 0.2}, real.rating.std()
    model = train_small_model(shuffled, "mccl-paper", settings, epochs=5, out=tmp_path)
    assert min(read_run_history(tmp_path, "train_rmse")) == pytest.approx(std, rel=0.02)
    assert model.metrics["test"]["rmse"] == pytest.approx(std, rel=0.04)
    model = train_small_model(real, "mccl-paper", settings, epochs=5)
    assert model.metrics["test"]["rmse"] < 0.93 * std


def test_deep_mmmf_paper_does_not_generalize_from_shuffled_ratings():
    real = make_demo_frame(8000)
    shuffled = real.assign(rating=np.random.default_rng(0).permutation(real.rating))
    errors = [
        train_small_model(
            frame, "deep-mmmf-paper", FAST_TRAINING | {"data.test": 0.2}, epochs=5, seed=3
        ).metrics["test"]
        for frame in (shuffled, real)
    ]
    assert errors[0]["rmse"] > 0.97 * real.rating.std()
    assert errors[1]["rmse"] < 0.93 * real.rating.std()


@each_default
def test_default_model_learns_real_but_not_shuffled_ratings(config):
    real = make_demo_frame(8000)
    shuffled = real.assign(rating=np.random.default_rng(0).permutation(real.rating))
    noise, signal = (
        train_small_model(frame, config, {"data.test": 0.2}, epochs=6).metrics
        for frame in (shuffled, real)
    )
    assert noise["test"]["rmse"] == pytest.approx(real.rating.std(), rel=0.04)
    assert (
        signal["test"]["rmse"] < 1.01 * signal["biases"]["test"]["rmse"] < 0.9 * real.rating.std()
    )


@pytest.mark.parametrize("config", [name for name in SMALL if name != "best"])
def test_held_out_ratings_do_not_affect_weights(config, few_ratings):
    train, held_out = few_ratings[few_ratings.index % 5 > 0], few_ratings[::5]
    modified = held_out.assign(
        rating=6 - held_out.rating, user=held_out.user.replace("u1", "unknown")
    )
    models = [
        train_small_model(train, config, valid=h[::2], test=h[1::2], epochs=1)
        for h in (held_out, modified)
    ]
    assert have_equal_weights(*models)
    assert models[0].predict(held_out).equals(models[1].predict(held_out))
    assert models[0].metrics["test"] != models[1].metrics["test"]


def test_blend_weights_depend_on_validation_but_not_test_split(ratings):
    train, held_out = ratings[ratings.index % 5 > 0], ratings[::5]
    modified = held_out.assign(rating=6 - held_out.rating)
    baseline, retested, revalidated = (
        train_small_model(train, "best", valid=valid[::2], test=test[1::2], epochs=1)
        for valid, test in ((held_out, held_out), (held_out, modified), (modified, held_out))
    )
    assert have_equal_weights(baseline, retested)
    assert not have_equal_weights(baseline, revalidated)


@pytest.mark.parametrize("config", ["mccl-paper", "deep-mmmf-paper"])
def test_best_epoch_depends_on_validation_but_not_test_split(config, ratings, tmp_path):
    train, held_out = ratings[ratings.index % 5 > 0], ratings[::5]
    # The validation ratings are inverted, so their error rises while the test error falls.
    data = {"valid": held_out[::2].assign(rating=lambda f: 6 - f.rating), "test": held_out[1::2]}
    settings = {"training.patience": 2, "training.monitor": "rmse"}
    model = train_small_model(train, config, settings, epochs=20, out=tmp_path, **data)
    errors = read_run_history(tmp_path, "valid_rmse")
    best = model.metrics["best_epoch"]
    assert best == 1 + np.argmin(errors) == len(errors) - 2
    assert have_equal_weights(
        model, train_small_model(train, config, settings, epochs=best, **data)
    )


@each_model
def test_saved_graph_includes_only_internally_held_out_ratings(config, few_ratings):
    def count_edges(**options):
        model = train_small_model(few_ratings[:700], config, epochs=1, **options)
        return len(model.artifact.context.graph.by_user.neighbours)

    assert (
        count_edges()
        == count_edges(test=few_ratings[700:])
        == count_edges(valid=few_ratings[700:])
        == 700
    )
    assert count_edges(valid=few_ratings[700:], refit=True) == 1000


def test_latest_epoch_within_tolerance_is_selected(ratings, tmp_path):
    train = ratings[ratings.index % 5 > 0]
    valid = ratings[::5].assign(rating=lambda f: 6 - f.rating)
    for tolerance in (0.01, 0.9):
        settings, out = FAST_TRAINING | {"training.tolerance": tolerance}, tmp_path / str(tolerance)
        model = train_small_model(train, "mccl-paper", settings, epochs=4, valid=valid, out=out)
        errors = np.array(read_run_history(out, "valid_rmse"))
        (within_tolerance,) = np.nonzero(errors < errors.min() * (1 + tolerance))
        assert model.metrics["best_epoch"] == 1 + within_tolerance[-1]
        assert (len(within_tolerance) == 4) == (tolerance == 0.9)
