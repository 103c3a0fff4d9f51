from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distmc.data.rating_scale import RatingScale
from distmc.dataset.shard_store import ShardId, open_shards, scan_shards, write_shard_manifest
from distmc.dataset.shards import SampledShards
from distmc.graph.build import build_graph
from distmc.graph.csr import Extent
from distmc.runtime.executor import map_parallel
from distmc.sampling.subgraph_format import decode_edges
from distmc.sampling.uniform import UniformSubgraphSampler
from distmc.storage.directory import StorageDirectory
from tests.support import STARS, extract_subgraphs, make_encoded_table


def mix_bits(state):
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def extract_reference_subgraph(triples, user, item, limit, seed=0, pass_index=0):
    """Return a subgraph's users, items and (user, item, level) edges, in pure Python."""
    level = {(u, i): r - 1 for u, i, r in triples if (u, i) != (user, item)}

    def sample_neighbors(population, node, target, salt):
        state = mix_bits(mix_bits(seed << 32 | pass_index) ^ (node << 33 | target << 1 | salt))
        selected = set(range(len(population))) if len(population) <= limit else set()
        while len(selected) < min(limit, len(population)):
            upper = len(population) - limit + len(selected)
            draw = mix_bits(state + len(selected)) % (upper + 1)
            selected.add(upper if draw in selected else draw)
        return [target] + [sorted(population)[index] for index in sorted(selected)]

    users = sample_neighbors([u for u, i in level if i == item], item, user, 0)
    items = sample_neighbors([i for u, i in level if u == user], user, item, 1)
    return users, items, [(u, i, level[u, i]) for u in users for i in items if (u, i) in level]


def decode_subgraphs(rows):
    zeros = np.zeros(len(rows), np.int64)
    offsets, *columns = decode_edges(rows, zeros, zeros)
    subgraphs = []
    for g, row in enumerate(rows.to_pylist()):
        users, items = row["users"], row["items"]
        edges = zip(*(values[offsets[g] : offsets[g + 1]] for values in columns), strict=True)
        subgraphs.append((users, items, [(users[u], items[i], r) for u, i, r in edges]))
    return subgraphs


def generate_triples(seed, users, items):
    rng = np.random.default_rng(seed)
    cells = np.argwhere(rng.random((users, items)) < np.outer(rng.random(users), rng.random(items)))
    return [(u, i, int(rng.integers(1, 6))) for u, i in rng.permutation(cells).tolist()] or [
        (0, 0, 1)
    ]


@given(
    users=st.integers(1, 25),
    items=st.one_of(st.integers(1, 25), st.just(400)),  # long rows are searched, not scanned
    limit=st.sampled_from([1, 2, 5, 100, 300]),
    seed=st.integers(0, 2**32 - 1),
    pass_index=st.integers(0, 3),
)
def test_subgraphs_match_reference(users, items, limit, seed, pass_index):
    triples = generate_triples(seed, users, items)
    unrated = np.random.default_rng(seed).integers([0, 0, 1], [users, items, 6], (4, 3)).tolist()
    pairs = triples[:6] + unrated
    rows = extract_subgraphs(triples, pairs, users, items, limit, seed, pass_index)
    assert decode_subgraphs(rows) == [
        extract_reference_subgraph(triples, u, i, limit, seed, pass_index) for u, i, _ in pairs
    ]


@pytest.mark.parametrize("level_count", [16, 17, 128])
def test_cell_encoding_round_trips_many_levels_and_long_gaps(level_count):
    values = tuple(map(float, range(1, level_count + 1)))
    triples = [(0, item, level_count) for item in range(600)]
    triples += [(u, i, 1 + (u + i) % level_count) for u in range(1, 600) for i in (0, u)]
    graph = build_graph(
        make_encoded_table(triples), 600, 600, RatingScale(values, (1,) * level_count, values)
    )
    rows = UniformSubgraphSampler(graph, level_count, 1000, 0, graph.extent).extract_subgraphs(
        make_encoded_table([(0, 0, 1)]).to_batches()[0]
    )
    assert decode_subgraphs(rows) == [extract_reference_subgraph(triples, 0, 0, 1000)]


