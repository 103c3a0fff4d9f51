import pandas as pd
import pytest

import distmc
from distmc.io.column_inference import ROLES
from tests.io.reading import read_rows, save_file

TIMESTAMPS = pd.to_datetime(["2021-05-02 15:04:05", "2020-12-31 00:30:00", "1999-09-13 12:00:59"])


def read_times(directory, cells, **read_options):
    lines = "".join(f'u,{index},1,"{cell}"\n' for index, cell in enumerate(cells))
    return [
        row[3]
        for row in read_rows(save_file(directory, f"{','.join(ROLES)}\n{lines}"), **read_options)
    ]


def to_seconds(timestamps):
    return [timestamp.timestamp() for timestamp in timestamps]


@pytest.mark.parametrize(
    ("date_format", "precision"),
    [
        *((f"{date} %H:%M:%S", "s") for date in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%d.%m.%y")),
        ("%Y-%m-%dT%H:%M:%S.000Z", "s"),
        ("%Y-%m-%d %H:%M:%S UTC", "s"),
        ("%Y-%m-%d %H:%M:%S.%f+00", "s"),
        ("%Y-%m-%dT%H:%M:%S.%f000+00:00", "s"),
        ("%Y%m%dT%H%M%SZ", "s"),
        ("%Y-%m-%d %H:%M:%S +0000 UTC", "s"),
        ("%Y-%m-%d %H:%M:%S,000", "s"),
        *((date, "D") for date in ("%Y-%m-%dZ", "%Y-%m-%d+00:00", "%d%b%Y")),
        ("%Y-%m-%d %I:%M %p", "min"),
        ("%-m/%-d/%Y %-I:%M:%S %p", "s"),
        ("%-m/%-d/%y %-H:%M", "min"),
        ("%a %b %d %H:%M:%S +0000 %Y", "s"),
        ("%a, %d %b %Y %H:%M:%S GMT", "s"),
        ("%A, %B %-d, %Y at %-I:%M%p", "min"),
        ("%Y%m%d%H%M%S", "s"),
        *((date, "D") for date in ("%Y%m%d", "%Y.%m.%d", "%y/%m/%d", "%d-%b-%y", "%m %-d, %Y")),
        *((date, "D") for date in ("%-d %B %Y", "%b %-dth, %Y", "%d-%m-%Y", "%Y年%-m月%-d日")),
    ],
)
def test_common_date_formats_are_parsed(date_format, precision, tmp_path):
    assert read_times(tmp_path, TIMESTAMPS.strftime(date_format)) == to_seconds(
        TIMESTAMPS.floor(precision)
    )


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_epoch_unit_is_inferred_from_magnitude(unit, tmp_path):
    assert read_times(tmp_path, [int(s) * unit for s in to_seconds(TIMESTAMPS)]) == to_seconds(
        TIMESTAMPS
    )


def test_time_zones_serial_dates_counters_and_mixed_formats_are_parsed(tmp_path):
    zoned = ["2021-05-02T17:04:05+02:00", "Thu Dec 30 17:30:00 -0700 2020", "1999-09-13 12:00:59"]
    assert read_times(tmp_path, zoned) == to_seconds(TIMESTAMPS)
    zoned = ["2021-05-02 20:34:05+05:30", "12/30/2020 4:30 PM PST", "1999-09-13T08:30:59-0330"]
    assert read_times(tmp_path, zoned) == to_seconds(TIMESTAMPS)
    assert read_times(tmp_path, [44318.5, 25569]) == [1_619_956_800, 0]
    assert read_times(tmp_path, [1, 44318]) == [1, 44318]
    mixed = ["1619967845", "NULL", "", "31/12/2020 00:30", "2.1.2020"]
    assert read_times(tmp_path, mixed) == [1_619_967_845, None, None, 1_609_374_600, 1_577_923_200]


def test_date_and_time_of_day_columns_are_combined(tmp_path):
    path = save_file(tmp_path, "user,item,rating,Time,Date\nu,x,1,15:04:05,2021-05-02\n")
    assert read_rows(path)[0][3] == to_seconds(TIMESTAMPS)[0]


def test_ambiguous_or_inconsistent_date_order_raises_error(tmp_path):
    with pytest.raises(distmc.DistmcError, match=r"line 3: pass --dates day-first.*01/02/2024"):
        read_times(tmp_path, ["01/01/2024", "01/02/2024"])
    with pytest.raises(distmc.DistmcError, match="--dates day-first or --dates year-first"):
        read_times(tmp_path, ["24-03-15", "23-04-20"])
    for order, date in (("day-first", "2024-02-01"), ("month-first", "2024-01-02")):
        assert read_times(tmp_path, ["01/02/2024"], dates=order) == [pd.Timestamp(date).timestamp()]
    with pytest.raises(distmc.DistmcError, match=r"line 2 has.*line 3 has.*inconsistent"):
        read_times(tmp_path, ["13/01/2024", "01/13/2024"])


def test_date_order_is_inferred_across_files(tmp_path):
    save_file(tmp_path, "".join(f"u,{n},1,01/02/2024\n" for n in range(3000)), "a.csv")
    save_file(tmp_path, "v,x,1,13/02/2024\n", "b.csv")
    assert read_rows(tmp_path)[0][3] == pd.Timestamp("2024-02-01").timestamp()


@pytest.mark.parametrize(
    "cell", ["soon", "31/02/2024", "2024-13-01", "12:30", "inf", "1%d", "2024-06-01 10:00 BST"]
)
def test_invalid_timestamp_error_reports_line_number(cell, tmp_path):
    with pytest.raises(distmc.DistmcError, match=f'line 3: the time "{cell}".*--time none'):
        read_times(tmp_path, ["13/01/2024", cell])
