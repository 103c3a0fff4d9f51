"""Accuracy of the presets on generated and real ratings. Only the validation split is used."""

import pandas as pd

import distmc
from tests.support import SHARED, make_demo_frame, needs_shared


def test_blend_and_members_learn_latent_factors_of_generated_ratings():
    epochs = {"mccl": 1, "deep-mmmf": 2, "bpmf": 10}
    settings = {f"model.members.{name}.training.epochs": count for name, count in epochs.items()}
    settings |= {"data.valid": 0.15, "data.test": 0}
    options = {"config": "best", "settings": settings, "device": "cpu", "quiet": True}
    metrics = distmc.train(make_demo_frame(12_000), **options).metrics
    bias_rmse = metrics["biases"]["valid"]["rmse"]
    member_rmses = {name: metrics["members"][name]["valid_rmse"] for name in epochs}
    assert max(member_rmses.values()) < 0.95 * bias_rmse, member_rmses
    assert metrics["valid"]["rmse"] < min(0.9 * bias_rmse, 1.03 * min(member_rmses.values()))


@needs_shared
def test_blend_outperforms_members_and_members_outperform_biases_on_flixster():
    ratings = pd.read_csv(SHARED / "data/flixster/train.csv")
    settings = {"data.valid": 0.15, "data.test": 0}
    metrics = distmc.train(ratings, config="best", settings=settings, quiet=True).metrics
    member_rmses = [member["valid_rmse"] for member in metrics["members"].values()]
    assert max(member_rmses) < 0.995 * metrics["biases"]["valid"]["rmse"]
    assert metrics["valid"]["rmse"] < min(member_rmses)
    assert metrics["valid"]["ece"] < 0.035
