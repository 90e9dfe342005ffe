"""Correlation between rows, with statsmodels' conventions for clusters and HAC."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from statsmodels.stats.sandwich_covariance import S_hac_simple

from modalnls._typing import Floats, Indices


@dataclass(frozen=True)
class Clusters:
    """One or two sets of cluster codes, each running from 0 without gaps, and their labels."""

    codes: tuple[Indices, ...]
    use_correction: bool = True
    labels: tuple[Any, ...] = ()

    @property
    def counts(self) -> list[int]:
        """The number of clusters in each set."""
        return [int(codes.max()) + 1 for codes in self.codes]

    @property
    def df(self) -> float:
        """G - 1, for the set with fewer clusters."""
        return min(self.counts) - 1

    @cached_property
    def _signed(self) -> list[tuple[int, Indices]]:
        parts = [(1, codes) for codes in self.codes]
        if len(parts) == 2:
            pairs = self.codes[0].astype(np.int64) * self.counts[1] + self.codes[1]
            parts.append((-1, np.unique(pairs, return_inverse=True)[1]))
        return parts

    def meat(self, scores: Floats) -> Floats:
        """Sum the scores within clusters; two ways, add both and subtract their intersection."""
        total = np.zeros((scores.shape[1],) * 2)
        for sign, codes in self._signed:
            sums = np.array([np.bincount(codes, column) for column in scores.T])
            count = int(codes.max()) + 1
            sums = sums.reshape(scores.shape[1], count)
            total += sign * (count / (count - 1) if self.use_correction else 1) * (sums @ sums.T)
        return total

    def correction(self, n: int, parameters: int) -> float:
        """The rest of Stata's small-sample factor."""
        return (n - 1) / (n - parameters) if self.use_correction else 1.0


@dataclass(frozen=True)
class Autocorrelation:
    """Newey and West's estimator, for `rows` rows; `order` puts them in the order of time."""

    maxlags: int
    rows: int
    use_correction: bool = False
    order: Indices | None = None

    @property
    def df(self) -> float:
        """The equivalent degrees of freedom of Bartlett's window; selection alone uses them."""
        return 1.5 * self.rows / (self.maxlags + 1)

    def meat(self, scores: Floats) -> Floats:
        """Add the scores' autocovariances under Bartlett's weights."""
        ordered = scores if self.order is None else scores[self.order]
        return np.asarray(S_hac_simple(ordered, nlags=self.maxlags))

    def correction(self, n: int, parameters: int) -> float:
        """The optional small-sample factor."""
        return n / (n - parameters) if self.use_correction else 1.0
