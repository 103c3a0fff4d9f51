"""Conversion between the HTTP schemas and the engine's Arrow tables."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import pyarrow as pa

from distmc.errors import DistmcError
from distmc.inference.engine import Engine
from distmc.inference.recommender import Recommender
from distmc.server.schemas import MAX_ROWS, Pair, PredictRequest, Rating, RecommendRequest, Request


@dataclass(frozen=True)
class Service:
    """The request handlers of `model`. Each returns a JSON body or raises `DistmcError`."""

    model: Recommender

    def predict(self, request: PredictRequest) -> dict[str, Any]:
        """Return a prediction for each of `request.pairs`, in order, and any warnings."""
        engine = self._get_engine(request)
        schema, pairs = engine.get_prediction_schema(request.chances), _to_table(request.pairs)
        result = pa.Table.from_batches(engine.predict(pairs.to_batches(), schema), schema)
        raw_ids = ({"user": pair.user, "item": pair.item} for pair in request.pairs)
        times = [float(pair.time) for pair in request.pairs if pair.time is not None]
        warnings = engine.check_times(lambda first: sum(time < first for time in times))
        rows = list(map(dict.__or__, result.to_pylist(), raw_ids))
        return _add_warnings({"predictions": rows}, warnings)

    def recommend(self, request: RecommendRequest) -> dict[str, Any]:
        """Return the best `request.top` items per distinct id in `request.users`, and warnings."""
        if len(request.users) * request.top > MAX_ROWS:
            raise DistmcError(f"len(users) * top must be at most {MAX_ROWS:,}")
        engine = self._get_engine(request)
        users = list({str(user): user for user in request.users}.values())
        allow = None if request.allow is None else _to_strings(request.allow)
        block = None if request.block is None else _to_strings(request.block)
        time = nan if request.at is None else float(request.at)
        options = engine.build_options(request.top, time, allow, block)
        result = pa.Table.from_batches(list(engine.recommend(_to_strings(users), options)))
        rows, has_integer_ids = result.to_pylist(), "int" in self.model.artifact.origin.item
        for row in rows:
            row["user"] = users[row.pop("row")]
            if has_integer_ids and re.fullmatch(r"0|-?[1-9][0-9]{0,19}", row["item"]):
                row["item"] = int(row["item"])
        return _add_warnings({"recommendations": rows}, engine.check_item_lists(allow, block))

    def warm_up(self) -> None:
        """Run dummy requests, so that kernel loading does not delay the first real request."""
        engine = self.model.engine
        user, item = engine.users.raw_ids[0].as_py(), engine.items.raw_ids[0].as_py()
        for history in ([], [Rating(user=user, item=item, rating=engine.context.scale.low)]):
            self.predict(PredictRequest(pairs=[Pair(user=user, item=item)], history=history))
            self.recommend(RecommendRequest(users=[user], history=history))

    def _get_engine(self, request: Request) -> Engine:
        """Return the engine with `request.history` added, keeping each pair's latest rating."""
        if not request.history:
            return self.model.engine
        history = sorted(request.history, key=lambda r: -inf if r.time is None else float(r.time))
        latest = list({(str(r.user), str(r.item)): r for r in history}.values())
        ratings = _to_table(latest).append_column("rating", [[float(r.rating) for r in latest]])
        return self.model.engine.with_history(ratings)


def _add_warnings(response: dict[str, Any], warnings: Iterable[str]) -> dict[str, Any]:
    return response | {"warnings": messages} if (messages := list(warnings)) else response


def _to_table(pairs: Sequence[Pair]) -> pa.Table:
    ids = {name: _to_strings([getattr(pair, name) for pair in pairs]) for name in ("user", "item")}
    return pa.table(ids | {"time": pa.array([pair.time for pair in pairs], pa.float64())})


def _to_strings(ids: Sequence[str | int]) -> pa.ChunkedArray:
    return pa.chunked_array([list(map(str, ids))], pa.string())