@pytest.mark.parametrize("thread_count", [1, 2, 7])
def test_stored_shards_match_reference_for_any_thread_count(thread_count, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.runtime.executor.get_thread_count", lambda: thread_count)
    triples = generate_triples(1, 40, 30)
    sampler = UniformSubgraphSampler(
        build_graph(make_encoded_table(triples), 40, 30, STARS), 5, 4, 9, Extent(40, 30, ())
    )
    source = SampledShards(
        make_encoded_table(triples), 1, 2, get_sampler=lambda: sampler, training=True
    )
    directory = StorageDirectory(tmp_path)
    shard_ids = {ShardId("train", *ids) for ids in product(range(2), range(len(source.sizes)))}
    write_through = replace(scan_shards(directory, "train", source), write_through=shard_ids)
    reads = product(range(len(source.sizes)), range(source.pass_count))
    list(map_parallel(lambda read: write_through.read_shard(*read), reads))
    write_shard_manifest(directory, {}, [write_through])
    stored = open_shards(directory)["train"]
    assert len(stored.sizes) > thread_count
    for pass_index in range(2):
        actual = [
            row
            for s in range(len(stored.sizes))
            for row in decode_subgraphs(stored.read_shard(s, pass_index))
        ]
        assert actual == [
            extract_reference_subgraph(triples, u, i, 4, 9, pass_index) for u, i, _ in triples
        ]


@given(seed=st.integers(0, 1000), limit=st.sampled_from([2, 100]))
def test_target_rating_does_not_leak_into_its_subgraph(seed, limit):
    (user, item, rating), *others = [*generate_triples(seed, 15, 15), (15, 15, 3)]
    inputs = [
        extract_subgraphs(others + target, [(user, item, 0)], 16, 16, limit)
        for target in ([], [(user, item, rating)], [(user, item, rating % 5 + 1)])
    ]
    assert inputs[0].equals(inputs[1])
    assert inputs[0].equals(inputs[2])


def test_neighbors_are_resampled_uniformly_in_each_pass():
    triples = [(user, 0, 3) for user in range(16)]
    sampler = UniformSubgraphSampler(
        build_graph(make_encoded_table(triples), 16, 1, STARS), 5, 10, 0, Extent(16, 1, ())
    )
    pair = make_encoded_table([(7, 0, 3)]).to_batches()[0]
    counts = Counter(
        u for n in range(1500) for u in sampler.extract_subgraphs(pair, n)["users"][0].as_py()[1:]
    )
    assert counts.keys() == set(range(16)) - {7}
    assert all(count == pytest.approx(1000, abs=75) for count in counts.values())


def test_high_degree_nodes_are_sampled_from_full_row_up_to_limit():
    size = 1_000_000  # user 0 rated every item, and every user rated item 0
    indices = np.arange(1, size)
    user, item = np.r_[0, indices, 0 * indices], np.r_[0, 0 * indices, indices]
    triples = np.c_[user, item, np.full(len(user), 4)]
    (users, items, edges), (_, second_items, second_edges) = decode_subgraphs(
        extract_subgraphs(triples, [(0, 0, 4), (5, 9, 4)], size, size)
    )
    assert (len(set(users)), len(set(items)), len(edges)) == (101, 101, 200)
    assert min(max(users), max(items)) > 0.9 * size
    assert (second_items, second_edges) == ([9, 0], [(5, 0, 3), (0, 9, 3), (0, 0, 3)])


def test_out_of_range_pairs_raise_index_error():
    for pair in ((-1, 0, 1), (0, 1, 1)):
        with pytest.raises(IndexError):
            extract_subgraphs([(0, 0, 1)], [pair], 1, 1)
