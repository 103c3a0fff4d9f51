"""The weights of a previous model, for a warm start."""

from typing import NamedTuple

import numpy as np

from distmc.errors import DistmcError


class InitialWeights(NamedTuple):
    weights: dict[str, np.ndarray]
    rows: tuple[np.ndarray, np.ndarray]  # each user's and item's index in `weights`, or -1 if new

    def copy_weight(self, name: str, target: np.ndarray, node_type: int | None = None) -> None:
        """Copy the weight `name` into `target`; raise `DistmcError` on a mismatch.

        The weight must exist and have the shape of `target`, except that with a `node_type` (0 for
        users, 1 for items), the row counts may differ: rows are matched by id, and the rows of new
        ids are left unchanged.
        """
        source, axes = self.weights.get(name), slice(node_type is not None, None)
        if source is None or source.shape[axes] != target.shape[axes]:
            raise DistmcError(
                f"--from: that run has no weight {name} of this shape; use the same model settings"
            )
        if node_type is None:
            target[...] = source
        else:
            rows = np.flatnonzero(self.rows[node_type] >= 0)
            target[rows] = source[self.rows[node_type][rows]]
