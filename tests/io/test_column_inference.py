"""Test column inference from names and values."""

import numpy as np
import pandas as pd
import pytest

import distmc
from tests.io.reading import (
    generate_ratings,
    read_rows,
    read_triples,
    save_csv,
    save_file,
    to_triples,
)

RATINGS = generate_ratings()
DATES = pd.Series(pd.date_range("2023-01-13", periods=len(RATINGS), freq="31h"))


def compute_mean(key, ratings=RATINGS):
    return ratings.groupby(key).rating.transform("mean").round(4)


def get_columns(data, **read_options):
    return distmc.inspect(data, **read_options)["columns"]


@pytest.mark.parametrize("key", ["item_id", "user_id"])
@pytest.mark.parametrize(
    ("actual", "average"),
    [
        ("rating_user", "rating"),
        ("rating_y", "rating_x"),
        ("reviewer_rating", "movie_rating"),
        ("stars", "rating"),
    ],
)
def test_joined_average_column_is_not_selected_as_rating(key, actual, average, tmp_path):
    frame = RATINGS[["user_id", "item_id"]].assign(**{average: compute_mean(key)})
    path = save_csv(tmp_path, frame.assign(**{actual: RATINGS.rating}))
    assert read_triples(path) == to_triples(RATINGS)
    assert distmc.inspect(path)["ignored"] == [average]


def test_average_column_is_detected_when_sorted_by_item(tmp_path):
    ratings = generate_ratings(40_000, 3, 100_000).sort_values("item_id")
    joined = ratings.assign(rating_user=ratings.rating, rating=compute_mean("item_id", ratings))
    assert get_columns(save_csv(tmp_path, joined))["rating"] == "rating_user"


def test_average_column_is_detected_when_first_file_has_one_row(tmp_path):
    joined = RATINGS.assign(rating_user=RATINGS.rating, rating=compute_mean("item_id"))
    save_csv(tmp_path, joined[:1], "a.csv")
    save_csv(tmp_path, joined[1:], "b.csv")
    assert read_triples(tmp_path) == to_triples(RATINGS)


def test_sorted_ratings_are_not_detected_as_average(tmp_path):
    ratings = generate_ratings(1000, 200, 100_000).sort_values("rating")
    assert get_columns(save_csv(tmp_path, ratings.assign(food_rating=1)))["rating"] == "rating"


def test_average_column_requires_explicit_rating_option(tmp_path):
    path = save_csv(tmp_path, RATINGS.assign(rating=compute_mean("item_id")))
    with pytest.raises(distmc.DistmcError, match=r"constant per item.*pass --rating"):
        read_rows(path)
    assert len(read_rows(path, rating="rating")) == len(RATINGS)


@pytest.mark.parametrize(("coarse", "fine"), [("artist", "title"), ("restaurant", "dish")])
def test_ambiguous_item_column_raises_error(coarse, fine, tmp_path):
    frame = RATINGS.rename(columns={"item_id": fine}).assign(**{coarse: RATINGS.item_id % 4})
    path = save_csv(tmp_path, frame)
    with pytest.raises(distmc.DistmcError, match=f"is {coarse} or {fine}, .* pass --item"):
        read_rows(path)
    assert read_triples(path, item=fine) == to_triples(RATINGS)
    assert distmc.inspect(path, item=coarse)["items"] == 4


def test_ambiguous_user_column_raises_error(tmp_path):
    frame = RATINGS.rename(columns={"user_id": "username"}).assign(client=RATINGS.user_id % 3)
    with pytest.raises(distmc.DistmcError, match=r"is client or username, .* pass --user"):
        read_rows(save_csv(tmp_path, frame))


def test_duplicate_pairs_with_metadata_columns_are_accepted(tmp_path):
    frame = pd.concat([RATINGS, RATINGS[:100]], ignore_index=True)
    frame = frame.assign(title="Film " + frame.item_id.astype(str), review=frame.index)
    summary = distmc.inspect(save_csv(tmp_path, frame.assign(verified=frame.index % 7 < 3)))
    assert (summary["columns"]["item"], summary["duplicates"]) == ("item_id", 100)


@pytest.mark.parametrize("count", ["members", "listeners", "items", "games"])
def test_count_column_is_not_selected_as_id(count, tmp_path):
    path = save_file(tmp_path, f"user_id,anime_id,rating,{count}\n1,10,8,5400\n2,10,9,5400\n")
    assert get_columns(path) == {"user": "user_id", "item": "anime_id", "rating": "rating"}


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("creationDate", DATES.dt.strftime("%Y-%m-%dT%H:%M:%SZ")),
        ("InvoiceDate", DATES.dt.strftime("%-m/%-d/%Y %-H:%M")),
        ("watched_at", DATES.dt.strftime("%b %-d, %Y %I:%M %p")),
        ("tstamp", DATES.dt.as_unit("s").astype(int)),
        ("created", DATES.dt.as_unit("ms").astype(int)),
        ("rated", (DATES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)),
        ("wann", DATES),
    ],
)
def test_time_column_is_inferred_from_values(name, times, tmp_path):
    frame = RATINGS.assign(price=9.5, order_no=1_500_000_000 + RATINGS.index, **{name: times})
    for data in (frame, save_csv(tmp_path, frame)):
        assert [row[3] for row in read_rows(data)] == [date.timestamp() for date in DATES]


