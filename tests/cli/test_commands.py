import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from distmc.cli import main
from tests.support import read_directory, train_small_model

SMALL_RUN = ["--epochs", "1", "--set", "model.width=8", "--set", "sampling.neighbours=5"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def invoke_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["distmc", *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return invoke_main


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    train_small_model("demo:500", "mccl", epochs=1, out=(run := tmp_path_factory.mktemp("run")))
    return run


def test_train_prints_baseline_and_valid_predict_command(cli):
    for directory in ("runs/demo-2000-mccl", "runs/demo-2000-mccl-2"):
        status, out, _ = cli("train", "demo:2000", *SMALL_RUN)
        assert status == 0
        assert "biases only" in out
        assert cli(*shlex.split(out.splitlines()[-1])[1:])[0] == 0
        assert len(pd.read_csv(f"{directory}/predictions.csv")) == 2000


def test_blend_prints_weights_and_trending_baseline(cli):
    options = ["--epochs=1", "--set=evaluation.ranking=true", "--set=evaluation.catalogue_users=1"]
    status, out, _ = cli("train", "demo:2000", "--config", "best", "--out", "run", *options)
    assert status == 0
    assert re.search(r"ndcg@10-ranking +0\.\d+  \(trending 0\.\d+\)", out)
    assert re.search(r"as 0\.\d\d mccl \+ 0\.\d\d deep-mmmf \+ 0\.\d\d bpmf", out)
    assert cli("predict", "run", "demo:2000", "--out", "p.csv", "--chances")[0] == 0
    assert list(pd.read_csv("p.csv"))[-6:] == ["std", *(f"chance_{n}" for n in range(1, 6))]


def test_predict_counts_missing_and_early_timestamps(cli):
    assert cli("train", "demo:2000", "--out", "run", *SMALL_RUN)[0] == 0
    Path("pairs.csv").write_text("user,item,time\n1,1,\n1,2,45000\n1,3,45001\n1,4,2030-01-01\n")
    log = cli("predict", "run", "pairs.csv", "--out", "p.csv")[2]
    assert "1 pairs have no time" in log
    assert "2 pairs have a time before the first rating" in log


def test_train_reuses_prepared_shards(cli):
    status, directory, log = cli("prepare", "demo:2000", *SMALL_RUN)
    assert status == 0
    assert "subgraphs, about" in log
    assert f"Reusing the shards in {directory}" in cli("train", "demo:2000", *SMALL_RUN)[2]


def test_predict_reuses_training_column_names(cli, ratings):
    ratings.rename(columns={"user": "who", "item": "what"}).to_csv("r.csv", index=False)
    assert cli("train", "r.csv", "--user=who", "--item=what", "--out=run", *SMALL_RUN)[0] == 0
    assert cli("predict", "run", "r.csv", "--out", "p.csv")[0] == 0
    assert pd.read_csv("p.csv").item.tolist() == ratings.item.tolist()


def test_predict_rejects_ambiguous_column_order(cli, ratings):
    ratings[["item", "user", "rating"]].to_csv("r.csv", index=False, header=False)
    out = cli("train", "r.csv", "--user", "2", "--item", "1", "--out", "run", *SMALL_RUN)[1]
    assert "another order" in cli("predict", "run", "r.csv", "--out", "p.csv")[2]
    assert cli(*shlex.split(out.splitlines()[-1])[1:])[0] == 0
    assert pd.read_csv("run/predictions.csv").item.tolist() == ratings.item.tolist()


def test_inspect_prints_statistics(cli, ratings):
    ratings.to_csv("r.csv", index=False)
    stats = json.loads(cli("inspect", "r.csv", "--json")[1])
    assert stats["levels"] == [1, 2, 3, 4, 5]
    assert (stats["ratings"], stats["users"], stats["duplicates"]) == (3000, 150, 0)
    assert stats["mean"] == pytest.approx(ratings.rating.mean())
    assert "ratings     3,000" in cli("inspect", "r.csv")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv", "no such file: missing.csv"),
        ("train empty.csv", "empty.csv: the file is empty"),
        ("train demo --valid missing.csv", "no such file: missing.csv"),
        ("train demo --set model.widht=3", "did you mean model.width?"),
        ("train demo --set width", "expected KEY=VALUE"),
        ("train demo --config mcl", "neither a file nor a preset"),
        ("train demo --workers 0", "--workers 0"),
        ("train demo --device tpu", "--device tpu"),
        ("train demo:2000 --set training.learning_rate=1e30", "the loss became NaN"),
        ("predict run missing.csv --out old.csv", "no such file: missing.csv"),
        ("predict run demo --out p.txt", "must end in one of .csv"),
        ("predict nowhere demo --out old.csv", "nowhere contains no finished model"),
        ("predict run old.csv --out old.csv", "would replace an input file"),
        ("predict run demo --out old.csv/p.csv", "old.csv"),
    ],
)
def test_error_prints_one_message_and_preserves_output(
    cli, arguments, message, finished_run, tmp_path
):
    shutil.copytree(finished_run, tmp_path / "run")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "old.csv").write_text("user,item,rating\n1,2,3\n")
    before = read_directory(tmp_path)
    overwrite = ["--out", "run", "--overwrite"] if arguments.startswith("train") else []
    status, _, log = cli(*arguments.split(), *overwrite)
    assert status == 2
    assert log.count("error: ") == 1
    assert message in log.splitlines()[-1]
    assert read_directory(tmp_path).items() >= before.items()


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        (["train", "--help"], {"torch", "numpy", "pyarrow", "duckdb"}),
        (["prepare", "demo:500"], {"torch"}),
        (["train", "demo:500", "--workers", "1", *SMALL_RUN], {"ray", "torch_geometric"}),
    ],
)
def test_commands_skip_unneeded_imports(arguments, forbidden, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "distmc", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & forbidden
