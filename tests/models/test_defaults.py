"""Properties of the default models that the published variants do not have."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import distmc
from distmc.config import load_config
from distmc.graph.build import build_graph
from distmc.graph.timeline import DAY
from distmc.models.context import InferenceContext
from distmc.models.registry import build_network
from tests.support import (
    SHARED,
    STARS,
    each_default,
    load_trusted,
    make_demo_frame,
    make_encoded_table,
    needs_shared,
    train_small_model,
)


def replace_ratings(model, frame):
    """Return `model` with the same weights and ids, but with `frame` as its rating graph."""
    artifact, scale = model.artifact, model.artifact.context.scale
    ids = {"user": artifact.users.raw_ids.to_pylist(), "item": artifact.items.raw_ids.to_pylist()}
    encoded = frame.assign(**{name: pd.Index(ids[name]).get_indexer(frame[name]) for name in ids})
    graph = build_graph(make_encoded_table(encoded.to_numpy(float)), *map(len, ids.values()), scale)
    context = InferenceContext.from_graph(graph, scale, artifact.context.training_extent)
    return model.from_artifact(replace(artifact, context=context), model.device)


def test_future_ratings_change_prediction_but_not_score(ratings):
    model, now = train_small_model(ratings, "mccl"), ratings.timestamp.median()
    requests = ratings.assign(timestamp=now, item=np.roll(ratings.item, 99))
    full, past = (
        replace_ratings(model, frame).predict(requests)
        for frame in (ratings, ratings[ratings.timestamp < now])
    )
    assert full.score.equals(past.score)
    assert full.score.std() > 0.1
    assert (full.prediction - past.prediction).abs().mean() > 0.01


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_ranker_learns_interactions_regardless_of_rating(has_timestamps):
    # Twenty user clusters with disjoint items. With timestamps, each item is rated in one week.
    rng = np.random.default_rng(0)
    user, week = rng.integers(0, [[400], [15]], (2, 4000))
    frame = pd.DataFrame({"user": user, "item": user % 20 * 15 + week, "rating": week % 5})
    frame = frame.assign(time=DAY * (7 * week + rng.random(4000))) if has_timestamps else frame
    settings = {"evaluation.ranking": True, "evaluation.catalogue_users": 1}
    metrics = train_small_model(frame, "mccl", settings, epochs=4).metrics
    assert metrics["test"]["ndcg@10-ranking"] > (0.8 if has_timestamps else 0.6)
    if has_timestamps:
        assert 0.15 < metrics["trending"]["test"]["ndcg@10-ranking"] < 0.5


def test_unknown_item_is_not_ranked_first():
    frame = make_demo_frame(4000).drop(columns="timestamp")
    singletons = frame.sample(400, random_state=0).assign(item=[f"once{n}" for n in range(400)])
    model = train_small_model(pd.concat([frame, singletons]), "mccl", epochs=6)
    scores = model.predict(
        pd.DataFrame({"user": "u3", "item": ["new", *frame.item.unique()]})
    ).score
    assert (scores > scores[0]).mean() > 0.5


def test_deep_mmmf_size_is_independent_of_user_count():
    networks = [build_network(load_config("deep-mmmf"), STARS, users, 50) for users in (9, 10**6)]
    small, large = ({k: t.shape for k, t in n.state_dict().items()} for n in networks)
    assert small == large


def test_deep_mmmf_encodes_users_from_history_only(ratings):
    model = train_small_model(ratings, "deep-mmmf", refit=True)
    swap = {"user": {"u1": "u2", "u2": "u1"}}
    unrated = ratings.item[~ratings.item.isin(ratings.item[ratings.user.isin(swap["user"])])]
    first, second = (pd.DataFrame({"user": user, "item": unrated}) for user in swap["user"])
    actual = replace_ratings(model, ratings.replace(swap)).predict(second).prediction
    expected = model.predict(first).prediction
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    assert (model.predict(second).prediction - expected).abs().max() > 0.1


@each_default
@pytest.mark.parametrize(
    "rescale",
    [
        lambda stars, noise: np.round(2 * (stars + noise)) / 2,
        lambda stars, noise: np.round(14 * (stars + noise)),
        lambda stars, noise: -1e6 * (stars + noise),
        lambda stars, noise: np.exp(stars + noise),
        lambda stars, noise: 1e9 + (stars > 3),
    ],
    ids=["halves", "71 levels", "negative", "skewed", "two far from zero"],
)
def test_rmse_matches_bias_baseline_on_any_rating_scale(config, rescale):
    frame = make_demo_frame(6000)
    frame["rating"] = rescale(frame.rating, np.random.default_rng(0).uniform(-0.5, 0.5, 6000))
    model = train_small_model(frame, config, {"data.test": 0.2}, epochs=4)
    assert model.metrics["test"]["rmse"] < 1.04 * model.metrics["biases"]["test"]["rmse"]
    assert model.predict(frame[::5])["std"].mean() == pytest.approx(
        model.metrics["test"]["rmse"], rel=0.3
    )


@pytest.mark.parametrize("config", ["mccl", "deep-mmmf"])
def test_target_rating_does_not_leak_into_its_prediction(config, ratings):
    model, pair = train_small_model(ratings, config), ratings[:1]
    low, high = (pd.concat([pair.assign(rating=stars), ratings[1:]]) for stars in (1, 5))
    assert (
        replace_ratings(model, low).predict(pair).equals(replace_ratings(model, high).predict(pair))
    )


def test_constant_timestamp_is_treated_as_missing(ratings):
    frames = (ratings.assign(timestamp=1.7e9), ratings.drop(columns="timestamp"))
    first, second = (train_small_model(frame, "mccl").predict(frames[0]) for frame in frames)
    assert first.equals(second)


def test_ranker_learns_popularity_from_bulk_imported_ratings(ratings):
    imported = ratings.assign(timestamp=1.7e9 + DAY * (ratings.index % 500 == 0))
    model = train_small_model(imported, "mccl", epochs=4)
    counts = ratings.item.value_counts()
    scores = model.predict(pd.DataFrame({"user": "new", "item": counts.index})).score
    assert np.corrcoef(scores, np.log(counts))[0, 1] > 0.7


def test_future_timestamp_outlier_does_not_shift_scores(ratings, capsys):
    model = train_small_model(ratings, "mccl")
    unrated = ratings.item[~ratings.item.isin(ratings.item[ratings.user == ratings.user[0]])]
    late = ratings[:1].assign(item=unrated.iloc[0], timestamp=ratings.timestamp.max() + 365 * DAY)
    clean, changed = (
        replace_ratings(model, frame) for frame in (ratings, pd.concat([ratings, late]))
    )
    np.testing.assert_array_equal(*(m.engine.context.graph.clock for m in (clean, changed)))
    with patch("distmc.graph.build.drop_late_outliers", lambda clock, _: clock):
        untrimmed = replace_ratings(model, pd.concat([ratings, late]))
    pairs = ratings[["user"]].assign(item=np.roll(ratings.item, 99))
    shifts = [
        (m.predict(pairs).score - clean.predict(pairs).score).abs() for m in (changed, untrimmed)
    ]
    assert shifts[0].mean() < 0.05 * shifts[1].mean()
    train_small_model(pd.concat([ratings, late]), "biases", quiet=False)
    assert "1 training ratings have outlier timestamps" in capsys.readouterr().err


@pytest.mark.parametrize("config", ["sgl", "simgcl"])
def test_held_out_pair_does_not_leak_into_its_score(ratings, config, tmp_path):
    train_small_model(ratings, config, out=tmp_path)
    model = load_trusted(tmp_path)
    artifact, columns = model.artifact, ["user", "item"]
    ids = (
        vocabulary.decode_ids(np.array(artifact.held_out[n]))
        for vocabulary, n in ((artifact.users, 0), (artifact.items, 1))
    )
    held_out = pd.DataFrame(dict(zip(columns, map(np.array, ids), strict=True)))
    trained_on = ratings.merge(held_out, how="left_anti", on=columns)
    expected = replace_ratings(model, trained_on).predict(held_out).score
    np.testing.assert_allclose(model.predict(held_out).score, expected, atol=1e-6)


def test_deep_mmmf_trains_when_most_users_have_one_rating():
    rng, count = np.random.default_rng(1), 200_000
    base = make_demo_frame(4000).drop(columns="timestamp")
    singles = {"user": np.arange(count).astype(str), "item": rng.choice(base.item.unique(), count)}
    frame = pd.concat([base, pd.DataFrame(singles).assign(rating=rng.integers(1, 6, count))])
    metrics = distmc.train(
        frame, config="deep-mmmf", epochs=1, seed=1, device="cpu", quiet=True
    ).metrics
    assert metrics["test"]["rmse"] < 1.01 * metrics["biases"]["test"]["rmse"]


@needs_shared
def test_deep_mmmf_matches_bias_baseline_for_unknown_users():
    columns = ["user", "item", "rating"]
    frame = pd.read_csv(SHARED / "data/ml-100k/u.data", sep="\t", names=columns, usecols=[0, 1, 2])
    is_new = frame.user % 5 == 0

    def compute_rmse(config, **options):
        model = distmc.train(frame[~is_new], config=config, device="cpu", quiet=True, **options)
        return (model.predict(frame[is_new]).prediction - frame.rating[is_new]).pow(2).mean() ** 0.5

    assert compute_rmse("deep-mmmf", epochs=8) < compute_rmse("biases") + 0.005