def test_inferred_time_column_orders_duplicates(tmp_path):
    rows = "user,item,rating,seen\nann,x,5,2024-06-01\nann,x,1,2023-01-01\n"
    assert read_triples(save_file(tmp_path, rows)) == [("ann", "x", 5)]


@pytest.mark.parametrize("key", ["item_id", "user_id"])
def test_date_constant_per_item_or_user_is_not_selected_as_time(key, tmp_path):
    frame = RATINGS.assign(since=DATES[RATINGS[key]].to_numpy())
    assert "time" not in get_columns(save_csv(tmp_path, frame))
    assert get_columns(save_csv(tmp_path, frame.assign(seen=DATES)))["time"] == "seen"


def test_ambiguous_time_column_raises_error(tmp_path):
    path = save_csv(tmp_path, RATINGS.assign(started=DATES, finished=DATES[::-1].to_numpy()))
    with pytest.raises(distmc.DistmcError, match=r"pass --time.*, or none"):
        read_rows(path)
    assert "time" not in get_columns(path, time="none")


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timezone_aware_timestamps_are_read_in_all_units(unit, tmp_path):
    zoned = DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata").dt.as_unit(unit)
    (frame := RATINGS.assign(time=zoned)).to_parquet(tmp_path / "r.parquet")
    for data in (frame, tmp_path / "r.parquet"):
        assert [row[3] for row in read_rows(data)] == [date.timestamp() for date in DATES]


def test_unused_frame_columns_accept_any_dtype():
    numbers = np.arange(len(RATINGS))
    objects = [{}, [{}], {1: 2}, {3}, object(), np.ones((2, 2)), pd.DateOffset(1), "\ud83d"]
    frame = RATINGS.assign(
        **{
            f"object_{i}": pd.Series([value] * len(RATINGS), dtype=object)
            for i, value in enumerate(objects)
        },
        binned=pd.cut(numbers, 3),
        period=pd.period_range("2020", periods=len(RATINGS), freq="M"),
        duration=pd.to_timedelta(numbers),
        complex=numbers * 1j,
        long=numbers.astype(np.longdouble),
        sparse=pd.arrays.SparseArray(numbers),
    )
    assert read_triples(frame) == to_triples(RATINGS)


def test_sparse_fine_grained_item_column_raises_ambiguity_error(tmp_path):
    ratings = generate_ratings(300, 20_000, 20_000)
    frame = ratings.rename(columns={"item_id": "name"}).assign(artist=ratings.item_id % 40)
    with pytest.raises(distmc.DistmcError, match="is artist or name"):
        read_rows(save_csv(tmp_path, frame))


@pytest.mark.parametrize("name", ["title", "session_id"])
def test_unique_column_is_not_an_id_candidate(name):
    frame = pd.concat([RATINGS, RATINGS[:200]], ignore_index=True)
    assert distmc.inspect(frame.assign(**{name: frame.index}))["duplicates"] == 200


def test_time_column_name_is_validated_against_values():
    signup = DATES[RATINGS.user_id].to_numpy()
    assert get_columns(RATINGS.assign(created_at=signup, tstamp=DATES))["time"] == "tstamp"
    with pytest.raises(distmc.DistmcError, match="pass --time"):
        read_rows(RATINGS.assign(time=RATINGS.index % 97, created=DATES))


def test_large_integers_require_time_keyword_in_column_name():
    assert "time" not in get_columns(RATINGS.assign(invoice=1_000_000_000 + RATINGS.index))
    assert get_columns(RATINGS.assign(published_at=DATES))["time"] == "published_at"


def test_nested_dict_and_mixed_type_column_are_read():
    assert read_triples(RATINGS.to_dict()) == to_triples(RATINGS)
    frame = pd.DataFrame({"user": ["a", 7, pd.NA], "item": 1, "rating": 2})
    assert read_triples(frame) == [("7", "1", 2), ("a", "1", 2)]


def test_headerless_null_fourth_column_is_ignored(tmp_path):
    assert read_rows(save_file(tmp_path, "1,2,3,\\N\n")) == [("1", "2", 3, None)]


def test_constant_integers_are_accepted_only_as_the_sole_column_named_rating():
    frame = RATINGS.assign(rating=RATINGS.item_id % 5)
    assert read_triples(frame) == to_triples(frame)
    for joined in (frame.rename(columns={"rating": "stars"}), frame.assign(city="Oslo")):
        with pytest.raises(distmc.DistmcError, match="constant per item"):
            read_triples(joined)
