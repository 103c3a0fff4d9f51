"""Test that every supported file format yields the same ratings."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile

import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import distmc
from tests.io.reading import read_rows, save_file
from tests.support import SHARED, needs_shared

ROWS = [
    ("007", "NA", 0.0, 1_600_000_000.0),
    ("7", "12345678901234567890123", 4.5, 1_600_000_001.0),
    ("null", "#'x", -1.0, 1_600_000_002.0),
    ("José", "Amélie", 3.0, 1_600_000_003.0),
]
FRAME = pd.DataFrame(ROWS, columns=["user", "item", "rating", "timestamp"]).astype(
    {"timestamp": int}
)
DATED = FRAME.assign(timestamp=pd.to_datetime(FRAME.timestamp, unit="s"))
RECORDS = FRAME.to_dict("records")


def format_csv(separator=",", header=True, frame=FRAME):
    return frame.to_csv(index=False, header=header).replace(",", separator)


def write_to_bytes(write):
    write(content := io.BytesIO())
    return content.getvalue()


def build_zip(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def build_tar(name, member):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo(name)
        entry.size = len(member)
        archive.addfile(entry, io.BytesIO(member))
    return content.getvalue()


def build_workbook(**sheets):
    options = {"default_date_format": "dd/mm/yy"}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return content.getvalue()


def to_cells(frame):
    return [list(frame), *frame.itertuples(index=False)]


def write_arrow_stream(content):
    with pa.ipc.new_stream(content, (table := pa.table(FRAME)).schema) as writer:
        writer.write_table(table)


CSV_BYTES, LINES = format_csv().encode(), format_csv().splitlines()
REVIEWED = FRAME.assign(review=['a, "b"\nc', "", "x;y|z", "\\"])
FILES = {
    "plain.csv": CSV_BYTES,
    "tabs.tsv": format_csv("\t"),
    "u.data": format_csv("\t", header=False),
    "colons.dat": format_csv("::", header=False),
    "semicolons.csv": format_csv(";"),
    "bars.txt": format_csv("|"),
    "spaces.txt": format_csv(" ", header=False),
    "aligned.txt": FRAME.to_string(index=False),
    "r-write-table.txt": "\n".join(
        [format_csv(" ").splitlines()[0]]
        + [f'"{n}" {line}' for n, line in enumerate(format_csv(" ", False).splitlines(), 1)]
    ),
    "padded.csv": format_csv(" , "),
    "padded-quotes.csv": FRAME.to_csv(index=False, quoting=1).replace(",", " ,   "),
    "it's [odd]*.csv": CSV_BYTES,
    "not-packed.csv.gz": CSV_BYTES,
    "windows.csv": b"\xef\xbb\xbf" + CSV_BYTES.replace(b"\n", b"\r\n"),
    "old-mac.csv": CSV_BYTES.replace(b"\n", b"\r"),
    "mixed-ends.csv": CSV_BYTES.replace(b"\n", b"\r\n", 2),
    "doubled-ends.csv": CSV_BYTES.replace(b"\n", b"\r\r\n"),
    "no-last-end.csv": CSV_BYTES.rstrip(),
    "blank-lines.csv": b"\n" + CSV_BYTES.replace(b"\n", b"\n\n"),
    "empty-rows.csv": CSV_BYTES.replace(b"\n", b"\n,,,\n  \n,\n"),
    "spare-separators.csv": CSV_BYTES.replace(b"\n", b",\n"),
    "spare-separators-in-rows.csv": "\n".join([LINES[0], *(f"{line}," for line in LINES[1:])]),
    "title.csv": b"User ratings, by movie\n\nExported:,2024\n" + CSV_BYTES,
    "title-from-excel.csv": b"Ratings,,,\n,,,\n" + CSV_BYTES,
    "title-with-a-quote.csv": b'Our 7" singles\n' + CSV_BYTES,
    "title-with-other-line-ends.csv": b"Export\n\n" + CSV_BYTES.replace(b"\n", b"\r\n"),
    "title-no-header.csv": "Our ratings\n" + format_csv(header=False),
    "comment.txt": "# user item rating time\n" + format_csv(" ", header=False),
    "sep-line.csv": "sep=;\n" + format_csv(";"),
    "joined-files.csv": format_csv(frame=FRAME[:2]) + format_csv(frame=FRAME[2:]),
    "row-numbers.csv": FRAME.to_csv(),
    "row-numbers-no-header.csv": FRAME.to_csv(header=False),
    "shuffled.csv": format_csv(frame=FRAME.iloc[:, ::-1].assign(note="x")),
    "quoted.csv": REVIEWED.to_csv(index=False, quoting=1),
    "backslashes.csv": REVIEWED.to_csv(index=False, quoting=1, doublequote=False, escapechar="\\"),
    "stray-quotes.tsv": format_csv("\t", frame=FRAME.assign(review="QWowQ!")).replace("Q", '"'),
    "unpaired-quotes.tsv": format_csv("\t", frame=FRAME.assign(text=["QA", "b", "7Q", ""])).replace(
        "Q", '"'
    ),
    "title-with-numbers.csv": b"Exported, March 3, 2024, 4 rows, ok\n" + CSV_BYTES,
    "unnamed-frame.csv": format_csv(header=list("0123")),
    "matrix-market.mtx": "%%MatrixMarket matrix\n% of ratings\n4 4 4\n" + format_csv(" ", False),
    "optional-remarks.csv": "\n".join([f"{LINES[0]},remark", f"{LINES[1]},fine", *LINES[2:]]),
    "decimal-commas.csv": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted-decimal-commas.csv": FRAME.to_csv(index=False, decimal=","),
    "grouped-times.csv": format_csv(";", False).replace("1600000", "1.600.000."),
    "minus-sign.csv": format_csv().replace("-1", "\u22121"),
    "utf-16.txt": format_csv("\t").encode("utf-16"),
    "utf-16-be-no-mark.txt": format_csv("\t").encode("utf-16-be"),
    "cp1252.csv": format_csv().encode("cp1252"),
    "cp1252-late.csv": format_csv().replace("\nJos", "\n" * 2_000_000 + "Jos").encode("cp1252"),
    "recbole.inter": format_csv(
        "\t", ["user_id:token", "item_id:token", "rating:float", "timestamp:float"]
    ),
    "book-crossing.csv": format_csv(";", ["User-ID", "ISBN", "Book-Rating", "Time"]),
    "amazon.csv": format_csv(header=["reviewerID", "asin", "overall", "unixReviewTime"]),
    "shouted.csv": format_csv(header=["USER ID", "Podcast ID", "Stars (0-5)", "Rated at"]),
    "packed.csv.gz": gzip.compress(CSV_BYTES),
    "two-members.gz": gzip.compress(CSV_BYTES[:30]) + gzip.compress(CSV_BYTES[30:]),
    "packed.zst": pa.compress(CSV_BYTES, "zstd", asbytes=True),
    "packed.bz2": bz2.compress(CSV_BYTES),
    "packed.xz": lzma.compress(CSV_BYTES),
    "packed.tar.gz": build_tar("./data/part.csv", CSV_BYTES),
    "from-a-mac.zip": build_zip(
        **{"a.csv": CSV_BYTES, "__MACOSX/._a.csv": b"\0\5", "README": "Hello"}
    ),
    "with-other-tables.zip": build_zip(
        **{"trust.txt": "1 2 1\n", "cover.png": b"\0\1", "ratings.csv.gz": gzip.compress(CSV_BYTES)}
    ),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "indented.jsonl": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "half-an-emoji.jsonl": "\n".join(json.dumps(r | {"text": "\ud83d"}) for r in RECORDS),
    "nested.jsonl": "\n".join(json.dumps(r | {"user": {"id": r["user"]}}) for r in RECORDS),
    "array.json": json.dumps(RECORDS, indent=1),
    "utf-16.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": json.dumps({"count": 4, "tags": ["a"], "results": RECORDS}),
    "wrapped-twice.json": json.dumps({"ok": 1, "data": {"title": "Export", "ratings": RECORDS}}),
    "from-sql.json": json.dumps(
        {"columns": [{"name": n} for n in FRAME][::-1], "rows": [row[::-1] for row in ROWS]}
    ),
    "pages.json": f"{json.dumps(RECORDS[:1])}\n{json.dumps(RECORDS[1:])}",
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{
        f"pandas-{orient}.json": FRAME.to_json(orient=orient)
        for orient in ("columns", "index", "split", "table", "values")
    },
    "table.parquet": FRAME.to_parquet(),
    "dated.parquet": DATED.to_parquet(),
    "categories.parquet": FRAME.astype({"user": "category", "rating": "float32"}).to_parquet(),
    "table.feather": write_to_bytes(DATED.to_feather),
    "polars.arrow": write_to_bytes(pl.from_pandas(FRAME).write_ipc),
    "stream.arrows": write_to_bytes(write_arrow_stream),
    "book.xlsx": build_workbook(Sheet1=to_cells(DATED)),
    "report.xlsx": build_workbook(
        Notes=[["Read me"]],
        Data=[[], [None, "Ratings"], *([None, *row] for row in to_cells(FRAME))],
        Empty=[],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_all_formats_yield_identical_ratings(name, tmp_path):
    assert read_rows(save_file(tmp_path, FILES[name], name)) == ROWS


def test_directories_globs_urls_and_frames_yield_identical_ratings(tmp_path):
    FRAME[:1].iloc[:, ::-1].to_csv(tmp_path / "part-0.csv", index=False)
    FRAME[1:2].iloc[:, ::-1].to_csv(tmp_path / "part-1.csv", index=False, header=False)
    FRAME[2:].to_parquet(tmp_path / "part-2.parquet")
    for name, content in (("_SUCCESS", ""), ("part-3.csv", "\n"), ("part-4.json", "[]")):
        save_file(tmp_path, content, name)
    (tmp_path / "README.txt").write_text("Our ratings")
    fsspec.filesystem("memory").pipe("/read/ratings.csv.gz", FILES["packed.csv.gz"])
    for data in (tmp_path, f"{tmp_path}/part-*", "memory://read/ratings.csv.gz", FRAME):
        assert read_rows(data) == ROWS
    assert read_rows(pl.from_pandas(DATED)) == ROWS


def test_numeric_ids_are_converted_to_strings(tmp_path):
    record = json.dumps({"user": 10**22 + 1, "item": 7, "rating": 3})
    assert read_rows(save_file(tmp_path, record)) == [(str(10**22 + 1), "7", 3.0, None)]
    with_null = pd.DataFrame({"user": [7, None], "item": [1, 2], "rating": [3, 4]})
    assert read_rows(with_null) == [("7", "1", 3.0, None)]
    assert read_rows(save_file(tmp_path, build_workbook(A=to_cells(with_null[:1])))) == [
        ("7", "1", 3.0, None)
    ]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1251", "Иван Петров"),
        ("cp1252", "Søren Muñoz et François"),
        ("cp932", "千と千尋の神隠し"),
    ],
)
def test_windows_code_page_is_detected_and_can_be_overridden(encoding, name, tmp_path):
    path = save_file(tmp_path, f"user,item,rating\n{name},x,1\n".encode(encoding))
    assert read_rows(path)[0][0] == name
    assert (
        read_rows(path, encoding="latin-1")[0][0] == name.encode(encoding).decode("latin-1").strip()
    )


def test_multiple_matching_sheets_require_sheet_option(tmp_path):
    path = save_file(tmp_path, build_workbook(Old=to_cells(FRAME[:1]), New=to_cells(FRAME)))
    with pytest.raises(distmc.DistmcError, match=r"sheets match \(Old, New\); .* --sheet"):
        read_rows(path)
    assert read_rows(path, sheet="New") == ROWS


IDS = st.text(st.characters(codec="utf-8", exclude_categories=("Cc", "Z")), min_size=1, max_size=5)
EDGE_CASE_IDS = st.sampled_from(
    ["007", "7", "NA", "1e3", "a b", 'a"b', "a,b;c|d", "a\nb", "=1+1", "#"]
)
NAMES = {
    "user": ["user", "userId", "User-ID", "reviewerID"],
    "item": ["item_id", "Movie", "asin", "ISBN"],
    "rating": ["rating", "overall", "Score", "STARS"],
    "time": ["timestamp", "unixReviewTime", "Date"],
}
TIME_FORMATTERS = [
    lambda t: t,
    lambda t: t * 1000,
    *(
        lambda t, date_format=date_format: pd.to_datetime(t, unit="s").dt.strftime(date_format)
        for date_format in ("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S+00:00", "%b %d, %Y %I:%M:%S %p")
    ),
]


@settings(max_examples=120, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    rows=st.dictionaries(
        st.tuples(IDS | EDGE_CASE_IDS, IDS | EDGE_CASE_IDS),
        st.tuples(st.integers(0, 10).map(lambda n: n / 2), st.integers(10**9, 17 * 10**8)),
        min_size=1,
        max_size=8,
    ),
    names=st.fixed_dictionaries(
        {role: st.sampled_from(aliases) for role, aliases in NAMES.items()}
    ),
    order=st.permutations([*NAMES, "remark"]),
    dialect=st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",;\t| "),
            "decimal": st.sampled_from(".,"),
            "quoting": st.integers(0, 2),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "index": st.booleans(),
        }
    ),
    format_time=st.sampled_from(TIME_FORMATTERS),
    title=st.sampled_from(["", "Export\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    compress=st.sampled_from([bytes, gzip.compress]),
)
def test_random_csv_dialect_round_trips(
    rows, names, order, dialect, format_time, title, encoding, compress, tmp_path_factory
):
    rows = [(*pair, *rest) for pair, rest in rows.items()]
    frame = pd.DataFrame(rows, columns=list(NAMES))
    frame = frame.assign(time=format_time(frame.time), remark='so "good", really')[order]
    content = title + frame.rename(columns=names).to_csv(**dialect)
    assert (
        read_rows(save_file(tmp_path_factory.mktemp("t"), compress(content.encode(encoding))))
        == rows
    )


@needs_shared
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("amazon-office/office.inter", (53_258, 4_905, 2_420, 5)),
        ("ml-1m/ratings.csv.gz", (1_000_209, 6_040, 3_706, 5)),
        ("ml-100k/u.data", (100_000, 943, 1_682, 5)),
        ("ml-100k/u1.*", (100_000, 943, 1_682, 5)),
        ("amazon-digital-music/reviews_Digital_Music_5.csv", (64_706, 5_541, 3_568, 5)),
        (
            "amazon-musical-instruments/reviews_Musical_Instruments_5.json.gz",
            (10_261, 1_429, 900, 5),
        ),
        ("amazon2018-all-beauty/All_Beauty_5.json.gz", (4_092, 991, 85, 5)),
        ("eachmovie-sample", (1_009_402, 5_055, 1_619, 6)),
        ("ml-latest-small", (100_836, 610, 9_724, 10)),
        ("douban", (136_891, 2_999, 3_000, 5)),
        ("flixster", (26_173, 2_341, 2_956, 10)),
        ("yahoo_music", (5_335, 1_357, 1_363, 71)),
        ("movietweetings-100k", (100_000, 16_554, 10_506, 11)),
    ],
)
def test_public_files_have_expected_counts(name, counts):
    summary = distmc.inspect(SHARED / "data" / name)
    assert (
        summary["ratings"],
        summary["users"],
        summary["items"],
        len(summary["levels"]),
    ) == counts
    other_tables = r"skipped .*/(movies|tags)\.csv: columns differ from .*/ratings\.csv"
    assert [remark for remark in summary["remarks"] if not re.fullmatch(other_tables, remark)] == []
