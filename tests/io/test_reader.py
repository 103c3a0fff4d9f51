"""Test row filtering, column selection, error messages and input limits."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distmc
from distmc.io import duplicates, limits
from distmc.io.outliers import find_rating_range
from tests.io.reading import read_rows, save_file
from tests.io.test_formats import FILES, build_workbook, build_zip

HEADER = "user,item,rating\n"
RECORD = '{"user": "a", "item": "x", "rating": 1}'
RATING_ROWS = "".join(f"u{n % 20},i{n // 20},{1 + n * n // 7 % 5}\n" for n in range(400))


@pytest.mark.parametrize("chunk_size", [duplicates.HASHES_PER_CHUNK, 2])
def test_duplicates_keep_latest_rating_and_incomplete_rows_are_counted(
    chunk_size, tmp_path, monkeypatch
):
    monkeypatch.setattr(duplicates, "HASHES_PER_CHUNK", chunk_size)
    rows = "a,x,1,9\na,x,2,5\nb,x,3,\nb,x,4,\n,x,5,1\nc,x, ,1\n,,,\n"
    path = save_file(tmp_path, f"user,item,rating,time\n{rows}")
    assert read_rows(path) == [("a", "x", 1.0, 9.0), ("b", "x", 4.0, None)]
    summary = distmc.inspect(path)
    assert (summary["duplicates"], summary["incomplete"], summary["mean"]) == (2, 2, 2.5)


def test_inspect_reports_format_columns_and_statistics(tmp_path):
    rows = "José;x;1;2020-01-01;\nJosé;y;4,5;2021-06-30;\nb;x;4,5;;ok\n"
    path = save_file(tmp_path, f"Export\nUser;Movie;Score;Date;Note\n{rows}".encode("cp1252"))
    summary, degrees = distmc.inspect(path), {"min": 1, "median": 1, "mean": 1.5, "max": 2}
    assert summary == {
        "files": 1,
        "format": "text separated by semicolons",
        "encoding": "cp1252",
        "columns": {"user": "User", "item": "Movie", "rating": "Score", "time": "Date"},
        "ignored": ["Note"],
        **{"ratings": 3, "users": 2, "items": 2, "duplicates": 0, "incomplete": 0},
        **{"mean": pytest.approx(10 / 3), "levels": [1, 4.5], "histogram": [1, 2]},
        "degrees": {"user": degrees, "item": degrees},
        "time": {"ratings": 2, "first": "2020-01-01T00:00:00Z", "last": "2021-06-30T00:00:00Z"},
        "remarks": [
            f"{path}: skipped 1 line above the table",
            f"{path}: read as cp1252; override with --encoding",
        ],
    }


def test_columns_are_selected_by_name_or_index(tmp_path):
    path = save_file(tmp_path, "what,Who,mark,date\nx,a,3,soon\n")
    assert read_rows(path, user="who", item=1, rating="mark", time="none") == [
        ("a", "x", 3.0, None)
    ]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("Id,ProductId,UserId,ProfileName,Helpful,Score,Time", "UserId ProductId Score Time"),
        ("review_id,user_id,business_id,stars,useful,date", "user_id business_id stars date"),
        ("rating,title,asin,parent_asin,user_id,timestamp", "user_id asin rating timestamp"),
        ("userID,placeID,rating,food_rating,service_rating", "userID placeID rating"),
        ("user,user_id,movie,movieId,avg_rating,my_rating", "user_id movieId my_rating"),
        (
            "reviewerID,asin,overall,reviewTime,unixReviewTime",
            "reviewerID asin overall unixReviewTime",
        ),
    ],
)
def test_highest_priority_column_name_is_selected(header, columns, tmp_path):
    path = save_file(tmp_path, f"{header}\n{','.join('1' for _ in header.split(','))}\n")
    assert list(distmc.inspect(path)["columns"].values()) == columns.split()


@pytest.mark.parametrize(
    ("content", "roles", "rows"),
    [
        ("1,2\n3,4\n", "user item time", [("1", "2", None, None), ("3", "4", None, None)]),
        ("1,2,5\n", "user item time", [("1", "2", None, None)]),
        ("1,2,1600000000\n", "user item time", [("1", "2", None, 1.6e9)]),
        ("item,user\n,\n2,\n", "user item", [(None, "2", None, None)]),
        ("Ann Lee\n007\n", "user", [("Ann Lee", None, None, None), ("007", None, None, None)]),
        ("userId\n\n7\n", "user", [("7", None, None, None)]),
        ("movieId,title\n7,Up\n", "item", [(None, "7", None, None)]),
        ('["a", 7]', "user", [("a", None, None, None), ("7", None, None, None)]),
    ],
)
def test_pairs_and_id_lists_are_read(content, roles, rows, tmp_path):
    assert read_rows(save_file(tmp_path, content), tuple(roles.split())) == rows


INVALID_FILES = {
    "r.csv: the file is empty": "",
    "r.csv contains no ratings$": HEADER,
    "all 1 rows have an empty id or rating": f"{HEADER}a,x,\n",
    'line 2: the rating "\uff13" is not a number': f"{HEADER}a,x,\uff13\nb,x,1\n",
    'line 3: the rating "good" is not a number': f"{HEADER}a,x,1\nb,x,good\n",
    'line 7: the rating "NaN"': f'Title\n{HEADER}\n"a\nb",x,1\n,,\nb,x,NaN\n',
    'line 2: the rating "inf"': f"{HEADER}a,x,inf\n",
    'line 2: the rating "1,200" may have a decimal comma or': f'{HEADER}a,x,"1,200"\nb,x,7\n',
    'line 3: the rating "five"': f"{RECORD}\n\n{RECORD.replace('1', json.dumps('five'))}\n",
    'row 4: the rating "#N/A"': build_workbook(
        A=[[], HEADER.split(","), ["a", "x", 1], ["b", "x", "#N/A"]]
    ),
    'row 2: the rating "x"': pd.DataFrame(
        {"user": 1, "item": 2, "rating": ["1", "x"]}
    ).to_parquet(),
    "line 3: expected at least 3 columns, found 2": f"{HEADER}a,x,1\nb,x\nc,x,2\n",
    "line 2: expected 3 columns, found 4": f"{HEADER}a,x,4,5\nb,x,1\nc,x,2\n",
    'line 2: the user "1.23457E.19" was rounded': f"{HEADER}1.23457E+19,x,1\n",
    "row 2: the item .* was rounded": build_workbook(A=[HEADER.split(","), ["a", 10**15 + 1, 1]]),
    # Truncated or malformed files
    "line 3: the file is truncated within a row, at b,x": f"{HEADER}a,x,1\nb,x",
    'line 3: the file is truncated.* "Not b': 'user,item,rating,text\na,x,1,"Ok"\nb,x,2, "Not b',
    'line 2: the file is truncated within the time "16000"': "1,2,3,1600000000\n2,2,3,16000",
    "line 2: truncated JSON$": f'{RECORD}\n{{"user": "b", "it',
    "line 3: truncated JSON$": f"[\n{RECORD},\n",
    "line 2: unterminated or invalid quote": 'user,item,rating,text\nb,x,2,"First line\n',
    "missing tar end-of-archive block": gzip.decompress(FILES["packed.tar.gz"])[:1100],
    "line 2: expected an object": f"{RECORD}\n[{RECORD}]\n",
    "row 1: the user .* was rounded": pd.DataFrame(
        {"user": [123456789], "item": 1, "rating": 1}, dtype="float32"
    ).to_parquet(),
    "pass --item": "podcast_id,title,content,rating,user\np,Great,Very,4,a\n",
    "line 3: invalid JSON": f"{RECORD}\n\n{RECORD[:-1]},}}\n",
    "line 1: invalid JSON": f"// exported\n{RECORD}\n{RECORD}\n",
    "line 2: invalid JSON": f"{RECORD}\n{{oops, and more of it}}\n{RECORD}\n",
    "r.csv is truncated or corrupt: .*magic bytes": FILES["table.parquet"][:-9],
    "r.csv: .*Arrow": FILES["table.feather"][:-9],
    "truncated or corrupt .*end-of-stream": FILES["packed.csv.gz"][:-5],
    "truncated or corrupt .*Truncated": FILES["packed.zst"][:-5],
    "truncated or corrupt .*not a zip": FILES["book.xlsx"][:-50],
    # Columns
    r"pass --user.*\n  who \| item \| rating\n  a \| x \| 1": "who,item,rating\na,x,1\n",
    "pass --rating": "user,item,rating,score\na,x,1,2\n",
    "pass --user.*\n  a . b . c\n": "a,b,c\n1,2,3\n",
    "pass --user.*\n  1 . 2 . 7 . 5\n": "1,2,7,5\n1,3,7,4\n",
    "pass --user.*\n  1 . 2 . 1600000000 . 5": "1,2,1600000000,5\n",
    "column 3 has 200 distinct integers": "".join(f"7,5,{n}\n" for n in range(200)),
    "has no rating column: .* not only clicks": "user,item,timestamp\na,x,1600000000\n",
    "has no rating column": "1,2,1600000000\n",
    # Non-tabular files
    "unknown format: expected text": bytes(range(256)) * 20,
    "HTML or XML": "<!DOCTYPE html><title>404</title>",
    "part of a lake table": build_zip(**{"t/_delta_log/0.json": "{}", "t/part.csv": HEADER}),
    "contains no files": build_zip(README="Hello"),
    # Limits
    "line 2: the user .* exceeds the limit of 1,024 bytes": f"{HEADER}{'a' * 1025},x,1\n",
    "nested too deeply": f"{RECORD}\n" + "[" * 100_000,
    "exceeds the limit of 3 nested archives": build_zip(
        a=build_zip(b=build_zip(c=build_zip(d=HEADER)))
    ),
    "exceeds the limit of 16,384 columns": "1," * 20_000,
    "ending at XFD10000 exceeds the limit": build_workbook(
        A=[[1], *[[]] * 9998, [None] * 16383 + [1]]
    ),
}


@pytest.mark.parametrize("pattern", INVALID_FILES)
def test_invalid_file_raises_expected_error(pattern, tmp_path):
    with pytest.raises(distmc.DistmcError, match=pattern):
        read_rows(save_file(tmp_path, INVALID_FILES[pattern]))


def test_error_reports_file_and_line_in_multi_file_source(tmp_path):
    save_file(tmp_path, HEADER + RATING_ROWS * 1000 + " \n", "a.csv")  # forces the `csv` fallback
    save_file(tmp_path, f"{HEADER}a,x,1\nb,x,?\n", "b.csv")
    with pytest.raises(distmc.DistmcError, match=r'b\.csv: line 3: the rating "\?"'):
        read_rows(tmp_path)


def test_invalid_byte_is_rejected_only_in_selected_column(tmp_path):
    start = "user,item,rating,text\n" + "".join(
        f"{chr(0x4E00 + n)},x,1,café\n" for n in range(20_000)
    )
    assert len(read_rows(save_file(tmp_path, start.encode() + b"a,x,2,caf\xc3\n"))) == 20_001
    with pytest.raises(distmc.DistmcError, match="line 20002: invalid byte sequence"):
        read_rows(save_file(tmp_path, start.encode() + b"\xe9,x,2,\n"))


@pytest.mark.parametrize("start", [HEADER + RATING_ROWS * 50, f"{RECORD}\n" * 1500 + '{"user": "'])
def test_oversized_line_is_rejected(start, tmp_path):
    with pytest.raises(distmc.DistmcError, match=r"line \d+ exceeds the limit of 16 MiB"):
        read_rows(save_file(tmp_path, start + "x" * (3 * limits.LINE) + "\n"))


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, lambda b: pa.compress(b, "zstd", asbytes=True), lambda b: build_zip(a=b)],
)
def test_excessive_compression_ratio_is_rejected(compress, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_ALLOWANCE", 1 << 20)
    with pytest.raises(distmc.DistmcError, match="limit of 200 times its compressed size"):
        read_rows(save_file(tmp_path, compress(b"1,1,5\n" * 2_000_000)))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({1: 9, 2: 9, 5: 9, 999: 1}, (1, 5)),
        ({-99: 1, 4: 2, 5: 3, 45: 1}, (4, 5)),
        ({-10: 30, 0: 10, 10: 30, 99: 25}, (-10, 10)),
        ({1: 1, 4.5: 1, 5: 90}, (1, 5)),
        ({0: 60, 50: 10, 100: 30}, (0, 100)),
        ({1: 90, 100: 1}, (1, 100)),
        ({-1: 90, 1: 5, 7: 9, 10: 9}, (1, 10)),
        ({-1: 9, 0: 9, 3: 9, 5: 9}, (0, 5)),
        ({-10: 9, 0: 9, 10: 9, 99: 90}, (-10, 10)),
        ({1: 9, 5: 9, 98: 50, 99: 50}, (1, 5)),
        ({1: 9, 3: 9, 5: 9, 9: 9}, (1, 5)),
        ({0: 700, 1: 2, 5: 50, 10: 80}, (1, 10)),
        ({0: 700, 1: 60, 2: 20, 3: 5}, (0, 3)),
        ({-1: 9, 0: 9, 1: 9}, (-1, 1)),
        ({-2: 9, -1: 9, 0: 9, 3: 9}, (-2, 3)),
        ({1: 9, 50: 9, 90: 9, 99: 9}, (1, 99)),
        ({2**n: 2 ** (12 - n) for n in range(13)}, (1, 4096)),
    ],
)
def test_rating_range_excludes_outliers(counts, expected):
    assert (
        find_rating_range(np.array(list(counts), float), np.array(list(counts.values())))
        == expected
    )


def test_outlier_rating_is_reported_and_raises_by_default(tmp_path):
    path = save_file(tmp_path, f"{HEADER}\n{RATING_ROWS}a,x,999\n")
    remark = "line 403: the rating 999 is outside the range 1 to 5; pass --unrated=999 if"
    remark += ' it means "not rated"'
    assert distmc.inspect(path)["remarks"] == [f"{path}: {remark}"]
    options = {"out": tmp_path / "out", "config": "bpmf", "quiet": True}
    with pytest.raises(distmc.DistmcError, match=f"{remark}.*data.strays=drop"):
        distmc.prepare(path, **options)
    for strays, high in (("drop", 5), ("keep", 999)):
        settings = {"data.strays": strays}
        distmc.prepare(path, settings=settings, **options | {"out": tmp_path / strays})
        (manifest,) = (tmp_path / strays).glob("shards/ratings-*/manifest.json")
        assert json.loads(manifest.read_text())["scale"]["levels"][-1] == high
