"""The prediction and persistence contract that every model must satisfy."""

import shutil

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

import distmc
from tests.support import EDGE_CASE_IDS, TRUSTED, load_trusted


def test_reported_metrics_match_predictions(model, splits):
    for name, split in zip(("valid", "test"), splits[1:], strict=True):
        actual = model.predict(split)
        mae = mean_absolute_error(split.rating, actual.level)
        rmse = root_mean_squared_error(split.rating, actual.prediction)
        reported = [model.metrics[name][metric] for metric in ("rmse", "mae", "nmae")]
        assert reported == pytest.approx([rmse, mae, mae / 1.6])
        assert 0 < (~actual.known).sum() < 30


def test_predict_preserves_row_order_index_and_ids(model, splits):
    actual = model.predict(splits[0])
    std_column = ["std"] * model.config.model.probabilistic
    assert list(actual) == ["user", "item", "prediction", "level", "score", "known", *std_column]
    assert actual[["user", "item"]].equals(splits[0][["user", "item"]])
    assert actual.known.all()
    assert actual.prediction.between(1, 5).all()
    assert set(actual.level) <= {1, 2, 3, 4, 5}


def test_outputs_are_consistent_with_probabilities(model, splits):
    if not model.config.model.probabilistic:
        with pytest.raises(distmc.DistmcError, match="is not probabilistic"):
            model.predict(splits[2], chances=True)
        return
    actual, levels = model.predict(splits[2], chances=True), np.arange(1, 6)
    probabilities = actual[[f"chance_{level}" for level in levels]].to_numpy()
    assert probabilities.min() >= 0
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    assert actual.prediction.to_numpy() == pytest.approx(probabilities @ levels)
    variance = probabilities @ levels**2 - actual.prediction**2
    assert actual["std"].to_numpy() ** 2 == pytest.approx(variance, abs=1e-4)
    median = (probabilities @ np.abs(levels[:, None] - levels)).argmin(1)
    assert actual.level.tolist() == levels[median].tolist()


def test_request_time_affects_only_time_aware_models(model, splits):
    with_time, without_time = splits[2], splits[2].drop(columns="timestamp")
    assert model.predict(with_time).equals(model.predict(without_time)) != model.engine.uses_time
    assert model.predict(with_time, time="none").equals(model.predict(without_time))
    assert model.predict(with_time.assign(timestamp=np.nan)).equals(model.predict(without_time))
    with_date = without_time.assign(when=pd.to_datetime(with_time.timestamp, unit="s"))
    assert model.predict(with_date, time="when").equals(model.predict(with_time))
    if model.engine.uses_time:
        with pytest.raises(distmc.DistmcError, match='row 1: the time "soon"'):
            model.predict(with_time.assign(timestamp="soon"))


def test_prediction_is_independent_of_batch(model, splits):
    pairs = splits[2]
    columns = ["prediction", "score"]
    expected = model.predict(pairs)[columns]
    for subset in (pairs[::-1], pairs[:1], pairs[5::7], pd.concat([pairs[:3]] * 100)):
        actual = model.predict(subset)[columns]
        assert actual.to_numpy() == pytest.approx(expected.loc[subset.index].to_numpy(), abs=1e-5)


def test_unknown_ids_fall_back_to_known_user_or_item(model, splits):
    pairs = pa.table({"user": ["07", "007", "07", None], "item": ["i0", "new", "new", "new"]})
    actual = model.predict(pairs)
    assert actual["known"].to_pylist() == [False] * 4
    tolerance = 0.2 if model.config.model.probabilistic else 1e-9  # others use the biases
    by_item, by_user, *neither = actual["prediction"].to_pylist()
    assert neither == pytest.approx([splits[0].rating.mean()] * 2, abs=tolerance)
    assert len({by_item, by_user, neither[0]}) == 3


