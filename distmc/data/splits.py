"""The k-core filter and the train/validation/test splits, as SQL over partitioned ratings.

Each function takes and returns a query of the ratings. A split is a threshold on a key that is
computed from one user's ratings, so that it does not depend on the partitioning.
"""

from itertools import accumulate

import pyarrow as pa

from distmc.config import Config
from distmc.data.partitions import USER, PartitionedDatabase, build_hash_sql
from distmc.errors import DistmcError

_BY_USER = f"PARTITION BY {USER}, split"


def filter_k_core(database: PartitionedDatabase, ratings: str, k: int) -> str:
    """Drop the users and items with fewer than `k` of `ratings`, until none remain.

    Raises `DistmcError` if that drops every rating.
    """
    core = f"FROM ({ratings}) QUALIFY count(*) OVER (PARTITION BY {USER}) >= {k}"
    count_items = "SELECT item, count(*) AS n FROM ({}) GROUP BY item".format
    dropped = []
    while True:
        results = database.run_query("filtering", count_items(core))
        degrees = next(results)
        for result in results:
            sums = pa.concat_tables([degrees, result]).group_by("item").aggregate([("n", "sum")])
            degrees = sums.rename_columns({"n_sum": "n"})
        if not len(degrees):
            raise DistmcError(f"data.core = {k} removes every rating; use a lower value")
        if not len(sparse := degrees.filter(degrees["n"].to_numpy() < k)):
            return core
        dropped.append(database.exchange.write_block(sparse))
        database.add_replicated_table("sparse_items", dropped)
        core = f"""FROM ({ratings}) ANTI JOIN sparse_items USING (item)
            QUALIFY count(*) OVER (PARTITION BY {USER}) >= {k}"""


