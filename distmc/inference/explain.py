"""Attribution of a subgraph model's prediction to individual ratings, by perturbation."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from distmc.config import Config
from distmc.dataset.prepared import create_sampler
from distmc.graph.csr import make_readonly
from distmc.models.scorer import Scorer, build_requests
from distmc.runtime.arrow import get_list_column


def compute_effects(scorer: Scorer, config: Config, user: int, item: int, time: float) -> pa.Table:
    """Return `user, item, rating, effect` for the user's and the item's ratings in their subgraph.

    A rating's effect is the prediction minus the prediction with that rating replaced by the level
    nearest to the mean. Rows are sorted by descending absolute effect, and ids are indices.
    """
    context, request = scorer.context, build_requests(np.array([user]), np.array([item]), time)
    graph, scale = context.graph, context.scale
    sampler = create_sampler(config, graph, scale, context.training_extent)
    assert sampler is not None
    subgraph = sampler.extract_subgraphs(request)
    users, items = (get_list_column(subgraph, name)[1][1:].tolist() for name in ("users", "items"))
    pairs = [*((user, other) for other in items), *((other, item) for other in users)]

    levels = [adjacency.levels.copy() for adjacency in graph.adjacencies]
    by_user, by_item = (
        adjacency._replace(levels=make_readonly(writable.view()))
        for adjacency, writable in zip(graph.adjacencies, levels, strict=True)
    )
    perturbed = replace(context, graph=graph._replace(by_user=by_user, by_item=by_item))
    mean_level = scale.find_levels(np.array(scale.mean))
    (prediction,) = scorer.predict(request).prediction
    rows = []
    for u, i in pairs:
        user_edge = by_user.indptr[u] + by_user.get_neighbors(u).searchsorted(i)
        item_edge = by_item.indptr[i] + by_item.get_neighbors(i).searchsorted(u)
        level, effect = levels[0][user_edge], 0.0
        if level != mean_level:
            levels[0][user_edge] = levels[1][item_edge] = mean_level
            effect = prediction - scorer.with_context(perturbed).predict(request).prediction[0]
            levels[0][user_edge] = levels[1][item_edge] = level
        rows.append({"user": u, "item": i, "rating": scale.levels[level], "effect": effect})
    rows.sort(key=lambda row: -abs(row["effect"]))
    types = {"user": pa.int32(), "item": pa.int32(), "rating": pa.float64(), "effect": pa.float64()}
    return pa.Table.from_pylist(rows, pa.schema(types))
