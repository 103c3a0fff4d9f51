import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from distmc.config import load_config
from distmc.evaluation.ranking import compute_ndcg_and_mrr, compute_ranking_metrics
from distmc.runtime.progress import Progress
from tests.support import STARS, make_encoded_table


@given(st.integers(2, 40), st.integers(0, 99))
def test_ndcg_matches_scikit_learn(size, seed):
    rng = np.random.default_rng(seed)
    scores, gains = rng.random(size), rng.integers(0, 6, size) * (rng.random(size) < 0.4)
    ndcg, _ = compute_ndcg_and_mrr(scores, gains, gains >= 4)
    assert ndcg == pytest.approx(ndcg_score([gains], [scores], k=10))


def test_ties_rank_relevant_item_last():
    gains = np.array([1.0, 0, 0, 0])
    assert compute_ndcg_and_mrr(np.array([5, 5, 5, 1]), gains, gains > 0) == (0.5, 1 / 3)


@given(st.sets(st.integers(-1, 160)), st.integers(0, 99))
def test_negatives_match_sampling_from_the_list_of_unrated_items(rated, seed):
    requested = []

    def score_requests(requests):
        requested.append(requests["item"].to_pylist())
        return np.zeros(len(requests))

    held_out = make_encoded_table([(0, 7, 5, 0), *((0, item, 5, 0) for item in rated)])
    data = (lambda user: np.array([0, 149]), 150, held_out[:1], held_out, STARS)
    compute_ranking_metrics(
        score_requests, *data, load_config("biases", {"seed": seed}), Progress()
    )
    unrated = sorted(set(range(1, 149)) - rated - {7})
    expected = np.random.default_rng(seed).choice(unrated, min(99, len(unrated)), replace=False)
    assert requested == [[7, *expected], [*range(1, 149)]]


def test_ranking_metrics_match_worked_example():
    # A lower index scores higher. The user's items are 0 (train), 1 (valid), and 5 then 3 (test).
    times = []

    def score_requests(requests):
        times.append(set(requests["time"].to_pylist()))
        return -np.asarray(requests["item"])

    held_out = make_encoded_table([(0, 1, 5, 0), (0, 3, 2, 9), (0, 5, 4, 1)])
    data = (lambda user: np.array([0]), 50, held_out[1:], held_out, STARS)
    actual = compute_ranking_metrics(score_requests, *data, load_config(), Progress())
    assert times == [{9}, {1}]
    assert actual == pytest.approx(
        {
            "ndcg@10-ranking": 1 / np.log2(3),  # only item 2 outranks item 3
            "mrr@10-ranking": 1 / 2,
            "ndcg@10-rating": (2 / np.log2(4) + 4 / np.log2(6)) / (4 + 2 / np.log2(3)),
            "mrr@10-rating": 1 / 5,  # only item 5 is relevant
        }
    )
