import re
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import distmc
from distmc.models.bpmf.gibbs import GibbsSampler
from tests.support import SMALL, run_cli, train_small_model

FROZEN = {"training.learning_rate": 1e-9, "training.sweep_decay": 0}
# Weights that are fitted to the new ratings, or sampled, regardless of the learning rate.
NOT_INHERITED = r"^bpmf/|^weights$|degree_C$|_extra_state$"


@pytest.fixture(scope="module")
def old_ratings(ratings):
    """`ratings` without the first ids, so that all other ids have different indices."""
    return ratings[~ratings.user.str.startswith("u1") & (ratings.item != "i0")]


def decode_pairs(artifact, encoded):
    users = artifact.users.decode_ids(np.array(encoded["user"])).to_pylist()
    items = artifact.items.decode_ids(np.array(encoded["item"])).to_pylist()
    return set(zip(users, items, strict=True))


def find_new_indices(previous, current, node_type):
    """Return the index in `current` of each id that `previous` was trained on."""
    old, new = (getattr(artifact, f"{node_type}s") for artifact in (previous, current))
    count = getattr(previous.context.training_extent, f"{node_type}_count")
    indices = new.encode_ids(old.raw_ids[:count])
    assert (indices != np.arange(count)).mean() > 0.5
    return indices


@pytest.mark.parametrize("config", [config for config in SMALL if config != "bpmf"])
def test_warm_start_initializes_from_previous_weights(config, ratings, old_ratings):
    previous = train_small_model(old_ratings, config)
    current = train_small_model(ratings, config, FROZEN, epochs=1, start_from=previous)
    previous, current = previous.artifact, current.artifact
    names = [name for name in previous.weights if not re.search(NOT_INHERITED, name)]
    assert names
    for name in names:
        expected, actual = previous.weights[name], current.weights[name]
        if expected.shape != actual.shape:  # a table with one row per id
            indices = find_new_indices(previous, current, "item" if "item" in name else "user")
            expected, actual = expected[: len(indices)], actual[indices]
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=name)


def test_warm_start_initializes_gibbs_sampler_from_previous_posterior(ratings, old_ratings):
    previous, states = train_small_model(old_ratings, "bpmf"), []
    run_iteration = GibbsSampler.run_iteration

    def record_state(sampler, rng):
        states.append({name: tensor.numpy().copy() for name, tensor in sampler.state.items()})
        return run_iteration(sampler, rng)

    with patch.object(GibbsSampler, "run_iteration", record_state):
        options = {"settings": {"model.sweeps": 1}, "epochs": 1}
        current = train_small_model(ratings, "bpmf", start_from=previous, **options)
    weights, initial_state = previous.artifact.weights, states[0]
    assert initial_state["cutpoints"] == pytest.approx(weights["cutpoints"])
    for node_type in ("user", "item"):
        indices = find_new_indices(previous.artifact, current.artifact, node_type)
        factors = initial_state[f"{node_type}.factors"][indices]
        vectors, bias = (weights[f"{node_type}.{n}"][: len(indices)] for n in ("vectors", "bias"))
        assert factors[:, -1] == pytest.approx(bias)
        # The vectors are added to the random initialization, so check the regression slope.
        slope = (factors[:, :-1] * vectors).sum() / np.square(vectors).sum()
        assert slope == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("refit", [False, True])
def test_previous_training_pairs_are_never_held_out(ratings, old_ratings, refit):
    previous = train_small_model(old_ratings, "bpmf", refit=refit).artifact
    training_pairs = set(zip(old_ratings.user, old_ratings.item, strict=True))
    training_pairs -= decode_pairs(previous, previous.held_out)
    model = distmc.Recommender.from_artifact(previous, "cpu")
    current = train_small_model(ratings, "bpmf", start_from=model, seed=1).artifact
    assert len(current.held_out) == 300
    assert not decode_pairs(current, current.held_out) & training_pairs
    with pytest.raises(
        distmc.DistmcError, match="every pair in it is in the training data of --from"
    ):
        valid = pd.DataFrame(sorted(training_pairs)[:9], columns=["user", "item"]).assign(rating=3)
        train_small_model(
            ratings[ratings.user.str.startswith("u1")], "bpmf", valid=valid, start_from=model
        )


def test_cli_inherits_previous_config(ratings, old_ratings, tmp_path):
    train_small_model(old_ratings, "bpmf", out=tmp_path / "a")
    ratings.to_csv(tmp_path / "all.csv", index=False)
    run_cli("train", tmp_path / "all.csv", "--from", tmp_path / "a", "--out", tmp_path / "b")
    assert distmc.load(tmp_path / "b").config == distmc.load(tmp_path / "a").config


def test_incompatible_warm_start_is_rejected(ratings, old_ratings):
    previous = train_small_model(old_ratings, "deep-mmmf", refit=True)
    for frame, config, settings, message in [
        (ratings, "bpmf", {}, "expected a run of bpmf, got deep-mmmf"),
        (ratings, "deep-mmmf", {"model.rank": 4}, "has no weight .* of this shape"),
        (ratings.assign(rating=ratings.rating.clip(2)), "deep-mmmf", {}, "had 5 levels"),
        (old_ratings, "deep-mmmf", {}, "none can be held out"),
    ]:
        with pytest.raises(distmc.DistmcError, match=message):
            train_small_model(frame, config, settings, start_from=previous)


def test_new_users_split_excludes_previous_training_users(ratings):
    strong = {"data.split": "one-per-user", "data.new_users": 0.2}
    first = train_small_model(ratings, "pmf", strong, epochs=1)
    second = train_small_model(ratings, "pmf", strong, epochs=1, seed=1, start_from=first)
    assert second.metrics["biases"]["test"] != first.metrics["biases"]["test"]
    first_users, second_users = (
        model.engine.users.raw_ids[: model.engine.context.training_extent.user_count]
        for model in (first, second)
    )
    assert first_users.equals(second_users)
    with pytest.raises(distmc.DistmcError, match="too few users that --from was not trained on"):
        train_small_model(ratings, "pmf", strong | {"data.new_users": 0.3}, start_from=first)


def list_ratings(model):
    artifact, by_user = model.artifact, model.artifact.context.graph.by_user
    user = np.arange(by_user.node_count).repeat(by_user.degrees)
    ids = (
        artifact.users.decode_ids(user).to_pylist(),
        artifact.items.decode_ids(by_user.neighbours).to_pylist(),
    )
    values = artifact.context.scale.values[by_user.levels]
    return set(zip(*ids, values, by_user.times, strict=True))


@pytest.mark.parametrize("refit", [False, True])
def test_new_ratings_are_merged_with_previous_ratings(ratings, old_ratings, refit):
    corrected = old_ratings.head(5).assign(rating=5)
    new = pd.concat([ratings.drop(old_ratings.index).query("rating > 1"), corrected])
    model = train_small_model(
        new, "bpmf", start_from=train_small_model(old_ratings, "bpmf"), refit=refit
    )
    expected = pd.concat([old_ratings, new]).drop_duplicates(["user", "item"], keep="last")
    assert list_ratings(model) == set(expected.itertuples(index=False, name=None))


def test_chained_warm_starts_never_hold_out_previous_training_pairs(ratings):
    model, training_pairs = None, set()
    for subset in (ratings[:1000], ratings[1000:2000], ratings):
        model = train_small_model(subset, "bpmf", start_from=model, seed=len(training_pairs))
        held_out = decode_pairs(model.artifact, model.artifact.held_out)
        assert not held_out & training_pairs
        training_pairs |= {rating[:2] for rating in list_ratings(model)} - held_out
