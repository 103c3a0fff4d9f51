import numpy as np
import pandas as pd

from distmc.config import load_read_options
from distmc.io.column_inference import ROLES, ColumnSpec
from distmc.io.reader import open_reader


def read_rows(data, roles=ROLES, **read_options):
    """Read `data` with `read_options`; return `(user, item, rating, time)` rows."""
    spec = ColumnSpec(roles, load_read_options(read_options))
    with open_reader() as reader:
        load = reader.read_ratings if "rating" in roles else reader.read_requests
        load("t", reader.fetch_source(data).files, spec)
        return reader.db.sql("FROM t").fetchall()


def save_file(directory, content, name="r.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def generate_ratings(user_count=30, item_count=20, row_count=300):
    """Return distinct random pairs: `user_id` >= 1, `item_id` >= 101, `rating` 1 to 5."""
    generator = np.random.default_rng(0)
    pairs = generator.choice(user_count * item_count, row_count, replace=False)
    users, items = np.divmod(pairs, item_count)
    rating = generator.integers(1, 6, row_count)
    return pd.DataFrame({"user_id": users + 1, "item_id": items + 101, "rating": rating})


def to_triples(frame):
    """Return the first three columns of `frame` as sorted tuples, with string ids."""
    return sorted((str(row[0]), str(row[1]), row[2]) for row in frame.itertuples(index=False))


def read_triples(data, **read_options):
    return sorted(row[:3] for row in read_rows(data, **read_options))


def save_csv(directory, frame, name="r.csv", **options):
    return save_file(directory, frame.to_csv(**{"index": False} | options), name)
