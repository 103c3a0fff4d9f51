from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from torch_geometric.nn import LGConv, RGCNConv

import distmc
from distmc.config import load_config
from distmc.config.baselines import (
    EnsembleMMMFSettings,
    HMFSettings,
    IGMCSettings,
    SGLSettings,
    SimGCLSettings,
)
from distmc.graph.build import build_graph
from distmc.models.baselines import lightgcn
from distmc.models.baselines.igmc import IGMC
from distmc.models.baselines.kgmc import KeywordCounts
from distmc.models.baselines.mmmf import HMF, MMMF
from distmc.models.mccl.views import encode_node_labels
from distmc.models.registry import build_network
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from tests.support import (
    STARS,
    TRAINED_BASELINES,
    add_reviews,
    collate_rows,
    extract_subgraphs,
    make_demo_frame,
    make_edge_case_subgraphs,
    make_encoded_table,
    read_run_history,
    train_small_model,
)

RANKERS = ("sgl", "simgcl")


@pytest.fixture(scope="module")
def triples():
    rng = np.random.default_rng(0)
    return [(*pair, rng.integers(1, 6)) for pair in np.argwhere(rng.random((12, 9)) < 0.4)]


@pytest.fixture(scope="module")
def graph(triples):
    return build_graph(make_encoded_table(triples), 12, 9, STARS)


def decode_ids(data, frame):
    roles = ("user", "item")
    return {role: data.get_ids(role).take(frame[role].to_numpy()).to_pylist() for role in roles}


@pytest.mark.parametrize("config", [name for name in TRAINED_BASELINES if name not in RANKERS])
def test_baseline_learns_real_but_not_shuffled_ratings(config, tmp_path):
    real = make_demo_frame(8000)
    shuffled = real.assign(rating=np.random.default_rng(0).permutation(real.rating))
    settings, std = {"data.test": 0.2}, real.rating.std()
    signal = train_small_model(add_reviews(real), config, settings, epochs=5)
    assert signal.metrics["test"]["rmse"] < 0.93 * std
    noise = train_small_model(add_reviews(shuffled), config, settings, epochs=2, out=tmp_path)
    assert noise.metrics["test"]["rmse"] > 0.97 * std
    if config in ("igmc", "kgmc", "dmf"):  # their inputs could leak the target rating
        assert min(read_run_history(tmp_path, "train_rmse")) > 0.96 * std


@pytest.mark.parametrize("config", RANKERS)
def test_ranker_recovers_user_communities(config):
    rng = np.random.default_rng(0)
    pairs = [(u, i) for u, i in product(range(120), range(80)) if u % 4 == i % 4]
    frame = pd.DataFrame(pairs, columns=["user", "item"]).sample(frac=0.5, random_state=0)
    model = train_small_model(frame.assign(rating=rng.integers(1, 6, len(frame))), config, epochs=8)
    top = model.recommend(top=3)
    assert (top.user % 4 == top.item % 4).mean() > 0.9


def test_igmc_matches_pyg_rgcn_with_bases(device):
    torch.manual_seed(0)
    network = IGMC(IGMCSettings(layers=3, bases=2), STARS).to(device).eval()
    for weight in network.layers.parameters():
        torch.nn.init.uniform_(weight, -0.3, 0.3)
    batch = collate_rows(network, make_edge_case_subgraphs())
    edges, states = batch.edges, []
    edge_index = torch.cat([torch.stack(direction) for direction in edges.directions], dim=1).long()
    x = encode_node_labels(edges) * network.label_D
    for layer in network.layers:
        conv = RGCNConv(x.shape[1], 32, num_relations=5, num_bases=2, aggr="add")
        conv.weight, conv.comp = layer.basis, layer.mixture
        conv.root, conv.bias = layer.root, layer.bias
        states.append(x := conv(x, edge_index, edges.level_E.long().repeat(2)).tanh())
    targets = torch.cat(torch.cat(states, dim=1)[edges.targets].chunk(2), dim=1)
    expected = STARS.mean + STARS.std * network.out(network.hidden(targets))[:, 0]
    assert network(batch).prediction_B.tolist() == pytest.approx(
        expected.clamp(1, 5).tolist(), abs=1e-4
    )
    assert 1 < expected.min() < expected.max() - 0.01 < 5


