"""Top-k selection of unrated items: retrieval, followed by ranking unless retrieval is exact.

Suffixes: U users, I items, C candidates, K ranks in a list.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from distmc.models.scorer import Scorer, build_requests
from distmc.ops.precision import use_inference_mode
from distmc.retrieval.base import Retriever, select_top_items
from distmc.retrieval.exact import ExactRetriever
from distmc.retrieval.graph_walk import GraphWalkRetriever
from distmc.runtime.executor import get_thread_count, map_in_chunks, map_parallel

PAIRS_PER_CHUNK = 1 << 14


class RecommendOptions(NamedTuple):
    """The validated options of one request, as returned by `Engine.build_options`."""

    top: int  # at most the number of allowed items
    time: float  # epoch seconds, or NaN for the default request time
    allowed_I: np.ndarray  # mask of the items that may be recommended
    candidate_count: int  # items to rank per user, including `top`, if retrieval is not exact


@dataclass(eq=False)
class TopKSelector:
    """Selects items by the scores of `scorer`, for consecutive chunks of a request's users."""

    scorer: Scorer
    _last_request: tuple[RecommendOptions, Any] | None = None  # and `prepare_request` result

    def select_top_k(self, user_U: np.ndarray, options: RecommendOptions) -> pa.RecordBatch:
        """Return the columns `row` (an index into `user_U`), `rank`, `item`, `score`, `prediction`.

        A user gets fewer than `options.top` rows only if fewer allowed items are unrated.
        """
        user_U = self.scorer.context.graph.by_user.map_unknown_to_oov(user_U)
        item_UK, score_UK = np.empty((2, len(user_U), 0))
        if len(user_U) and options.top:
            with use_inference_mode():
                item_UK, score_UK = self._retrieve_and_rank(user_U, options)
        row, position = np.nonzero(score_UK > -np.inf)
        item, score = item_UK[row, position].astype(np.int32), score_UK[row, position]
        prediction = score
        if not self.scorer.score_is_prediction and len(row):
            requests = build_requests(user_U[row], item, options.time)
            prediction = self.scorer.predict(requests).prediction
        columns = {"row": row, "rank": position + 1, "item": item, "score": score}
        return pa.record_batch(columns | {"prediction": prediction})

    def _retrieve_and_rank(self, user_U: np.ndarray, options: RecommendOptions) -> tuple[Any, Any]:
        retriever, ranker = self._retriever, self.scorer.get_ranker()
        top, time, allowed_I, count = options
        if (cached := self._last_request) is None or cached[0] is not options:
            self._last_request = cached = options, retriever.prepare_request(time, allowed_I)
        retrieve = partial(retriever.retrieve_candidates, cached[1])
        if retriever.is_exact:
            return retrieve(user_U, top)

        def prepare_chunk(users: np.ndarray) -> tuple[torch.Tensor, Any]:
            item_UC = retrieve(users, count).item_UC
            return torch.from_numpy(item_UC), ranker.compute_features(users, item_UC, time)

        step = max(1, PAIRS_PER_CHUNK // count)
        chunks = np.split(user_U, range(step, len(user_U), step))
        executor = map_parallel if len(chunks) > 1 else None
        results, window_size = [], 4 * get_thread_count()
        for item_UC, features in map_in_chunks(prepare_chunk, chunks, window_size, executor):
            score_UC = ranker.score_candidates(features).view(item_UC.shape).cpu()
            score_UC = score_UC.masked_fill(item_UC < 0, -np.inf)
            results.append(select_top_items(item_UC, score_UC, top))
        item_UK, score_UK = (torch.cat(tensors).numpy() for tensors in zip(*results, strict=True))
        return item_UK, score_UK

    @cached_property
    def _retriever(self) -> Retriever:
        context = self.scorer.context
        adjacencies = [adjacency.add_oov_row() for adjacency in context.graph.adjacencies]
        if scorers := self.scorer.get_catalog_scorers():
            return ExactRetriever(scorers, adjacencies[0])
        return GraphWalkRetriever(context, adjacencies, not self.scorer.score_is_prediction)
