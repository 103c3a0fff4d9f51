"""The rating scale: the ordered values that ratings take."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from distmc.errors import DistmcError
from distmc.io.limits import MAX_LEVELS

QUANTILE_COUNT = 32  # levels of a scale that has more than MAX_LEVELS distinct ratings
RELATION_BIN_COUNT = 5  # maximum number of edge types for message passing
KNOT_COUNT = 12  # maximum degrees of freedom of a learned function of the level


@dataclass(frozen=True)
class RatingScale:
    """The rating `levels` in ascending order, each of which occurs in the training data.

    `counts` and `means` summarize the training ratings nearest to each level. They are model
    constants, not features: adding ratings to the graph does not update them.
    """

    levels: tuple[float, ...]
    counts: tuple[int, ...]
    means: tuple[float, ...]

    @classmethod
    def from_histogram(cls, values: np.ndarray, counts: np.ndarray) -> Self:
        """Build the scale of ratings with the sorted, distinct `values`.

        The levels are the `values`, or their quantiles if there are more than MAX_LEVELS.
        """
        if len(values) <= MAX_LEVELS:
            return cls(tuple(values.tolist()), tuple(counts.tolist()), tuple(values.tolist()))
        totals, fractions = counts.cumsum(), np.linspace(0, 1, QUANTILE_COUNT).tolist()
        ranks = [math.ceil(Fraction(repr(fraction)) * int(totals[-1])) for fraction in fractions]
        levels = np.unique(values[totals.searchsorted(ranks)])
        starts = [0, *values.searchsorted((levels[1:] + levels[:-1]) / 2, "right")]
        sizes, sums = (np.add.reduceat(terms, starts) for terms in (counts, values * counts))
        return cls(*(tuple(array.tolist()) for array in (levels, sizes, sums / sizes)))

    @classmethod
    def from_dict(cls, fields: dict[str, list]) -> Self:
        """Rebuild a scale from `dataclasses.asdict` output after a JSON round trip."""
        return cls(**{name: tuple(values) for name, values in fields.items()})

    def require_levels(self) -> None:
        """Raise `DistmcError` if the scale has fewer than two levels."""
        if len(self) < 2:
            raise DistmcError(
                f"every rating is {self.low:g}, but distmc requires at least two rating levels; "
                "implicit feedback is not supported"
            )

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self.levels)

    @property
    def low(self) -> float:
        return self.levels[0]

    @property
    def high(self) -> float:
        return self.levels[-1]

    @cached_property
    def midpoints(self) -> np.ndarray:
        return (self.values[1:] + self.values[:-1]) / 2

    @property
    def frequencies(self) -> np.ndarray:
        return np.asarray(self.counts) / sum(self.counts)

    @cached_property
    def mean(self) -> float:
        return float(self.frequencies @ self.means)

    @cached_property
    def std(self) -> float:
        return float(self.frequencies @ (np.asarray(self.means) - self.mean) ** 2) ** 0.5

    @property
    def z_scores(self) -> np.ndarray:
        """The standardized mean rating of each level, which models take as input."""
        return ((np.asarray(self.means) - self.mean) / self.std).astype(np.float32)

    @property
    def relation_bins(self) -> np.ndarray:
        """The edge type of each level.

        It is the level's index, or its quantile bin if there are more than RELATION_BIN_COUNT
        levels.
        """
        if len(self) <= RELATION_BIN_COUNT:
            return np.arange(len(self), dtype=np.uint8)
        return (self._percentiles * RELATION_BIN_COUNT).astype(np.uint8)

    @property
    def basis(self) -> np.ndarray:
        """The (knot, level) basis matrix for learned functions of the level.

        It is the identity, or a linear spline basis if there are more than KNOT_COUNT levels.
        """
        if len(self) <= KNOT_COUNT:
            return np.eye(len(self))
        knots = np.linspace(0, 1, KNOT_COUNT)
        return np.array([np.interp(self._percentiles, knots, peak) for peak in np.eye(KNOT_COUNT)])

    @property
    def _percentiles(self) -> np.ndarray:
        return self.frequencies.cumsum() - self.frequencies / 2

    @property
    def random_guess_mae(self) -> float:
        """NMAE's denominator: the MAE of uniform random guesses on uniform random ratings."""
        return float(np.abs(self.values[:, None] - self.values).mean())

    def find_levels(self, ratings: np.ndarray) -> np.ndarray:
        """Return the index of the level nearest to each rating."""
        return np.searchsorted(self.midpoints, ratings).astype(np.uint8)