def test_keywords_are_top_tf_idf_words_of_training_reviews(ratings, tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in product("abé", repeat=4)]
    frequencies = 1 / np.arange(1, len(words) + 1) ** 1.5
    texts = [
        ", ".join(rng.choice(words, 40, p=frequencies / frequencies.sum())) for _ in range(200)
    ]
    frame = ratings[:200].assign(reviewText=[text.title() for text in texts])
    frame["timestamp"] = pd.to_datetime(frame.timestamp, unit="s").dt.strftime("%d %b %Y")
    data = prepare_dataset(
        Inputs(frame), load_config("kgmc"), StorageDirectory(tmp_path), Progress()
    ).ratings
    train = data.get_table("train").to_pandas()
    ids = decode_ids(data, train)
    counts = CountVectorizer(min_df=5).fit_transform(pd.DataFrame(ids).merge(frame).reviewText)
    counts = counts.toarray()
    weights = counts * np.log(len(counts) / (counts > 0).sum(0))
    actual = data.get_table("keywords").to_pandas().groupby(["user", "item"]).word.agg(list)
    assert len(actual) == len(train) < len(frame)
    for row, pair in enumerate(zip(train.user, train.item, strict=True)):
        expected = np.sort(weights[row, counts[row] > 0])[::-1][:10]
        assert weights[row, actual[pair]] == pytest.approx(expected)


def test_kgmc_rejects_missing_reviews(ratings):
    with pytest.raises(distmc.DistmcError, match="name their column with --text"):
        train_small_model(ratings, "kgmc")
    with pytest.raises(distmc.DistmcError, match="the reviews have no keywords"):
        train_small_model(ratings.assign(review="ok 123"), "kgmc")
    renamed = add_reviews(ratings[:900]).rename(columns={"review": "opinion"})
    model = train_small_model(
        renamed, "kgmc", epochs=1, text="opinion", valid=ratings[900:], refit=True
    )
    assert len(model.artifact.weights["_extra_state"]) > 900


def test_kgmc_rejects_warm_start_without_previous_reviews(ratings):
    frame = add_reviews(ratings)
    source = train_small_model(frame[:900], "kgmc", epochs=1)
    with pytest.raises(distmc.DistmcError, match="does not store their reviews"):
        train_small_model(frame[900:], "kgmc", epochs=1, start_from=source)


def test_shared_keyword_counts_exclude_target_review(triples):
    rng = np.random.default_rng(1)
    entries = [(u, i, word) for u, i, _ in triples for word in rng.choice(20, 2, replace=False)]
    rows = extract_subgraphs(triples, [*triples[::7], (0, 8, 3)], 12, 9)
    nodes = []
    for node_type, name in enumerate(("users", "items")):
        for index, row in enumerate(rows.to_pylist()):
            others = [entry for entry in entries if entry[:2] != (row["users"][0], row["items"][0])]
            nodes += [
                (index, {entry[2] for entry in others if entry[node_type] == n}) for n in row[name]
            ]
    expected = np.array([[len(a & b) * (g == h) for h, b in nodes] for g, a in nodes])
    np.fill_diagonal(expected, 0)
    actual = KeywordCounts(np.array(entries, np.int32), 12, 9).count_shared_words(rows)
    np.testing.assert_array_equal(actual.toarray(), expected)


@pytest.mark.parametrize("settings", [SGLSettings(), SimGCLSettings()])
def test_lightgcn_matches_pyg(settings, triples, graph):
    user, item, _ = torch.tensor(triples).T
    edge_index = torch.stack([torch.cat([user, item + 12]), torch.cat([item + 12, user])])
    tables = [torch.randn(10, 4), torch.randn(9, 4)]  # two users were added after training
    layers = [torch.cat([tables[0], torch.zeros(2, 4), tables[1]])]
    for _ in range(settings.layers):
        layers.append(LGConv()(layers[-1], edge_index))
    expected = torch.stack(layers[settings.name == "simgcl" :]).mean(0)
    actual = np.vstack([rows[:-1] for rows in lightgcn.compute_embeddings(settings, tables, graph)])
    assert actual == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("settings", [SGLSettings(), SimGCLSettings()])
def test_contrastive_loss_is_info_nce_between_distinct_views(settings, triples, graph):
    network, views = lightgcn.LightGCN(settings, STARS, 12, 9), []
    network.initialize_from_data(SimpleNamespace(graph=graph))
    batch = collate_rows(network, make_encoded_table(triples).to_batches()[0], graph)
    sample_view = network._sample_view
    network._sample_view = lambda x: views.append(sample_view(x)) or views[-1]
    output, expected = network(batch), 0
    for nodes in (batch.user_B, 12 + batch.item_B):
        cosines = torch.cosine_similarity(views[0][nodes, None], views[1][nodes], dim=2)
        expected += F.cross_entropy(cosines / settings.temperature, torch.arange(len(nodes))).item()
    assert not views[0].allclose(views[1], atol=1e-3)
    assert (output.loss - output.terms["ranking"]).item() == pytest.approx(0.1 * expected, 1e-4)


def compute_hinge(z):
    return 0.5 - z if z <= 0 else 0.5 * max(1 - z, 0) ** 2


