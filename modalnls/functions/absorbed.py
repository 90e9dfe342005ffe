"""An index model with fixed effects, which follow the slopes as their best fit does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.functions.base import MeanFunction, Parameter
from modalnls.functions.index import IndexFunction, Linear, linear


@dataclass(frozen=True, eq=False, repr=False)
class Absorbed(MeanFunction):
    """g = link(X @ beta + effects), where each level's effect is `levels - slopes @ beta`.

    The Jacobian is thus that of the columns less what the effects explain of them. X ends with a
    column for each factor, which holds the row's place among all the factors' levels. The place -1
    stands for an average level.

    Attributes
    ----------
    columns : ndarray
        The column of X that each parameter multiplies.
    sizes : tuple of int
        Each factor's number of levels.
    rank : int
        How many of the effects are identified.
    variances : ndarray
        Each effect's variance, in error variances.
    kept : ndarray or None
        In a restricted model, the positions of its parameters in the full one.
    """

    inner: IndexFunction
    columns: Indices
    sizes: tuple[int, ...]
    rank: int
    levels: Floats
    slopes: Floats
    variances: Floats
    kept: Indices | None = None

    has_local_optima = False

    @classmethod
    def of(
        cls, inner: IndexFunction, columns: Indices, sizes: Sequence[int], rank: int
    ) -> "Absorbed":
        """Start with every effect at zero."""
        zeros = np.zeros(sum(sizes) + 1)
        slopes = np.zeros((len(zeros), len(columns)))
        return cls(inner, columns, tuple(sizes), rank, zeros, slopes, zeros)

    def __post_init__(self) -> None:
        vars(self).update(name=self.inner.name, label_columns=len(self.sizes))

    @property
    def absorbed_df(self) -> int:
        return self.rank

    def restricted(self, kept: Indices, size: int) -> "Absorbed":
        return replace(self, columns=self.columns[kept], slopes=self.slopes[:, kept], kept=kept)

    def split(self) -> tuple[IndexFunction, MeanFunction]:
        return self.inner, replace(self, inner=linear)

    def places(self, X: Floats) -> Indices:
        """Return the rows' places, with a row for each factor."""
        return np.ascontiguousarray(X[:, -len(self.sizes) :].T, dtype=np.intp)

    def effects(self, beta: Floats) -> Floats:
        """Return every level's effect."""
        return np.asarray(self.levels - self.slopes @ beta)

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return [Parameter(columns[j], j) for j in self.columns.tolist()]

    def _within(self, X: Floats, beta: Floats) -> tuple[Floats, Floats]:
        """Return the index, and the columns less their effects."""
        within, levels = X.take(self.columns, axis=1), np.zeros(len(X))
        for places in self.places(X):
            within -= self.slopes.take(places, axis=0)
            levels += self.levels.take(places)
        return within @ beta + levels, within

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.inner.link(self._within(X, beta)[0])

    def factored(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Any, Floats]:
        index, within = self._within(X, beta)
        value = self.inner.link(index)
        return (
            value,
            self.inner.slope(index, value),
            within if len(free) == len(beta) else within[:, free],
        )

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value, slope, columns = self.factored(X, beta, free)
        return value, columns if slope is None else slope[:, None] * columns

    def bend(self, X: Floats, beta: Floats) -> Floats:
        return self.inner.bend(self._within(X, beta)[0][:, None], np.ones(1))

    def slope(self, X: Floats, beta: Floats) -> Floats:
        """Return g's derivative by an effect."""
        if isinstance(self.inner, Linear):
            return np.ones(len(X))
        return np.asarray(self.factored(X, beta, self.columns[:0])[1])

    def absorbed_variance(self, X: Floats, beta: Floats) -> Floats:
        return np.asarray(self.variances[self.places(X)].sum(axis=0) * self.slope(X, beta) ** 2)
