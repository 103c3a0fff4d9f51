"""Test user-by-item matrices and the Netflix Prize format."""

import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import distmc
from tests.io.reading import (
    generate_ratings,
    read_rows,
    read_triples,
    save_csv,
    save_file,
    to_triples,
)
from tests.io.test_formats import build_workbook, to_cells


def pivot_ratings(ratings):
    return ratings.pivot(index="user_id", columns="item_id", values="rating")


def save_parquet(directory, frame):
    frame.rename(columns=str).to_parquet(directory / "r.parquet")
    return directory / "r.parquet"


MATRICES = {
    "csv": lambda directory, frame: save_csv(directory, frame, index=True),
    "transposed": lambda directory, frame: save_csv(directory, frame.T, index=True),
    "unnamed index": lambda directory, frame: save_csv(
        directory, frame, index=True, index_label=""
    ),
    "from R": lambda directory, frame: save_csv(
        directory, frame, index=True, na_rep="NA", sep="\t"
    ),
    "workbook": lambda directory, frame: save_file(
        directory, build_workbook(A=to_cells(frame.reset_index().astype(object).fillna("")))
    ),
    "parquet": save_parquet,
    "pandas": lambda _, frame: frame,
    "pandas, unnamed index": lambda _, frame: frame.rename_axis(None),
    "pandas, two header levels": lambda _, frame: pd.concat({"rating": frame}, axis=1),
    "polars": lambda _, frame: pl.from_pandas(frame.rename(columns=str).reset_index()),
}


@pytest.mark.parametrize("item_count", [3, 4, 40])
@pytest.mark.parametrize("matrix_format", MATRICES)
def test_matrix_yields_nonempty_cells(matrix_format, item_count, tmp_path):
    ratings = generate_ratings(30, item_count, 20 * item_count)
    assert read_triples(MATRICES[matrix_format](tmp_path, pivot_ratings(ratings))) == to_triples(
        ratings
    )


def test_wide_matrix_accepts_item_titles_matching_role_names(tmp_path):
    ratings = generate_ratings(30, 40, 600)
    titles = {101: "Game", 102: "Score", 103: "Time"}
    ratings["item_id"] = [titles.get(item, f"Film, {item}") for item in ratings.item_id]
    path = save_csv(tmp_path, pivot_ratings(ratings), index=True)
    assert read_triples(path) == to_triples(ratings)
    assert distmc.inspect(path)["format"].startswith("user-by-item matrix")


def test_item_option_transposes_unlabelled_matrix(tmp_path):
    ratings = generate_ratings()
    path = save_csv(tmp_path, pivot_ratings(ratings).T, index=True, index_label="")
    assert read_triples(path, item=1) == to_triples(ratings)


def test_zero_filled_matrix_requires_unrated_option(tmp_path):
    ratings = generate_ratings()
    path = save_csv(tmp_path, pivot_ratings(ratings).fillna(0), index=True)
    with pytest.raises(distmc.DistmcError, match="pass --unrated 0 if"):
        read_rows(path)
    assert read_triples(path, unrated=0) == to_triples(ratings)
    assert len(read_rows(path, unrated="none")) == 30 * 20


def test_invalid_matrix_cell_error_reports_line_number(tmp_path):
    with pytest.raises(distmc.DistmcError, match='line 3: the rating "good"'):
        read_rows(save_file(tmp_path, "user,7,8,9\na,1,,2\nb,,good,\n"))


@pytest.mark.parametrize("format", [sparse.coo_matrix, sparse.csr_array, sparse.lil_matrix])
def test_sparse_matrix_yields_stored_entries(format):
    ratings = generate_ratings()
    matrix = sparse.coo_array((ratings.rating, (ratings.user_id, ratings.item_id)))
    assert read_triples(format(matrix)) == to_triples(ratings)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_netflix_format_is_read_from_single_or_per_item_files(line_end, tmp_path):
    ratings = generate_ratings().assign(date="2005-06-20")
    blocks = {
        item: f"{item}:{line_end}"
        + rows.drop(columns="item_id").to_csv(index=False, header=False, lineterminator=line_end)
        for item, rows in ratings.groupby("item_id")
    }
    (directory := tmp_path / "training_set").mkdir()
    for item, block in blocks.items():
        save_file(directory, block, f"mv_{item:07}.txt")
    expected = [(*triple, pd.Timestamp("2005-06-20").timestamp()) for triple in to_triples(ratings)]
    assert sorted(read_rows(directory)) == expected
    assert sorted(read_rows(save_file(tmp_path, "".join(blocks.values())))) == expected


def test_netflix_pairs_are_read_and_errors_report_line_number(tmp_path):
    pairs = read_rows(
        save_file(tmp_path, "1:\n30,1970-01-02\n2:\n31,1970-01-03\n"), ("user", "item", "time")
    )
    assert pairs == [("30", "1", None, 86400), ("31", "2", None, 2 * 86400)]
    assert [row[:2] for row in read_rows(save_file(tmp_path, "1:\n30\n"), ("user", "item"))] == [
        ("30", "1")
    ]
    with pytest.raises(distmc.DistmcError, match='line 4: the rating "x"'):
        read_rows(save_file(tmp_path, "1:\n30,4,2005-01-01\n2:\n31,x,2005-01-01\n"))


def test_pivot_table_margins_are_skipped(tmp_path):
    ratings = generate_ratings()
    table = ratings.pivot_table("rating", "user_id", "item_id", margins=True)
    for data in (table, save_csv(tmp_path, table, index=True)):
        assert read_triples(data) == to_triples(ratings)


def test_matrix_orientation_is_inferred_from_headers(tmp_path):
    path = save_file(tmp_path, "item_id,7,8\nuser_id,,\na,1,\nb,,2\n")
    assert read_triples(path) == [("a", "7", 1), ("b", "8", 2)]
    path = save_file(tmp_path, ",user_1,user_2\nJaws,1,\nUp,,2\n")
    assert read_triples(path) == [("user_1", "Jaws", 1), ("user_2", "Up", 2)]


def test_long_table_with_unknown_headers_is_not_detected_as_matrix():
    frame = generate_ratings().set_axis([*"abc"], axis=1).assign(b=lambda frame: frame.b - 100)
    frame["c"] = frame.c.mask(frame.index < 4)
    with pytest.raises(distmc.DistmcError, match="cannot infer the user column"):
        read_rows(frame)


def test_explicit_zeros_in_sparse_matrix_are_rejected():
    with pytest.raises(distmc.DistmcError, match="eliminate_zeros"):
        read_rows(sparse.csr_array([[1, 0], [0, 2]]).tobsr((2, 2)))
