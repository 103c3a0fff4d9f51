import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import distmc
from distmc.data import vocabulary
from distmc.retrieval import exact
from distmc.retrieval.graph_walk import GraphWalkRetriever
from tests.support import load_trusted, make_demo_frame, train_small_model

USERS = ["007", "unknown", "u77"]
# The small PMF model predicts almost a constant, so its top items are arbitrary.
MIN_RECALL = {"mccl": 0.85, "blend": 0.85, "mmmf": 0.35, "e-mmmf": 0.35, "hmf": 0.35, "pmf": 0}


def rank_exhaustively(model, rated, users, items=None, **time):
    """Score every unrated item with `predict`, and sort by descending score."""
    pairs = pd.MultiIndex.from_product([users, rated.item.unique() if items is None else items])
    pairs = pairs.drop(list(zip(rated.user, rated.item, strict=True)), errors="ignore")
    actual = model.predict(pairs.to_frame(index=False, name=["user", "item"]).assign(**time))
    return actual.sort_values("score", ascending=False, kind="stable")


def assert_top_k(actual, expected, top):
    for user, rows in actual.groupby("user"):
        ranking = expected[expected.user == user].set_index("item")
        assert rows["rank"].tolist() == list(range(1, min(top, len(ranking)) + 1))
        assert rows.score.to_numpy() == pytest.approx(ranking.score[:top].to_numpy(), abs=1e-4)
        columns = ["score", "prediction"]
        assert rows[columns].to_numpy() == pytest.approx(
            ranking.loc[rows.item, columns].to_numpy(), abs=1e-4
        )


@pytest.mark.parametrize("has_time", [False, True])
def test_recommendations_match_exhaustive_ranking(model, splits, has_time, monkeypatch):
    monkeypatch.setattr(exact, "TILE_ITEMS", 16)
    monkeypatch.setattr(vocabulary, "SEARCH_COST", 1)
    time = {"time": splits[0].timestamp.median()} if has_time else {}
    actual = model.recommend(USERS, top=20, at=time.get("time"))
    assert list(actual) == ["user", "rank", "item", "score", "prediction", "known"]
    assert actual.groupby("user", sort=False).known.all().to_dict() == {
        user: user != "unknown" for user in USERS
    }
    assert_top_k(actual, rank_exhaustively(model, splits[0], USERS, **time), 20)


def test_retrieved_candidates_are_ranked_and_recall_top_items(model, splits):
    users, top, candidate_count = splits[0].user.unique()[:20].tolist(), 5, 50
    actual = model.recommend(users, top, candidates=candidate_count)
    ranking = rank_exhaustively(model, splits[0], users)
    assert actual.user.value_counts().to_dict() == dict.fromkeys(users, top)
    assert_top_k(actual, ranking.merge(actual[["user", "item"]]), top)
    # Compare scores instead of items, to allow for ties.
    min_scores = ranking.groupby("user").head(top).groupby("user").score.min()
    recall = (actual.score > actual.user.map(min_scores) - 1e-4).mean()
    # 55 random candidates of about 300 items would have a recall of 0.18.
    assert recall >= MIN_RECALL.get(model.config.model.name, 0.55)


def test_recommendations_are_independent_of_other_users(model, splits):
    actual = model.recommend(top=3, candidates=10)
    assert list(actual) == ["user", "rank", "item", "score", "prediction"]
    assert actual.user.value_counts().to_dict() == dict.fromkeys(splits[0].user, 3)
    assert actual.merge(splits[0], on=["user", "item"]).empty
    single = model.recommend(["u77"], top=3, candidates=10)
    assert actual[actual.user == "u77"].score.to_numpy() == pytest.approx(single.score, abs=1e-5)


def test_allow_and_block_lists_filter_items(model, splits, tmp_path):
    allow = splits[0].item.unique()[:12].tolist()
    (tmp_path / "block.txt").write_text("\n".join(allow[:4]))
    actual = model.recommend(USERS, 99, allow=[*allow, "unknown"], block=tmp_path / "block.txt")
    assert set(actual.item) == set(allow[4:])
    assert_top_k(actual, rank_exhaustively(model, splits[0], USERS, allow[4:]), 99)
    assert model.recommend(USERS, allow=[]).empty
    assert model.recommend([]).empty
    with pytest.raises(distmc.DistmcError, match="top must be an integer"):
        model.recommend(USERS, top=0)


