"""Inference on Arrow tables with string ids, shared by the CLI, Python and HTTP interfaces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from distmc.config import Config
from distmc.config.schema import CANDIDATE_COUNT
from distmc.data.encoding import UNKNOWN
from distmc.data.vocabulary import Vocabulary
from distmc.errors import DistmcError
from distmc.graph.build import build_graph
from distmc.inference.top_k import RecommendOptions, TopKSelector
from distmc.io.value_parsing import FIRST_EPOCH
from distmc.models.context import InferenceContext
from distmc.models.registry import build_scorer
from distmc.models.scorer import Predictions, Scorer
from distmc.runtime.arrow import get_column

# History ratings may lie outside the scale by this fraction of its range, because the training
# data may lack the extreme levels.
SCALE_TOLERANCE = 0.25
YEARS = range(1900, 2200)
ROWS_PER_CHUNK = 1 << 17
USERS_PER_CHUNK = 1 << 11
RECOMMENDATION_SCHEMA = pa.schema(
    {"user": pa.string(), "rank": pa.int64(), "item": pa.string()}
    | {"score": pa.float64(), "prediction": pa.float64(), "known": pa.bool_()}
)


class UserChunk(NamedTuple):
    """Consecutive users of a request."""

    offset: int  # of the first user in the request
    raw_ids: pa.Array
    indices: np.ndarray


def get_chunk_user_count(top: int) -> int:
    """Return the size of a `UserChunk`, for lists of `top` items."""
    return int(np.clip(ROWS_PER_CHUNK // max(top, 1), 1, USERS_PER_CHUNK))


def load_scorer(
    config: Config,
    weights: Mapping[str, np.ndarray],
    context: InferenceContext,
    device: torch.device,
) -> Scorer:
    """Build a scorer from arrays. Read-only ones, as from Ray's object store, are copied."""
    tensors = {k: torch.from_numpy(np.require(v, requirements="W")) for k, v in weights.items()}
    return build_scorer(config, tensors, context, device)


