import numpy as np
import pytest

import distmc
from distmc.models.blend import fit_blend_weights
from tests.support import SMALL, train_small_model


def make_predictions(count, stds):
    rng = np.random.default_rng(0)
    target = rng.normal(size=count)
    return target[:, None] + stds * rng.normal(size=(count, len(stds))), target


def test_weights_are_proportional_to_precision_for_independent_errors():
    stds = np.array([0.5, 1, 2])
    weights = fit_blend_weights(*make_predictions(100_000, stds))
    assert weights == pytest.approx(stds**-2 / 5.25, abs=0.01)


def test_weights_stay_near_uniform_with_few_ratings():
    weights = fit_blend_weights(*make_predictions(3, np.array([0.5, 1])))
    assert weights == pytest.approx([0.5, 0.5], abs=0.1)


def test_weights_are_non_negative():
    target, error = np.random.default_rng(0).normal(size=(2, 50_000))
    weights = fit_blend_weights(np.c_[target + error, target + 2 * error], target)
    assert weights == pytest.approx([1, 0])


def test_blend_matches_weighted_sum_of_separately_trained_members(ratings):
    data = {"valid": ratings[::10], "ratings": ratings[ratings.index % 10 > 0]}
    blend = train_small_model(config="best", **data)
    standalone = {
        name: train_small_model(config=name, **data).predict(ratings)
        for name in blend.config.members
    }
    expected = sum(
        m["weight"] * standalone[name].prediction for name, m in blend.metrics["members"].items()
    )
    actual = blend.predict(ratings)
    assert actual.prediction.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    assert actual.score.equals(standalone["mccl"].score)
    assert all(blend.member(name).predict(ratings).equals(standalone[name]) for name in standalone)


@pytest.fixture(scope="module")
def factor_blend(ratings, tmp_path_factory):
    """The run directory of a `deep-mmmf` and `bpmf` blend, which scores the whole catalogue."""
    settings = {name: value for name, value in SMALL["best"].items() if ".mccl." not in name}
    run_directory = tmp_path_factory.mktemp("blend")
    settings["model.members.mccl"] = None
    distmc.train(
        ratings, config="best", settings=settings, epochs=2, device="cpu", out=run_directory
    )
    return run_directory


@pytest.mark.parametrize("with_history", [False, True])
def test_factor_blend_matches_cpu_on_each_device(factor_blend, ratings, device, with_history):
    pairs = ratings[:40].assign(user=["new", "u1"] * 20).drop_duplicates(["user", "item"])
    history = pairs[:20] if with_history else None
    model, reference = (distmc.load(factor_blend, device=name) for name in (device.type, "cpu"))
    actual, expected = (m.predict(pairs, history=history).prediction for m in (model, reference))
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)
    users, time = ["new", "u1", "u2"], ratings.timestamp.max()
    actual, expected = (m.recommend(users, 5, history=history, at=time) for m in (model, reference))
    assert len(actual) == 15
    assert actual.score.to_numpy() == pytest.approx(expected.score.to_numpy(), abs=1e-4)
    predicted = model.predict(actual[["user", "item"]].assign(timestamp=time), history=history)
    assert actual.score.to_numpy() == pytest.approx(predicted.prediction.to_numpy(), abs=1e-4)
