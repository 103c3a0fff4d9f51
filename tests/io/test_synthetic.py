import pytest

from distmc.io import synthetic
from tests.support import make_demo_frame


@pytest.mark.parametrize("size", [synthetic.MIN_RATINGS, 1234, 50_000])
def test_generator_yields_exact_count_of_distinct_pairs(size, monkeypatch):
    monkeypatch.setattr(synthetic, "USERS_PER_CHUNK", 700)
    frame = make_demo_frame(size)
    assert len(frame) == len(frame.drop_duplicates(["user", "item"])) == size
    assert set(frame.rating) == {1, 2, 3, 4, 5}
    assert frame.equals(make_demo_frame(size))


def test_degrees_are_heavy_tailed_and_ids_have_biases():
    frame = make_demo_frame(200_000)
    for node_type in ("user", "item"):
        degree = frame[node_type].value_counts()
        assert degree.max() > 20 * degree.median()
        means = frame.groupby(node_type).rating.mean()[degree[degree >= 100].index]
        assert means.std() > 0.3