@pytest.mark.parametrize("unknown_column", ["user", "item"])
def test_unknown_ids_are_predicted_as_accurately_as_by_biases(
    model, get_run, splits, unknown_column
):
    pairs = pd.concat(splits[1:]).assign(**{unknown_column: "unknown"})
    actual, expected = (
        m.predict(pairs).prediction for m in (model, load_trusted(get_run("biases")))
    )
    if not model.config.model.probabilistic:
        assert actual.to_numpy() == pytest.approx(expected)
    actual_rmse, bias_rmse = (root_mean_squared_error(pairs.rating, p) for p in (actual, expected))
    assert actual_rmse < 1.04 * bias_rmse
    # The known id explains little variance, so a constant could meet the RMSE bound.
    assert np.corrcoef(actual, expected)[0, 1] > 0.7


def test_first_row_is_classified_as_header_or_pair(any_model, tmp_path):
    def predict_users(text, **columns):
        (tmp_path / "pairs.csv").write_text(text)
        return any_model.predict(tmp_path / "pairs.csv", **columns).user.tolist()

    assert predict_users("new,i0\n7,123\n") == ["new", "7"]
    assert predict_users("title,member\ni0,NA\n", user="member", item="title") == ["NA"]
    with pytest.raises(distmc.DistmcError, match="a header or a pair"):
        predict_users("who,what\nNA,i0\n")


def test_model_loads_from_chained_url(any_run, any_model, splits, tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "zip", any_run, "model")
    loaded = load_trusted(f"zip://model::{archive}")
    assert loaded.predict(splits[2]).equals(any_model.predict(splits[2]))


def test_empty_pairs_return_no_rows(model, splits):
    assert len(model.predict(splits[2][:0])) == 0


def test_save_and_load_through_fsspec(model, splits, tmp_path):
    uri = f"memory://{tmp_path.name}/model"
    model.save(uri)
    assert load_trusted(uri).predict(splits[2]).equals(model.predict(splits[2]))
    with pytest.raises(distmc.DistmcError, match="already contains a model"):
        model.save(uri)


@pytest.mark.parametrize("stem", ["weights", "users", "by_item", "manifest"])
def test_truncated_file_is_named_in_error(any_model, stem, tmp_path):
    any_model.save(tmp_path)
    (file,) = tmp_path.glob(f"{stem}.*")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(distmc.DistmcError, match=f"{file.name} is missing or corrupt"):
        load_trusted(tmp_path)


def test_modified_manifest_is_detected(any_model, tmp_path):
    any_model.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"mean": ', '"mean": 1'))
    with pytest.raises(distmc.DistmcError, match=r"manifest\.json is missing or corrupt"):
        load_trusted(tmp_path)


def read_sheet(path):
    sheet = openpyxl.load_workbook(path).active
    assert {cell.data_type for cell in sheet["A"]} == {"s"}
    header, *rows = sheet.values
    return pd.DataFrame(rows, columns=header)


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("csv", lambda path: pd.read_csv(path, dtype={"user": str}, keep_default_na=False)),
        ("parquet", pd.read_parquet),
        ("jsonl", lambda path: pd.read_json(path, lines=True, dtype=False)),
        ("xlsx", read_sheet),
    ],
)
def test_each_output_format_keeps_ids_as_text(any_run, any_model, suffix, read, tmp_path):
    pairs = pd.DataFrame({"user": [*EDGE_CASE_IDS.values(), "{=A1}"], "item": "i0"})
    out = tmp_path / f"out.{suffix}"
    distmc.predict(any_run, pairs, out=out, quiet=True, **TRUSTED)
    actual = read(out)
    escaped = {"=1+1": "'=1+1"} if suffix == "csv" else {}
    assert actual.user.tolist() == pairs.user.replace(escaped).tolist()
    assert actual.known.tolist() == [True] * len(EDGE_CASE_IDS) + [False]
    np.testing.assert_allclose(actual.prediction, any_model.predict(pairs).prediction)
    distmc.recommend(any_run, pairs.user, top=1, out=out, quiet=True, **TRUSTED)
    expected = any_model.recommend(pairs.user, top=1).replace({"user": escaped})
    pd.testing.assert_frame_equal(read(out), expected, check_dtype=False)