def require_count(name: str, value: object, minimum: int) -> None:
    """Raise `DistmcError`, naming `name`, unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise DistmcError(f"{name} must be an integer of at least {minimum}, got {value!r}")


@dataclass(frozen=True, eq=False)
class Engine:
    """A scorer with the vocabularies that map raw ids to its indices."""

    config: Config
    scorer: Scorer
    users: Vocabulary
    items: Vocabulary
    training_columns: Mapping[str, str]  # the training data's column header of each role

    @property
    def context(self) -> InferenceContext:
        return self.scorer.context

    @property
    def uses_time(self) -> bool:
        uses_time = any(member.model.uses_time for member in self.config.members.values())
        return uses_time and len(self.context.graph.clock) > 0

    def with_history(self, ratings: pa.Table, replace_graph: bool = False) -> "Engine":
        """Return an engine whose graph includes `ratings`.

        If `replace_graph` is true, the graph contains only `ratings`. `ratings` has the columns
        `user, item, rating, time` and no duplicate pairs.
        """
        if not len(ratings) and not replace_graph:
            return self
        self._validate_ratings(ratings["rating"])
        model = self.config.model
        is_transferable = "subgraphs" in model.input_type and not model.uses_text
        if replace_graph and not (is_transferable and len(ratings)):
            raise DistmcError("--alone requires an MCCL or IGMC model, and a non-empty --history")
        empty = Vocabulary(pa.chunked_array([], pa.string()), ())
        users = (empty if replace_graph else self.users).add_ids(ratings["user"])
        items = (empty if replace_graph else self.items).add_ids(ratings["item"])
        ids = {"user": users.encode_ids(ratings["user"]), "item": items.encode_ids(ratings["item"])}
        encoded = pa.table(ids | {name: ratings[name] for name in ("rating", "time")})
        if replace_graph:
            scale, has_timestamps = self.context.scale, None if self.uses_time else False
            graph = build_graph(encoded, len(users), len(items), scale, has_timestamps)
            context = InferenceContext.from_graph(graph, scale, graph.extent)
        else:
            context = self.context.with_history(encoded, (len(users), len(items)))
        return replace(self, scorer=self.scorer.with_context(context), users=users, items=items)

    def get_prediction_schema(self, chances: bool) -> pa.Schema:
        """Return the output schema of `predict`. `chances` adds a probability column per level."""
        model, levels = self.config.model, self.context.scale.levels
        if chances and not model.probabilistic:
            raise DistmcError(
                f"--chances: {model.name} is not probabilistic; mccl, deep-mmmf and bpmf are"
            )
        names = [f"chance_{level!r}".removesuffix(".0") for level in levels]
        return pa.schema(
            {"user": pa.string(), "item": pa.string()}
            | dict.fromkeys(("prediction", "level", "score"), pa.float64())
            | {"known": pa.bool_()}
            | dict.fromkeys(["std"] * model.probabilistic + names * chances, pa.float64())
        )

    def predict(
        self, pairs: Iterable[pa.RecordBatch], schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """Yield the result of `predict_chunk` for each chunk of `pairs`."""
        return (self.predict_chunk(chunk, schema) for chunk in pairs)

    def predict_chunk(self, pairs: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Return predictions in `schema` for rows of `user, item, time`, in input order."""
        user, item = self.users.encode_ids(pairs["user"]), self.items.encode_ids(pairs["item"])
        requests = pa.record_batch({"user": user, "item": item, "time": pairs["time"]})
        result = self.scorer.predict(requests)
        columns = [pairs["user"], pairs["item"], *result[:4], *self._compute_uncertainty(result)]
        return pa.record_batch(columns[: len(schema)], schema)

    def build_options(
        self,
        top: int,
        time: float = np.nan,
        allow: pa.ChunkedArray | None = None,
        block: pa.ChunkedArray | None = None,
        candidates: int = CANDIDATE_COUNT,
    ) -> RecommendOptions:
        """Return the options of `recommend`. Unknown items are excluded, even if in `allow`.

        Raises `DistmcError` if `top` or `candidates` is not a valid count, or as in `resolve_time`.
        """
        require_count("top", top, 1)
        require_count("candidates", candidates, 0)
        allowed = np.full(len(self.items) + 1, allow is None)  # UNKNOWN indexes the last element
        for ids, value in ((allow, True), (block, False)):
            if ids is not None:
                allowed[self.items.encode_ids(ids)] = value
        allowed = allowed[:-1] & self.is_known(1, np.arange(len(self.items)))
        count = min(top + candidates, int(np.count_nonzero(allowed)))
        return RecommendOptions(min(top, count), self.resolve_time(time), allowed, count)

    def resolve_time(self, time: float) -> float:
        """Return the request time to pass to the scorer, or NaN if the model does not use time.

        If the ratings have epoch timestamps, a `time` in YEARS means the start of that year. Raises
        DistmcError if `time` precedes the first rating, which leaves no rating to score from.
        """
        if not self.uses_time:
            return np.nan
        first = self.context.graph.clock[0]
        if first >= FIRST_EPOCH and time in YEARS:
            time = datetime(int(time), 1, 1, tzinfo=UTC).timestamp()
        if time < first:
            raise DistmcError(
                f"at = epoch second {time:.0f} is before the first rating, at {first:.0f}; "
                "pass epoch time or a date such as 2024-12-31"
            )
        return time

    def check_item_lists(
        self, allow: pa.ChunkedArray | None, block: pa.ChunkedArray | None
    ) -> Iterator[str]:
        """Yield a warning for each of `allow` and `block` that contains unknown items."""
        for name, ids in (("allow", allow), ("block", block)):
            if ids and (count := int((~self.is_known(1, self.items.encode_ids(ids))).sum())):
                yield f"{name}: {count:,} of {len(ids):,} items are unknown"

    def check_times(self, count_before: Callable[[float], int]) -> Iterator[str]:
        """Yield a warning if any request time precedes the first rating.

        `count_before(t)` must return the number of request times before t.
        """
        if self.uses_time and (count := count_before(first := self.context.graph.clock[0])):
            yield (
                f"{count:,} pairs have a time before the first rating (epoch second {first:.0f}); "
                "check the unit, or ignore the times with --time none"
            )

    def recommend(
        self, users: pa.ChunkedArray | None, options: RecommendOptions
    ) -> Iterator[pa.RecordBatch]:
        """Yield the result of `recommend_chunk` for each chunk of `users` (None: all users)."""
        return (self.recommend_chunk(c, options) for c in self.split_users(users, options.top))

    def split_users(self, users: pa.ChunkedArray | None, top: int) -> Iterator[UserChunk]:
        """Yield at least one chunk of `users` (None: all users), sized for lists of `top` items."""
        indices = np.arange(len(self.users)) if users is None else self.users.encode_ids(users)
        raw_ids, size = self.users.raw_ids if users is None else users, get_chunk_user_count(top)
        for offset in range(0, len(indices) or 1, size):
            rows = slice(offset, offset + size)
            yield UserChunk(offset, raw_ids[rows].combine_chunks(), indices[rows])

    def recommend_chunk(self, users: UserChunk, options: RecommendOptions) -> pa.RecordBatch:
        """Return `row`, the user's index in the request, and the RECOMMENDATION_SCHEMA columns."""
        result = self._selector.select_top_k(users.indices, options)
        row, items = get_column(result, "row"), self.items.decode_ids(result["item"])
        columns = [users.offset + row, users.raw_ids.take(row), result["rank"], items]
        columns += [result["score"], result["prediction"], self.is_known(0, users.indices)[row]]
        return pa.record_batch(columns, ["row", *RECOMMENDATION_SCHEMA.names])

    def is_known(self, node_type: int, indices: np.ndarray) -> np.ndarray:
        """Return a mask of the known `indices`. `node_type` is 0 for users and 1 for items."""
        inductive = any(m.model.inductive[node_type] for m in self.config.members.values())
        return self.context.is_known(node_type, indices, inductive)

    def get_index(self, role: str, raw_id: str) -> int:
        """Return the index of a "user" or "item" id. Raises DistmcError if it is unknown."""
        vocabulary = self.users if role == "user" else self.items
        if (index := int(vocabulary.encode_ids(pa.array([raw_id]))[0])) == UNKNOWN:
            raise DistmcError(f"the model has no ratings of the {role} {raw_id!r}")
        return index

    @cached_property
    def _selector(self) -> TopKSelector:
        return TopKSelector(self.scorer)

    def _validate_ratings(self, ratings: pa.ChunkedArray) -> None:
        scale = self.context.scale
        tolerance = SCALE_TOLERANCE * (scale.high - scale.low)
        for rating in pc.min_max(ratings).as_py().values() if len(ratings) else ():
            if not scale.low - tolerance <= rating <= scale.high + tolerance:
                raise DistmcError(
                    f"the history has a rating of {rating:g}, but the model's scale is "
                    f"{scale.low:g} to {scale.high:g}"
                )

    def _compute_uncertainty(self, result: Predictions) -> list[np.ndarray]:
        """Return the `std` column and each level's probability column, if the model has them."""
        if result.probabilities is None:
            return []
        squares = np.square(np.array(self.context.scale.means) - result.prediction[:, None])
        return [np.sqrt((result.probabilities * squares).sum(1)), *result.probabilities.T]