def test_ensemble_loss_is_sum_of_member_objectives(triples, graph):
    network = MMMF(EnsembleMMMFSettings(size=3, rank=2, left_out=0.3, penalty=5), STARS, 12, 9)
    user, item = (torch.nn.init.normal_(w).detach() for w in (network.user_UK, network.item_IK))
    batch = collate_rows(network, make_encoded_table(triples).to_batches()[0], graph)
    expected = 5 / 2 * (user[graph.by_user.degrees > 0].square().sum() + item.square().sum())
    for ((u, i, rating), excluded), member in product(
        zip(triples, batch.excluded_BM, strict=True), range(3)
    ):
        row = user[u].view(3, -1)[member]
        margins = network.usual_T.detach() + 3 * row[2:] - row[:2] @ item[i].view(3, -1)[member]
        signs = [1 if t + 1 >= rating else -1 for t in range(4)]
        expected += sum(map(compute_hinge, margins * torch.tensor(signs))) * ~excluded[member]
    assert network(batch).loss.item() * len(triples) == pytest.approx(expected.item(), rel=1e-5)
    assert 0.2 < batch.excluded_BM.float().mean() < 0.4
    assert len(Counter(map(tuple, batch.excluded_BM.tolist()))) > 4


def test_hmf_predicts_first_stage_with_positive_margin():
    margins = torch.tensor([[-1.0, 1, -1, -1], [-1, -1, -1, -1], [1, -1, -1, -1]])
    assert HMF(HMFSettings(), STARS, 1, 1).decode_logits(margins).level_B.tolist() == [1, 4, 0]


def test_pmf_fold_in_matches_ridge_regression(ratings):
    model = train_small_model(ratings, "pmf", epochs=4)
    scale, vectors = model.engine.context.scale, model.artifact.weights["item_IK"]
    items = model.engine.items.raw_ids[: len(vectors)].to_pylist()
    stars = np.where(vectors[:40, 0] > 0, 5, 2)
    history = pd.DataFrame({"user": "new", "item": items[:40], "rating": stars})
    ridge = Ridge(2, fit_intercept=False).fit(vectors[:40], history.rating - scale.mean)
    actual = model.predict(pd.DataFrame({"user": "new", "item": items}), history=history)
    expected = (scale.mean + ridge.predict(vectors)).clip(1, 5)
    assert actual.prediction.to_numpy() == pytest.approx(expected, abs=0.005)
    assert expected.std() > 0.1


def test_dmf_ignores_target_rating(ratings):
    model, pair = train_small_model(ratings, "dmf"), ratings[:1]
    low, high = (model.predict(pair, history=pair.assign(rating=r)).prediction for r in (1, 5))
    assert low[0] == pytest.approx(high[0], abs=1e-5)
    others = ratings[1:400].assign(user="+" + ratings.user[1:400], item=pair.item[0])
    assert model.predict(pair, history=others).prediction[0] == pytest.approx(low[0], abs=1e-5)


@pytest.mark.parametrize("config", ["mmmf", "hmf", "pmf"])
def test_large_penalty_predicts_mean_rating_not_scale_midpoint(config, ratings):
    skewed = ratings.assign(rating=np.where(ratings.index % 10, 5, 1))
    model = train_small_model(skewed, config, {"model.penalty": 50})
    assert model.predict(ratings).prediction.mean() > 4.2


@pytest.mark.parametrize("config", ["biases", "mmmf", "igmc"])
def test_strong_generalization_metric_matches_history_predictions(config, ratings, tmp_path):
    settings = {"data.split": "one-per-user", "data.new_users": 0.2}
    metrics = train_small_model(ratings, config, settings).metrics
    data = prepare_dataset(
        Inputs(ratings), load_config(config, settings), StorageDirectory(tmp_path), Progress()
    ).ratings
    splits = {}
    for name in data.sizes:
        frame = data.get_table(name).to_pandas()
        splits[name] = frame.assign(**decode_ids(data, frame))
    model = train_small_model(splits["train"], config, valid=splits["valid"])
    actual = model.predict(splits["new_users"], history=splits["history"])
    expected = ((actual.prediction - splits["new_users"].rating) ** 2).mean() ** 0.5
    assert metrics["new_users"]["rmse"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("config", ["kgmc", "sgl", "hmf", "autorec", "dmf"])
def test_warm_start_copies_weights_from_run_with_fewer_ids(config, ratings):
    frame = add_reviews(ratings)
    source = train_small_model(frame[(frame.user != "u1") & (frame.item != "i1")], config)
    settings = {"training.learning_rate": 1e-9}
    target = train_small_model(frame, config, settings, epochs=1, start_from=source)
    node_types = build_network(target.config, STARS, 1, 1).node_type_by_weight

    def get_weight(model, name):
        if name not in node_types:
            return model.artifact.weights[name]
        column, ids = (("user", model.engine.users), ("item", model.engine.items))[node_types[name]]
        common = frame[column].value_counts().index.drop(["u1", "i1"], errors="ignore")[:30]
        return model.artifact.weights[name][ids.encode_ids(pa.array(common, pa.string()))]

    for name in source.artifact.weights.keys() - {"_extra_state"}:
        assert get_weight(target, name) == pytest.approx(get_weight(source, name), abs=1e-5)
