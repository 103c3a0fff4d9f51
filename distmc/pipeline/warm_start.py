"""`--from`: initializes a run with the weights and ratings of a previous model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from distmc.config import Config, ReadOptions
from distmc.data.encoder import WarmStartPairs
from distmc.data.encoding import EncodedRatings
from distmc.errors import DistmcError
from distmc.inference.artifact import ModelArtifact
from distmc.models.initial_weights import InitialWeights
from distmc.runtime.arrow import get_column, pack_pairs
from distmc.storage.directory import compute_key
from distmc.storage.mmap import compute_checksum

BATCH_SIZE = 1 << 20


@dataclass(frozen=True)
class WarmStart:
    """The saved `model` that provides a run's initial weights and previous ratings."""

    model: ModelArtifact

    @cached_property
    def pairs(self) -> WarmStartPairs:
        """The ratings in the model's graph, with cache keys for its weights and for the graph."""
        model = self.model
        weight_sums = {name: compute_checksum(w.tobytes()) for name, w in model.weights.items()}
        graph_sums = [compute_checksum(array.data) for array in model.context.graph.by_user]
        for vocabulary in (model.users, model.items):
            graph_sums.append(compute_checksum("\0".join(vocabulary.raw_ids.to_pylist()).encode()))
        keys = compute_key(weight_sums), compute_key(graph_sums)
        return WarmStartPairs(*keys, len(model.context.graph.by_user.levels), self._read_pairs)

    @property
    def config(self) -> Config:
        """The model's config without `data.read`, which was specific to its input files."""
        data = self.model.config.data.model_copy(update={"read": ReadOptions()})
        return self.model.config.model_copy(update={"data": data})

    def require_same_models(self, config: Config) -> None:
        """Raise `DistmcError` unless `config` has the same members, of the same model types."""
        old, new = (
            {name: m.model.name for name, m in c.members.items()}
            for c in (self.model.config, config)
        )
        if old != new:
            raise DistmcError(f"--from: expected a run of {' + '.join(new)}, got {' + '.join(old)}")

    def get_initial_weights(self, member: str | None, ratings: EncodedRatings) -> InitialWeights:
        """Return the weights of the blend member `member`, or of the whole model if it is None.

        The result also maps each training id in `ratings` to its index in the saved model, or to
        -1. Raises `DistmcError` if the rating scales are incompatible.
        """
        model, prefix = self.model, f"{member}/" if member else ""
        old, new = model.context.scale, ratings.scale
        if len({(len(scale.basis), len(set(scale.relation_bins))) for scale in (old, new)}) > 1:
            raise DistmcError(
                f"--from: that run had {len(old)} levels from {old.low:g} to {old.high:g}, but "
                f"these ratings have {len(new)} from {new.low:g} to {new.high:g}; omit --from"
            )
        extent = model.context.training_extent
        users = model.users.encode_ids(ratings.get_ids("user")[: ratings.users])
        items = model.items.encode_ids(ratings.get_ids("item")[: ratings.items])
        user_rows = np.where(users < extent.user_count, users, -1)
        item_rows = np.where(items < extent.item_count, items, -1)
        weights = {
            k.removeprefix(prefix): w for k, w in model.weights.items() if k.startswith(prefix)
        }
        return InitialWeights(weights, (user_rows, item_rows))

    def _read_pairs(self) -> Iterator[pa.RecordBatch]:
        model, by_user = self.model, self.model.context.graph.by_user
        held_out = pack_pairs(*(get_column(model.held_out, name) for name in ("user", "item")))
        for start in range(0, len(by_user.neighbours), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            item = by_user.neighbours[rows]
            user = by_user.indptr.searchsorted(start + np.arange(len(item)), "right") - 1
            is_training = ~np.isin(pack_pairs(user, item), held_out)
            rating = model.context.scale.values[by_user.levels[rows]]
            time = by_user.times[rows] if len(by_user.times) else rating * np.nan
            ids = model.users.decode_ids(user), model.items.decode_ids(item)
            columns = [*ids, rating, pa.array(time, mask=~np.isfinite(time)), is_training]
            yield pa.record_batch(columns, WarmStartPairs.SCHEMA)