class Splitter:
    """Holds out ratings, by changing the column `split` of the query `ratings`.

    `ratings` also has `pair_hash`, and `trained`: whether the `--from` model was trained on the
    pair, or NULL if it does not have the pair. Pairs that it was trained on are never held out.
    """

    def __init__(self, database: PartitionedDatabase, ratings: str, config: Config) -> None:
        self._database, self.ratings = database, ratings
        self._settings, self._seed = config.data, config.seed
        self._is_warm = "warm_start" in database.tables

    def hold_out_splits(self, splits: list[str]) -> list[str]:
        """Move training ratings to each of `splits` (`valid`, `test` or both).

        Returns the new splits' names, which include `history` and `new_users` if `data.new_users`
        is set.
        """
        if self._settings.new_users:
            self._move_new_users()
            self._move_one_per_user("history", "new_users")
        if self._settings.split == "one-per-user":
            for split in sorted(splits):
                self._move_one_per_user("train", split)
        else:
            self._move_fractions(splits)
        return [*splits, "history", "new_users"] if self._settings.new_users else splits

    def _move_lowest(
        self, sizes: dict[str, int], eligible: str, tie: str, priority: str = "0"
    ) -> pa.Table:
        """Move the `eligible` rows with the lowest distinct `priority, tie` to each split in turn.

        The arguments after `sizes` are SQL expressions. Returns the keys of the moved rows.
        """
        keyed = f"""SELECT *, {eligible} AS eligible, ({priority})::DOUBLE AS priority, {tie} AS tie
            FROM ({self.ratings})"""
        distinct = "DISTINCT" if "history" in sizes else ""  # the other keys are unique
        keys = f"SELECT {distinct} priority, tie FROM ({keyed}) WHERE eligible"
        if len(lowest := self._database.find_lowest_keys(keys, sum(sizes.values()))):
            thresholds = (lowest[:end][-1:].to_pylist()[0] for end in accumulate(sizes.values()))
            template = "(priority, tie) <= ('{priority!r}'::DOUBLE, {tie}::UBIGINT)"
            cases = " ".join(
                f"WHEN eligible AND {template.format_map(threshold)} THEN '{split}'"
                for split, threshold in zip(sizes, thresholds, strict=True)
            )
            self.ratings = f"""SELECT * EXCLUDE (eligible, priority, tie)
                REPLACE (CASE {cases} ELSE split END AS split) FROM ({keyed})"""
        return lowest

    def _move_new_users(self) -> None:
        """Move all ratings of a random fraction of the users to `history`."""
        fraction, is_warm = self._settings.new_users, self._is_warm
        (user_count,) = self._database.count_rows(f"(SELECT DISTINCT {USER} FROM ({self.ratings}))")
        eligible = f"{USER} NOT IN (SELECT {USER} FROM warm_start WHERE trained)"
        count, tie = int(fraction * user_count), build_hash_sql(self._seed, USER, "'new'")
        eligible = eligible if is_warm else "true"
        if not 0 < count == len(self._move_lowest({"history": count}, eligible, tie)):
            qualifier = " that --from was not trained on" * is_warm
            raise DistmcError(
                f"there are too few users{qualifier} for data.new_users = {fraction:g}"
            )

    def _move_one_per_user(self, source: str, split: str) -> None:
        """Move one random rating per user from the split `source` to `split`.

        Covers up to `data.max_held_out` users with at least two ratings.
        """
        eligible = f"""split = '{source}' AND count(*) OVER ({_BY_USER}) > 1
            AND pair_hash = min(pair_hash) FILTER (trained IS NOT TRUE) OVER ({_BY_USER})"""
        sizes, tie = {split: self._settings.max_held_out}, build_hash_sql(self._seed, USER)
        if not len(self._move_lowest(sizes, eligible, tie)):
            is_warm = self._is_warm and source == "train"
            qualifier = "a rating that --from was not trained on" if is_warm else "a second rating"
            raise DistmcError(f"no user has {qualifier} to hold out for the split `{split}`")

    def _move_fractions(self, splits: list[str]) -> None:
        settings, train = self._settings, f"({self.ratings}) WHERE split = 'train'"
        conditions = "true", "time IS NULL", "trained IS NULL", "NOT trained"
        counts = self._database.count_rows(*(f"{train} AND {c}" for c in conditions))
        total, untimed_count, new_count, held_out_count = counts
        # The test split is first, so a time split gives it the latest ratings.
        sizes = {
            split: min(round(total * getattr(settings, split)), settings.max_held_out)
            for split in sorted(splits)
        }
        if not all(sizes.values()) or sum(sizes.values()) >= total:
            raise DistmcError(f"{total} ratings are too few to split; pass more, or use --valid")
        if self._is_warm:
            sizes = _limit_warm_start_sizes(sizes, held_out_count + new_count / 2)
        if settings.split == "time" and untimed_count:
            raise DistmcError(
                f"data.split = time, but {untimed_count:,} of {total:,} ratings have no time"
            )
        priority = _build_priority_sql(settings.split, self._seed)
        eligible = "split = 'train' AND trained IS NOT TRUE"
        keys = self._move_lowest(sizes, eligible, "pair_hash", priority)
        if settings.split == "per-user" and keys["priority"][-1].as_py() == 1:
            raise DistmcError("too few users have several ratings for data.split = per-user")


def _limit_warm_start_sizes(sizes: dict[str, int], limit: float) -> dict[str, int]:
    """Scale `sizes` down to a total of at most `limit`."""
    factor = min(1.0, limit / sum(sizes.values()))
    if not all((sizes := {split: int(size * factor) for split, size in sizes.items()}).values()):
        raise DistmcError(
            "--from: that run was trained on nearly all of these ratings, so none can be held "
            "out for validation; pass newer ratings, or --valid"
        )
    return sizes


def _build_priority_sql(strategy: str, seed: int) -> str:
    """Return SQL for a rating's priority under `strategy`; the lowest are held out first."""
    if strategy == "random":
        return "0"
    if strategy == "time":
        return "-time"
    # Systematic sampling: space each user's ratings evenly over [0, 1) from a random offset, so
    # any threshold takes the same fraction of every user, to within one rating. Each user's last
    # rating gets priority 1 and stays in the training split.
    rank = f"row_number() OVER ({_BY_USER} ORDER BY pair_hash)"
    degree = f"count(*) OVER ({_BY_USER})"
    offset = f"{build_hash_sql(seed, USER)} / pow(2, 64)"
    return f"CASE WHEN {rank} = {degree} THEN 1 ELSE ({rank} - 1 + {offset}) / {degree} END"
