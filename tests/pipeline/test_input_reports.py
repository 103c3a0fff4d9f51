"""Input statistics in logs and metrics.json, and reuse of the training column mapping."""

import json

import pandas as pd
import pytest

import distmc
from tests.io.reading import generate_ratings, save_csv
from tests.support import train_small_model

RATINGS = generate_ratings().assign(item_id=lambda frame: frame.item_id.map("{:06}".format))
JOINED = RATINGS.assign(
    rating_user=RATINGS.rating, rating=RATINGS.groupby("item_id").rating.transform("mean")
)
COLUMNS = "user = user_id, item = item_id, rating = rating_user; ignored: rating"


def test_column_mapping_is_logged_recorded_and_reused(tmp_path, capsys):
    train = save_csv(tmp_path, JOINED[3:], "train.csv")
    test = save_csv(tmp_path, JOINED[:3], "test.csv")
    for _ in range(2):  # the second run reuses the prepared data
        model = distmc.train(
            train, test=test, config="biases", out=tmp_path / "run", overwrite=True
        )
        lines = capsys.readouterr().err.split("\n")
        assert {f"{train}: {COLUMNS}", f"{test}: {COLUMNS}"} <= set(lines)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["data"]["sources"]["test"] == {
        "columns": {"user": "user_id", "item": "item_id", "rating": "rating_user"},
        "ignored": ["rating"],
    }
    distmc.predict(tmp_path / "run", test, history=test, out=tmp_path / "predictions.csv")
    log = capsys.readouterr().err
    assert f"{test}: {COLUMNS}" in log
    assert f"{test}: user = user_id, item = item_id; ignored: rating, rating_user" in log
    expected = model.predict(test, history=RATINGS[:3]).to_pandas().prediction
    assert pd.read_csv(tmp_path / "predictions.csv").prediction.tolist() == pytest.approx(expected)


def test_unknown_id_fractions_are_reported_per_split(capsys):
    test = RATINGS[:40].copy()
    test.loc[:9, "user_id"] += 1000
    test.loc[6:25, "item_id"] += "-new"
    model = distmc.train(RATINGS[80:], valid=RATINGS[40:80], test=test, config="biases")
    assert model.metrics["data"]["unknown"] == {
        "valid": {"user": 0, "item": 0, "either": 0},
        "test": {"user": 0.25, "item": 0.5, "either": 0.65},
    }
    assert "In test, 25.0% of the rows have an unknown user, and 50.0%" in capsys.readouterr().err


def test_test_file_with_mostly_unknown_ids_is_rejected(tmp_path):
    test = RATINGS[:40].copy()
    test.loc[2:, "item_id"] = test.item_id.str.lstrip("0")
    for _ in range(2):
        with pytest.raises(distmc.DistmcError, match=r"95.0% an unknown item.*item '000101'"):
            distmc.train(RATINGS[40:], test=test, config="biases", out=tmp_path, quiet=True)


def test_float_like_ids_are_parsed_as_in_training_data():
    versions = RATINGS.assign(item_id=[f"{int(item) / 10:.1f}" for item in RATINGS.item_id])
    is_test = (versions.item_id == "11.0") & (versions.index < 150)
    model = distmc.train(versions[~is_test], test=versions[is_test], config="biases", quiet=True)
    assert model.metrics["data"]["unknown"]["test"]["item"] == 0
    assert model.predict([(1, "11.0"), ("1.0", "12.0")]).known.all()


def test_unrated_sentinel_applies_to_test_files_and_histories():
    with_sentinel = RATINGS.assign(rating=RATINGS.rating.mask(RATINGS.index % 9 == 0, -1))
    with pytest.raises(distmc.DistmcError, match="--unrated=-1"):
        distmc.train(RATINGS[50:], test=with_sentinel[:50], config="biases", quiet=True)
    model = distmc.train(with_sentinel, unrated=-1, config="biases", quiet=True)
    assert not model.predict([(99, "000101")], history=[(99, "000102", -1)]).known.any()


def test_python_api_rejects_rating_as_time_and_warns_of_unknown_items():
    model = train_small_model(RATINGS.assign(time=1_700_000_000 + 9999 * RATINGS.index), "bpmf")
    with pytest.raises(distmc.DistmcError, match="time column of the pairs is at most 4,"):
        model.predict([(1, "000111", 4.0)])
    with pytest.warns(UserWarning, match="block: 1 of 1 items are unknown"):
        model.recommend([1], block=[111])
