"""Sampled and full-catalog NDCG and MRR, as in the MCCL paper. Ties count against the model."""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config import Config
from distmc.data.rating_scale import RatingScale
from distmc.runtime.progress import Progress

TOP_K = 10
NEGATIVE_COUNT = 99
RELEVANCE_THRESHOLD = 0.6  # lowest relevant rating, as a fraction of the scale's range
ROWS_PER_CALL = 1 << 21  # candidates in one call of a `ScoreFunction`, unless one list has more

ScoreFunction = Callable[[pa.RecordBatch], np.ndarray]  # scores rows of `user, item, time`


class _CandidateList(NamedTuple):
    user: int
    time: float
    items: np.ndarray
    gains: np.ndarray
    is_relevant: np.ndarray


def compute_discounts(rank_B: Tensor) -> Tensor:
    """Return the NDCG discount of each rank, counted from 1."""
    return (rank_B + 1).log2().reciprocal()


def compute_target_ranks(score_BC: Tensor, target_score_B1: Tensor) -> Tensor:
    """Return each target's 1-based rank in its row of `score_BC`; ties rank the target last."""
    return (score_BC >= target_score_B1).sum(1)


def sum_ranking_metrics(score_BC: Tensor) -> Tensor:
    """Return the sums of `RANKING_METRICS` over lists whose only relevant item is in column 0."""
    rank_B = compute_target_ranks(score_BC, score_BC[:, :1])
    reciprocal_B, in_top_B = rank_B.reciprocal(), rank_B <= TOP_K
    terms = reciprocal_B, in_top_B * compute_discounts(rank_B), in_top_B * reciprocal_B
    return torch.stack([term.sum() for term in terms])


def compute_ranking_metrics(
    score: ScoreFunction,
    get_training_items: Callable[[int], np.ndarray],
    item_count: int,
    held_out: pa.Table,
    all_held_out: pa.Table,
    scale: RatingScale,
    config: Config,
    progress: Progress,
) -> dict[str, float]:
    """Average NDCG and MRR over a seeded sample of the users in `held_out`.

    `held_out` must contain only ids that have training ratings. The `-ranking` metrics rank a
    user's latest held-out item among `NEGATIVE_COUNT` items that the user rated neither in training
    nor in `all_held_out`. The `-rating` metrics rank all items but the user's training items.
    """
    rng, settings = np.random.default_rng(config.seed), config.evaluation
    targets, excluded = _RatingsByUser(held_out), _RatingsByUser(all_held_out)
    users = rng.permutation(np.unique(targets.user))
    if not len(users):
        return {}

    def sample_candidates(user: int) -> _CandidateList:
        items, _, times = targets.get_columns(user)
        rated = np.union1d(get_training_items(user), excluded.get_columns(user)[0])
        candidates = np.append(items[-1], _sample_unrated_items(rated, item_count, rng))
        gains = (np.arange(len(candidates)) == 0).astype(float)
        return _CandidateList(user, times[-1], candidates, gains, gains > 0)

    def list_catalog(user: int) -> _CandidateList:
        items, ratings, times = targets.get_columns(user)
        candidates = np.delete(np.arange(item_count), get_training_items(user))
        indices = np.searchsorted(candidates, items)
        gains, is_relevant = np.zeros(len(candidates)), np.zeros(len(candidates), bool)
        gains[indices] = (ratings - min(scale.low, 0)).clip(min=0)
        is_relevant[indices] = ratings >= scale.low + RELEVANCE_THRESHOLD * (scale.high - scale.low)
        return _CandidateList(user, times[0], candidates, gains, is_relevant)

    metrics: dict[str, float] = {}
    for name, build_list, sample, list_size in (
        ("ranking", sample_candidates, users[: settings.ranking_users], NEGATIVE_COUNT + 1),
        ("rating", list_catalog, users[: settings.catalogue_users], item_count),
    ):
        results: list[tuple[float, float]] = []
        for lists in batched(map(build_list, sample), max(1, ROWS_PER_CALL // list_size)):
            results += _evaluate_lists(score, lists)
            if len(results) < len(sample):
                progress.log_message(f"ndcg-{name}: {len(results):,} of {len(sample):,} users")
        ndcg, mrr = np.mean(results, axis=0)
        metrics |= {f"ndcg@{TOP_K}-{name}": float(ndcg), f"mrr@{TOP_K}-{name}": float(mrr)}
    return metrics


def _sample_unrated_items(
    rated: np.ndarray, item_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample distinct items that are not in the sorted array `rated`, without listing them all."""
    rated = rated[(rated >= 0) & (rated < item_count)]
    unrated_count = item_count - len(rated)
    indices = rng.choice(unrated_count, min(NEGATIVE_COUNT, unrated_count), replace=False)
    return indices + np.searchsorted(rated - np.arange(len(rated)), indices, "right")


def _evaluate_lists(
    score: ScoreFunction, lists: tuple[_CandidateList, ...]
) -> Iterator[tuple[float, float]]:
    """Score all of `lists` in one call, and yield the NDCG and reciprocal rank of each."""
    users, times, items, gains, relevance = zip(*lists, strict=True)
    sizes = [*map(len, items)]
    requests = {"user": np.repeat(users, sizes), "item": np.concatenate(items)}
    scores = score(pa.record_batch(requests | {"time": np.repeat(times, sizes)}))
    return map(compute_ndcg_and_mrr, np.split(scores, np.cumsum(sizes)[:-1]), gains, relevance)


def compute_ndcg_and_mrr(
    scores: np.ndarray, gains: np.ndarray, is_relevant: np.ndarray
) -> tuple[float, float]:
    """Return NDCG and reciprocal rank of one user's candidates, truncated at `TOP_K`."""
    top = np.lexsort((gains, -scores))[:TOP_K]
    discounts = compute_discounts(torch.arange(1, len(top) + 1, dtype=torch.float64)).numpy()
    ideal = np.sort(gains)[::-1][:TOP_K] @ discounts
    ndcg = gains[top] @ discounts / ideal if ideal else 0.0
    return ndcg, 1 / (1 + is_relevant[top].argmax()) if is_relevant[top].any() else 0.0


class _RatingsByUser:
    """Ratings sorted by user and then by time, with missing timestamps first."""

    def __init__(self, ratings: pa.Table) -> None:
        order = np.lexsort((ratings["time"].fill_null(-np.inf), ratings["user"]))
        self.user = np.asarray(ratings["user"])[order]
        self._columns = [np.asarray(ratings[name])[order] for name in ("item", "rating", "time")]

    def get_columns(self, user: int) -> list[np.ndarray]:
        """Return the items, ratings and times of `user`."""
        rows = slice(*np.searchsorted(self.user, np.array([user, user + 1], self.user.dtype)))
        return [column[rows] for column in self._columns]
