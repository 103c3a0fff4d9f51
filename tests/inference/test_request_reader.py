"""Ids, times and output cells are interpreted identically by every interface."""

from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient

import distmc
from distmc.server.app import create_app
from tests.support import load_trusted


@pytest.fixture(scope="module")
def mccl_model(get_run):
    return load_trusted(get_run("mccl"))


@pytest.fixture(scope="module")
def client(mccl_model):
    return TestClient(create_app(mccl_model, None), "http://localhost")


def test_string_is_an_id_even_if_file_exists(mccl_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = mccl_model.recommend("007", 2).item
    Path(first).write_text(second)
    Path("a.b@example.com").write_text("007")
    assert mccl_model.recommend("a.b@example.com", 1).user.tolist() == ["a.b@example.com"]
    assert mccl_model.recommend("007", 1, block=first).item.tolist() == [second]
    assert mccl_model.recommend("007", 1, block=Path(first)).item.tolist() == [first]


def test_year_parses_as_january_first_and_early_time_is_rejected(mccl_model):
    expected = mccl_model.recommend("007", at="2022-01-01")
    assert not expected.equals(mccl_model.recommend("007"))
    for year in (2022, "2022"):
        assert mccl_model.recommend("007", at=year).equals(expected)
    with pytest.raises(distmc.DistmcError, match="before the first rating"):
        mccl_model.recommend("007", at=12345)


def test_python_and_http_warn_of_unknown_items_and_early_times(mccl_model, client):
    pairs = [{"user": "007", "item": "i1", "time": 2024.0}]
    with pytest.warns(UserWarning, match="1 pairs have a time before the first rating") as caught:
        mccl_model.predict(pairs)
    assert client.post("/predict", json={"pairs": pairs}).json()["warnings"] == [
        str(caught[0].message)
    ]
    message = "block: 1 of 2 items are unknown"
    with pytest.warns(UserWarning, match=message):
        mccl_model.recommend("007", block=["i1", "absent"])
    assert client.get("/recommend?user=007&block=i1&block=absent").json()["warnings"] == [message]


def test_get_recommend_applies_options_and_rejects_unknown_parameters(mccl_model, client):
    blocked = mccl_model.recommend("007", 1, at=2022).item[0]
    response = client.get(f"/recommend?user=007&top=3&at=2022-01-01&block={blocked}").json()
    expected = mccl_model.recommend("007", 3, at=2022, block=blocked)
    assert response == {"recommendations": expected.to_dict("records")}
    assert client.get("/recommend?user=007&blok=i1").status_code == 422


def test_csv_output_escapes_formulas_and_round_trips(get_run, tmp_path):
    escaped = ["=1+1", "+a", "-1+2", "@SUM(A1)", "'=1", "''-x", "-"]
    verbatim = ["-5", "+1.5", "-1e3", "'-5", "'a", "a=b"]
    pairs, out = pd.DataFrame({"user": escaped + verbatim, "item": "i0"}), tmp_path / "out.csv"
    distmc.predict(get_run("bpmf"), pairs, out=out, quiet=True)
    assert pd.read_csv(out).user.tolist() == [f"'{user}" for user in escaped] + verbatim
    assert load_trusted(get_run("bpmf")).predict(out).user.tolist() == escaped + verbatim


def test_id_too_long_for_xlsx_is_rejected(get_run, tmp_path):
    with pytest.raises(distmc.DistmcError, match="does not fit in an xlsx cell"):
        distmc.recommend(get_run("bpmf"), ["a" * 40_000], out=tmp_path / "out.xlsx", quiet=True)
    assert not list(tmp_path.iterdir())
