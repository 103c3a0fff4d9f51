"""Test float-formatted ids, NULL markers and "not rated" sentinels."""

import csv

import numpy as np
import pytest

import distmc
from tests.io.reading import generate_ratings, read_triples, save_csv, save_file, to_triples

RATINGS = generate_ratings()


def test_integer_and_float_formatted_ids_are_merged(tmp_path):
    appended = RATINGS[150:].astype(float).to_csv(index=False, header=False)
    path = save_file(tmp_path, RATINGS[:150].to_csv(index=False) + appended)
    assert read_triples(path) == to_triples(RATINGS)


@pytest.mark.parametrize(
    ("format", "factor"), [("%.18e", 1), ("%.18e", 98765), ("%e", 1), ("%f", 1)]
)
def test_numpy_float_ids_are_restored_to_integers(format, factor, tmp_path):
    ratings = RATINGS.assign(item_id=RATINGS.item_id * factor)
    np.savetxt(tmp_path / "r.txt", ratings, format)
    assert read_triples(tmp_path / "r.txt") == to_triples(ratings)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ("99999 1e+05", "100000 99999"),
        ("7 7.00000000e+00 1.2345601E7 12345601", "12345601 7"),
        ("7 7.0 guest", "7 guest"),
        ("1.0 1.1 1.10 1", "1 1.0 1.1 1.10"),
        ("007.0 7", "007.0 7"),
    ],
)
def test_only_integral_float_ids_are_converted(ids, expected, tmp_path):
    rows = "".join(f"{user},x,3\n" for user in ids.split())
    triples = read_triples(save_file(tmp_path, f"user,item,rating\n{rows}"))
    assert [user for user, _, _ in triples] == expected.split()


@pytest.mark.parametrize("user", ["1.23457e+06", "1.234568e+08", "1.234567890123456789e+18"])
def test_rounded_float_id_is_rejected(user, tmp_path):
    with pytest.raises(distmc.DistmcError, match=r"line 2: .* was rounded"):
        read_triples(save_file(tmp_path, f"user,item,rating\n{user},x,3\n"))


@pytest.mark.parametrize(
    ("marker", "column"),
    [*((r"\N", column) for column in RATINGS), ("NULL", "user_id"), ("NA", "item_id")],
)
def test_null_marker_counts_row_as_incomplete(marker, column, tmp_path):
    frame = RATINGS.astype(str)
    frame.loc[:29, column] = marker
    path = save_csv(tmp_path, frame, sep="\t")
    assert read_triples(path) == to_triples(RATINGS[30:])
    assert distmc.inspect(path)["incomplete"] == 30


def test_null_marker_is_parsed_with_backslash_escapes(tmp_path):
    rows = 'user,item,rating,text\n"a","x",4,"say \\"hi\\", ok"\n\\N,"x",2,""\n"N","x",1,\\N\n'
    assert read_triples(save_file(tmp_path, rows)) == [("N", "x", 1), ("a", "x", 4)]


def test_na_is_preserved_among_non_integer_ids(tmp_path):
    frame = RATINGS.assign(user_id=("u" + RATINGS.user_id.astype(str)).replace("u1", "NA"))
    assert read_triples(save_csv(tmp_path, frame, quoting=csv.QUOTE_ALL)) == to_triples(frame)


@pytest.mark.parametrize(("sentinel", "row_count"), [(-1, 60), (99, 200), (-999, 3), ("NA", 10)])
def test_undeclared_sentinel_rating_raises_error(sentinel, row_count, tmp_path):
    frame = RATINGS.astype(object)
    frame.loc[: row_count - 1, "rating"] = sentinel
    path = save_csv(tmp_path, frame)
    with pytest.raises(distmc.DistmcError, match=f"line 2: the rating .?{sentinel}.*--unrated"):
        distmc.prepare(path, out=tmp_path / "run", config="biases", quiet=True)
    for unrated in (sentinel, [sentinel, 77], f"77, {sentinel}"):
        assert read_triples(path, unrated=unrated) == to_triples(RATINGS[row_count:])
    assert distmc.inspect(frame, unrated=sentinel)["incomplete"] == row_count