def test_walk_retrieval_is_prepared_once_per_request(get_run, monkeypatch):
    expected = load_trusted(get_run("mccl")).recommend(top=3, block=["i1"], candidates=20)
    monkeypatch.setattr("distmc.inference.engine.USERS_PER_CHUNK", 64)
    monkeypatch.setattr("distmc.inference.top_k.PAIRS_PER_CHUNK", 256)
    model = load_trusted(get_run("mccl"))

    def create_spy(name):
        method = getattr(GraphWalkRetriever, name)
        return patch.object(GraphWalkRetriever, name, autospec=True, side_effect=method)

    with (
        create_spy("prepare_request") as prepare,
        create_spy("_compute_prior") as compute_prior,
        create_spy("retrieve_candidates") as retrieve,
    ):
        actual = model.recommend(top=3, block=["i1"], candidates=20)
        assert (prepare.call_count, compute_prior.call_count) == (1, 1)
        assert retrieve.call_count > 10
        assert model.recommend("unknown", allow=["i1"]).item.tolist() == ["i1"]
        assert (prepare.call_count, compute_prior.call_count) == (2, 1)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_id_lists_accept_common_types(get_run, tmp_path):
    model = load_trusted(get_run("mccl"))
    expected = model.recommend(["u77"], 1, block=["i1"])
    (tmp_path / "users.txt").write_text("id\nu77\n")
    (tmp_path / "empty.txt").touch()
    frame = pd.DataFrame({"x": [1.5], "who": ["u77"]})
    for users in (
        "u77",
        {"u77": 1}.keys(),
        [("u77",)],
        {"user": ["u77"]},
        frame,
        tmp_path / "users.txt",
    ):
        assert model.recommend(users, 1, block=[{"item": "i1"}], user="who").equals(expected)
    assert model.recommend("cold", block=tmp_path / "empty.txt").equals(model.recommend(["cold"]))
    assert model.recommend(torch.tensor([7]), 1).user.tolist() == [7]
    assert pickle.loads(pickle.dumps(model)).recommend(["u77"], 1, block=["i1"]).equals(expected)
    pair = {"user": ["u77"], "item": ["i1"], "time": [1.65e9]}
    assert model.predict([("u77", "i1", 1.65e9)]).equals(model.predict(pair))
    with_genre = pl.DataFrame(pair | {"genre": pl.Series(["a"], dtype=pl.Categorical)})
    assert model.predict(with_genre).to_pandas().equals(model.predict(pair))
    with pytest.raises(TypeError, match="histroy"):
        model.recommend(["u77"], histroy=frame)
    with pytest.raises(distmc.DistmcError, match="a row must be a dict"):
        model.predict(["ab"])


def test_few_candidates_recall_most_of_exhaustive_ranking(get_run):
    model = load_trusted(get_run("mccl"))
    few, full = (model.recommend(candidates=count) for count in (20, 1000))
    assert len(few.merge(full, on=["user", "item"])) > 0.9 * len(full)


def test_explain_matches_effect_of_mean_rating(model, splits):
    if not any("subgraphs" in member.model.input_type for member in model.config.members.values()):
        with pytest.raises(distmc.DistmcError, match="explain requires a subgraph model"):
            model.explain("u77", "i7")
        return
    actual, pair = model.explain("u77", "i7", top=3), {"user": ["u77"], "item": ["i7"]}
    assert actual.effect.abs().is_monotonic_decreasing
    rated = actual.merge(splits[0])
    assert len(rated) == 3
    assert ((rated.user == "u77") != (rated.item == "i7")).all()
    if model.config.model.name != "blend":  # a history would also refit its factor members
        history = rated[:1].assign(rating=round(splits[0].rating.mean()))
        change = model.predict(pair).prediction - model.predict(pair, history=history).prediction
        assert change[0] == pytest.approx(actual.effect[0], abs=1e-5) != 0
    with pytest.raises(distmc.DistmcError, match="no ratings of the item 'unknown'"):
        model.explain("u77", "unknown")


def test_embeddings_rank_items_like_model(model, splits):
    if model.config.model.name not in ("deep-mmmf", "deep-mmmf-paper", "bpmf"):
        with pytest.raises(distmc.DistmcError, match="has no embeddings"):
            model.embeddings()
        return
    users, user_vectors, items, item_vectors = model.embeddings()
    assert (set(users), set(items)) == (set(splits[0].user), set(splits[0].item))
    assert user_vectors.dtype == item_vectors.dtype == np.float32
    products = pd.Series(item_vectors @ user_vectors[users == "u77"][0], items)
    scores = rank_exhaustively(model, splits[0], ["u77"]).set_index("item").score
    assert scores.corr(products, method="spearman") > 0.97


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas, pa.table])
def test_results_preserve_frame_library_and_id_types(convert, tmp_path):
    frame = make_demo_frame(1000)
    frame = frame.assign(user=frame.user.str[1:].astype("int16"), item=frame.item.str[1:].map(int))
    train_small_model(data := convert(frame), "popularity").save(tmp_path)
    model = load_trusted(tmp_path)
    for actual in (model.recommend(), model.predict(data), model.recommend(data["user"])):
        assert type(actual) is type(data)
        assert [pa.table(actual)[role].type for role in ("user", "item")] == [
            pa.int16(),
            pa.int64(),
        ]
    assert train_small_model(data, "bpmf").embeddings().user_ids.dtype == np.int16
    as_text = model.recommend(pa.array(["3", "007"]), 1)
    assert as_text.select(["user", "known"]).to_pydict() == {
        "user": ["3", "007"],
        "known": [True, False],
    }
    history = [("new", 0, 5), (3, "007", 1)]
    assert "007" in pa.table(model.recommend([4], 999, history=history))["item"].to_pylist()
