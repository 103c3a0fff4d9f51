"""Generate ratings with power-law degrees, biases, latent factors and temporal drift."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DEFAULT_RATINGS = 12_000
MIN_RATINGS = 200
RATINGS_PER_USER = 20
FACTOR_COUNT = 2
USERS_PER_CHUNK = 50_000
START_TIME, DURATION = 1_577_836_800, 4 * 365 * 86_400  # four years from 2020, in seconds
STAR_BOUNDARIES = (-1.7, -1.0, -0.15, 0.8)

SCHEMA = pa.schema(
    {"user": pa.int64(), "item": pa.int64(), "rating": pa.int8(), "timestamp": pa.int64()}
)


def write_demo(path: Path, ratings: int, items: int | None = None) -> None:
    """Write `ratings` generated ratings to the Parquet file `path`. `items` is the item count."""
    with pq.ParquetWriter(path, SCHEMA) as writer:
        for chunk in generate_batches(ratings, items=items):
            writer.write_batch(chunk)


def generate_batches(
    ratings: int, seed: int = 0, items: int | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield `ratings` distinct pairs with ratings from 1 to 5, in batches of whole users."""
    rng = np.random.default_rng(seed)
    users = ratings // RATINGS_PER_USER
    items = items or max(users // 10, round(6 * math.sqrt(ratings)))
    popularity = np.cumsum(1 / (np.arange(items) + 10.0))
    popularity /= popularity[-1]
    item_bias, item_drift = rng.normal(0, [[0.4], [0.3]], (2, items))
    item_factors = rng.normal(0, 0.7, (items, FACTOR_COUNT))

    activity = np.minimum(1 + rng.pareto(1.6, users), items / RATINGS_PER_USER)
    ends = np.rint(np.cumsum(activity) * (ratings / activity.sum())).astype(np.int64)
    degrees = np.diff(ends, prepend=0)
    for first in range(0, users, USERS_PER_CHUNK):
        degree = degrees[first : first + USERS_PER_CHUNK]
        user = np.repeat(np.arange(len(degree)), degree)
        item = _sample_distinct_items(rng, user, degree, popularity)
        joined = rng.random(len(degree))[user]
        time = joined + (1 - joined) * rng.random(len(user)) ** 3
        user_factors = rng.normal(0, 0.7, (len(degree), FACTOR_COUNT))
        utility = (
            rng.normal(0, 0.4, len(degree))[user]
            + item_bias[item]
            + item_drift[item] * (time - 0.5)
            + np.einsum("nt,nt->n", user_factors[user], item_factors[item])
            + rng.normal(0, 0.4, len(user))
        )
        stars = 1 + np.searchsorted(STAR_BOUNDARIES, utility)
        seconds = START_TIME + (time * DURATION).astype(np.int64)
        yield pa.record_batch([first + user, item, stars.astype(np.int8), seconds], SCHEMA)


def _sample_distinct_items(
    rng: np.random.Generator, user: np.ndarray, degree: np.ndarray, popularity: np.ndarray
) -> np.ndarray:
    """Sample each user's items by `popularity`, shifting duplicates to the next unused item."""
    items = len(popularity)
    index = np.arange(len(user)) - (np.cumsum(degree) - degree)[user]
    offset = 2 * items * user  # keeps the sort and the running maximum within each user
    drawn = np.sort(np.searchsorted(popularity, rng.random(len(user))) + offset)
    monotone = np.maximum.accumulate(drawn - index) - offset
    return np.minimum(monotone, items - degree[user]) + index
