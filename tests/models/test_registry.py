"""A model that is defined entirely in this module works with every command."""

from typing import Literal

import numpy as np
import pytest
import torch

import distmc
from distmc.config.baselines import BiasPredictorSettings
from distmc.models.baselines.bias_model import BiasModel
from distmc.runtime.arrow import get_column


class RatingSumSettings(BiasPredictorSettings):
    implementation = f"{__name__}:RatingSum"
    has_ranker = True

    name: Literal["rating-sum"] = "rating-sum"
    power: float = 1.0


class RatingSum(BiasModel):
    @classmethod
    def fit(cls, data):
        train = data.ratings.get_table("train")
        values = get_column(train, "rating") ** data.config.model.power
        return {"sums": torch.from_numpy(np.bincount(get_column(train, "item"), values))}, {}

    def score_pairs(self, user_B, item_B, time_B):
        sum_I = np.append(self.weights["sums"].numpy(), 0)
        return sum_I[np.minimum(item_B.astype(np.uint32), len(sum_I) - 1)]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "rating-sum.yaml"
    path.write_text("extends: null\nmodel: {name: rating-sum, power: 2}\ntraining: {epochs: 1}\n")
    return path


def test_new_model_trains_saves_loads_and_recommends(config, ratings, tmp_path):
    valid, train = ratings[::10], ratings.drop(ratings.index[::10])
    distmc.train(train, valid=valid, config=config, quiet=True).save(tmp_path / "model")
    user = train.user.iloc[0]
    actual = distmc.load(tmp_path / "model").recommend(user, top=5)
    sums = (train.rating**2).groupby(train.item).sum().drop(train.item[train.user == user])
    assert actual.score.tolist() == sums.nlargest(5).tolist()
    assert actual.score.tolist() == sums[actual.item].tolist()


def test_new_model_is_compared_with_preset(config, ratings, tmp_path):
    distmc.compare(ratings, configs=[config, "biases"], seeds=2, out=tmp_path / "out", quiet=True)
    lines = (tmp_path / "out/results.csv").read_text().splitlines()[1:]
    assert sorted(line.split(",")[1] for line in lines) == ["biases"] * 2 + ["rating-sum"] * 2


def test_unknown_model_error_lists_registered_names():
    with pytest.raises(distmc.DistmcError, match=r"unknown model 'nope'.*mccl.*rating-sum"):
        distmc.train("demo:200", config="biases", settings={"model.name": "nope"})
