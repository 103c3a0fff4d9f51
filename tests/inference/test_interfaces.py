"""Consistency of the CLI, Python and HTTP interfaces."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import distmc
from distmc.server import create_listener, schemas
from distmc.server.app import create_app
from tests.support import (
    CUSTOM_MODEL,
    EDGE_CASE_IDS,
    REPOSITORY,
    load_trusted,
    read_directory,
    run_cli,
)

TOKEN = "0123456789abcdef"


@contextmanager
def start_server(*arguments, **options):
    command = [sys.executable, "-m", "distmc", "serve", *map(str, arguments), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            with httpx.Client(base_url=url) as client:
                yield client
        finally:
            server.terminate()
        assert server.stderr.read() == ""


def create_client(model, token=None):
    return TestClient(create_app(model, token), "http://localhost")


def to_records(frame):
    return frame.rename(columns={"timestamp": "time"}).to_dict("records")


def test_copied_model_predictions_match_across_interfaces(get_run, splits, tmp_path):
    shutil.copytree(get_run("best") / "model", copy := tmp_path / "copy")
    suffixes = {name.rpartition(".")[2] for name in read_directory(copy)}
    assert suffixes == {"safetensors", "arrow", "json"}
    pairs = splits[2].drop(columns="rating").reset_index(drop=True)
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    expected = load_trusted(get_run("best")).predict(pairs)
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    files = (copy, tmp_path / "pairs.csv", "--out", tmp_path / "out.parquet")
    result = run_cli("predict", *files, env=one_thread | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    assert not re.search(r"\| +(ray|torch_geometric)$", result.stderr, re.MULTILINE)
    pd.testing.assert_frame_equal(pd.read_parquet(files[-1]), expected, atol=1e-5)
    with start_server(copy) as client:
        actual = client.post("/predict", json={"pairs": to_records(pairs)}).json()["predictions"]
        oversized_body = (b" " * (1 << 16) for _ in range(32))
        assert client.post("/predict", content=oversized_body).status_code == 413
    pd.testing.assert_frame_equal(pd.DataFrame(actual), expected, check_exact=True)


def test_server_responses_match_python_api(model, splits):
    users, history = [*EDGE_CASE_IDS.values(), "new"], splits[1][:20].assign(user="new")
    client, options = create_client(model), {"top": 3, "block": ["i1"], "at": "2022-01-01"}
    body = {"users": users, "history": to_records(history)} | options
    actual = pd.DataFrame(client.post("/recommend", json=body).json()["recommendations"])
    pd.testing.assert_frame_equal(actual, model.recommend(users, history=history, **options))
    body = {"pairs": to_records(pairs := actual[["user", "item"]]), "history": to_records(history)}
    actual = pd.DataFrame(client.post("/predict", json=body).json()["predictions"])
    pd.testing.assert_frame_equal(actual, model.predict(pairs, history=history))
    response = client.get("/recommend", params={"user": "<script>", "top": 2})
    assert response.headers["content-type"] == "application/json"
    assert response.json()["recommendations"] == to_records(model.recommend(["<script>"], 2))


def test_bad_requests_are_rejected_with_reason(get_run):
    client = create_client(load_trusted(get_run("bpmf")))
    rating = {"user": "a", "item": "i0", "rating": 50}
    for body, message in [
        ({"users": ["a"], "topp": 3}, "topp"),
        ({"users": [None]}, "users"),
        ({"users": ["a"], "at": "soon"}, "neither epoch time"),
        ({"users": ["a"], "history": [rating]}, "scale is 1 to 5"),
        ({"users": list(range(999)), "top": 999}, "at most 20,000"),
    ]:
        response = client.post("/recommend", json=body)
        assert (response.status_code, message in response.text) == (422, True)
    as_json = {"headers": {"content-type": "application/json"}}
    for text in ('{"users": [NaN]}', '{"users": ["\\ud83d"]}', '{"\\ud83d": 1}', "{"):
        assert client.post("/recommend", content=text, **as_json).status_code == 422
    assert client.post("/predict", content=b" " * (schemas.MAX_BODY_BYTES + 1)).status_code == 413
    assert client.post("/predict", json={"pairs": []}).json() == {"predictions": []}
    assert client.get("/health").json() == {"status": "ok"}
    assert set(client.get("/openapi.json").json()["paths"]) == {"/predict", "/recommend", "/health"}
    assert client.get("/recommend?user=7", headers={"host": "example.com"}).status_code == 400


def test_token_is_required_and_verified(get_run):
    for token in (None, "short"):
        with pytest.raises(distmc.DistmcError, match="requires a token"):
            create_listener("0.0.0.0", 0, token)
    client = create_client(load_trusted(get_run("bpmf")), TOKEN)
    for header, status in (("", 401), (f"Bearer {TOKEN}x", 401), (f"Bearer {TOKEN}", 200)):
        response = client.get("/recommend?user=7", headers={"authorization": header})
        assert response.status_code == status
    assert client.post("/predict", json={"pairs": []}).status_code == 401
    assert client.get("/health").status_code == 200


def test_cli_recommend_reports_unknown_users(get_run, tmp_path):
    (tmp_path / "users.txt").write_text("007\nnew\nunknown\n007\n")
    (tmp_path / "history.csv").write_text("user,item,rating\nnew,i0,5\nnew,fresh,4\n")
    files = {"users": tmp_path / "users.txt", "history": tmp_path / "history.csv"}
    options = [f"--{name}={path}" for name, path in files.items()]
    result = run_cli(
        "recommend", get_run("mccl"), *options, "--top=2", "--out", tmp_path / "o.parquet"
    )
    assert "1 new users, 1 new items" in result.stderr
    assert "6 recommendations for 3 users" in result.stderr
    assert "1 users are unknown" in result.stderr
    expected = load_trusted(get_run("mccl")).recommend(top=2, **files)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "o.parquet"), expected)
    with pytest.raises(distmc.DistmcError, match="would replace an input file"):
        distmc.recommend(get_run("mccl"), history=files["history"], out=files["history"])


def test_custom_module_requires_allow_code(get_run, ratings, monkeypatch):
    run = get_run(CUSTOM_MODEL)
    monkeypatch.delitem(sys.modules, "examples.own_model")
    for function in (distmc.load, lambda run: distmc.train(ratings, start_from=run)):
        with pytest.raises(distmc.DistmcError, match=f"requires {CUSTOM_MODEL}.*--allow-code"):
            function(run)
    assert "examples.own_model" not in sys.modules


def test_example_script_runs(capsys):
    runpy.run_path(REPOSITORY / "examples/recommend.py")
    assert "'user': 'new-user', 'rank': 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("latest.csv", "data/pairs.csv"),
        ("data/pairs.csv", "alias/pairs.csv"),
        ("alias", "data/pairs.csv"),
    ],
)
def test_output_cannot_replace_input_through_symlink(get_run, splits, source, out, tmp_path):
    (tmp_path / "data").mkdir()
    splits[2].to_csv(original := tmp_path / "data/pairs.csv", index=False)
    (tmp_path / "latest.csv").symlink_to(original)
    (tmp_path / "alias").symlink_to(original.parent)
    before = original.read_bytes()
    with pytest.raises(distmc.DistmcError, match="would replace an input file"):
        distmc.predict(get_run("bpmf"), tmp_path / source, out=tmp_path / out, quiet=True)
    assert original.read_bytes() == before
