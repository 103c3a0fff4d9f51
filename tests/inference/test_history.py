import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distmc
from distmc.graph.build import build_graph
from distmc.graph.timeline import DAY
from distmc.graph.update import add_ratings
from tests.support import (
    STARS,
    TRUSTED,
    load_trusted,
    make_demo_frame,
    make_encoded_table,
    read_directory,
)

RATINGS = st.dictionaries(
    st.tuples(st.integers(0, 5), st.integers(0, 5)),
    st.tuples(st.integers(1, 5), st.sampled_from([np.nan, 0, DAY, 2 * DAY])),
    min_size=1,
)
# Minimum prediction shifts in stars for underfitted small models: at most half the measured shift.
MIN_SHIFTS = {"igmc": 0.2, "kgmc": 0.2, "custom": 0.2, "mccl-paper": 0.05, "autorec": 0.05}
MIN_SHIFTS |= {"pmf": 0.015, "deep-mmmf-paper": 0.008}


@given(RATINGS, RATINGS)
def test_add_ratings_equals_rebuilding_graph(old, new):
    def make_table(ratings):
        return make_encoded_table([(*pair, *rest) for pair, rest in ratings.items()])

    graph = build_graph(make_table(old), *(np.max(list(old), axis=0) + 1), STARS)
    user, item, rating, time = (column.to_numpy().copy() for column in make_table(new).columns)
    actual = add_ratings(graph, (6, 6), user, item, STARS.find_levels(rating), time)
    expected = build_graph(make_table(old | new), 6, 6, STARS, has_timestamps=len(graph.clock) > 0)
    np.testing.assert_equal(actual.adjacencies, expected.adjacencies)


def test_history_advances_latest_timestamp_except_for_outliers(get_run, splits):
    model, end = load_trusted(get_run("mccl")), splits[0].timestamp.max()

    def get_latest_time(history):
        return model.with_history(history).engine.context.graph.clock[-1]

    assert get_latest_time(splits[1][:3].assign(timestamp=end + 400 * DAY)) <= end
    assert get_latest_time(splits[1][:3].assign(timestamp=end + DAY)) == end + DAY


@pytest.mark.parametrize("user", ["new", "u77"])
def test_history_affects_predictions_without_modifying_model(model, run, splits, user, tmp_path):
    items = splits[0].item.value_counts().index
    pairs, saved_files = pd.DataFrame({"user": user, "item": items[30:60]}), read_directory(run)
    before = model.predict(pairs)
    histories = [pd.DataFrame({"user": user, "item": items[:30], "rating": r}) for r in (1, 5)]
    low, high = (model.predict(pairs, history=history) for history in histories)
    assert low.known.all()
    assert before.known.all() == (user != "new")
    shift = high.prediction.mean() - low.prediction.mean()
    assert shift > MIN_SHIFTS.get(model.config.model.name, 1.0 if user == "new" else 0.4)
    assert not set(model.recommend([user], 50, history=histories[1]).item) & set(items[:30])
    histories[1].to_csv(tmp_path / "history.csv", index=False)
    files = {"history": tmp_path / "history.csv", "out": tmp_path / "out.parquet"}
    distmc.predict(run, pairs, **files, **TRUSTED)
    assert pd.read_parquet(files["out"]).prediction.equals(high.prediction)
    assert model.predict(pairs).equals(before)
    assert read_directory(run) == saved_files
    with pytest.raises(distmc.DistmcError, match="cannot save a model with a history"):
        model.with_history(histories[0]).save(tmp_path / "model")


def test_new_item_is_recommended_only_by_inductive_models(model, splits):
    model = model.with_history(splits[0].drop_duplicates("user")[:9].assign(item="new"))
    is_inductive = any(member.model.inductive[1] for member in model.config.members.values())
    assert model.predict({"user": ["u77"], "item": ["new"]}).known[0] == is_inductive
    assert len(model.recommend(["u77"], allow=["new"])) == is_inductive


def test_new_user_is_independent_of_other_new_users(model, splits):
    history = splits[0].drop_duplicates("item")[:60].assign(user="me")
    pairs = splits[0][:100].assign(user="me")
    extended = pd.concat([history, history[:1].assign(user="another", item="fresh")])
    expected, actual = (model.predict(pairs, history=h).prediction for h in (history, extended))
    assert actual.to_numpy() == pytest.approx(expected, abs=1e-5)


def test_alone_option_replaces_graph_with_other_dataset(model):
    other = make_demo_frame(2000, seed=1)  # its ids overlap those of the training data
    history, pairs = other[::2], other[1::2]
    if "subgraphs" not in model.config.model.input_type or model.config.model.uses_text:
        with pytest.raises(distmc.DistmcError, match="--alone requires an MCCL or IGMC model"):
            model.with_history(history, alone=True)
        return
    actual = model.with_history(history, alone=True).predict(pairs)
    assert actual.known.equals(pairs.user.isin(history.user) & pairs.item.isin(history.item))
    prefixed = [
        frame.assign(user="+" + frame.user, item="+" + frame.item) for frame in (history, pairs)
    ]
    merged = model.predict(prefixed[1], history=prefixed[0])
    assert actual.prediction[actual.known].corr(merged.prediction) > 0.9


def test_empty_history_is_accepted_and_out_of_range_rating_rejected(get_run, splits):
    model, pairs = load_trusted(get_run("bpmf")), splits[2]
    assert model.predict(pairs, history=pairs[:0]).equals(model.predict(pairs))
    with pytest.raises(distmc.DistmcError, match="rating of 10, but the model's scale is 1 to 5"):
        model.predict(pairs, history=pairs.assign(rating=2 * pairs.rating))
