import json

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, root_mean_squared_error

import distmc
from tests.reporting.browser import render_dom
from tests.support import train_small_model


def test_diagnostics_match_predictions_and_report_renders_without_model(ratings, tmp_path):
    ratings = ratings.assign(user="<script>" + ratings.user).sample(frac=1, random_state=0)
    train, test = ratings[:2400], ratings[2600:]
    model = train_small_model(train, "best", valid=ratings[2400:2600], test=test, out=tmp_path)
    details, actual = json.loads((tmp_path / "details.json").read_text()), model.predict(test)
    assert details["confusion"] == confusion_matrix(test.rating, actual.level).tolist()
    assert np.mean(details["calibration"]["rating"]) == pytest.approx(test.rating.mean())
    group, degree = details["degrees"]["item"][-1], test.item.map(train.item.value_counts())
    in_bin = degree >= group["from"]
    assert group["ratings"] == in_bin.sum()
    error = root_mean_squared_error(test.rating[in_bin], actual.prediction[in_bin])
    assert group["model"] == pytest.approx(error)
    example = details["thresholds"]
    assert sorted(example["ratings"]) == sorted(train.rating[train.user == example["user"]])
    assert np.all(np.diff(example["thresholds"]) > 0)

    (tmp_path / "report.html").unlink()
    (tmp_path / "model").rename(tmp_path / "moved")
    assert distmc.report(tmp_path) == str(tmp_path / "report.html")
    dom = render_dom(tmp_path / "report.html")
    assert dom.count("<svg") == 6
    assert f"{model.metrics['test']['rmse']:.4f}" in dom
    assert "user &lt;script&gt;" in dom
    with pytest.raises(distmc.DistmcError, match="contains no finished run"):
        distmc.report(tmp_path / "moved")
