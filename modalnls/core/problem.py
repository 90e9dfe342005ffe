"""A mean function on rows: its values, residuals and Jacobian."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import invert
from modalnls.core.rows import MANY_ROWS, Rows
from modalnls.functions.base import MeanFunction


@dataclass(frozen=True, eq=False)
class Problem:
    """What is to be fitted, before a loss is chosen.

    Attributes
    ----------
    bounds : tuple of two ndarrays, or None
        The parameters' lower and upper limits.
    spread : ndarray or None
        Each row's fitted relative spread v, which comes on top of the user's weights.
    """

    g: MeanFunction
    rows: Rows
    bounds: tuple[Floats, Floats] | None = None
    spread: Floats | None = None

    def __len__(self) -> int:
        return len(self.rows.y)

    @cached_property
    def precision(self) -> Floats:
        """What makes the rows' errors alike: sqrt(weight) / v."""
        return (
            self.rows.root_weights if self.spread is None else self.rows.root_weights / self.spread
        )

    @cached_property
    def squared_response(self) -> Floats:
        """The square of y times the precision, which sets the loss's rounding error."""
        return (self.rows.y * self.precision) ** 2

    def with_spread(self, spread: Floats | None) -> "Problem":
        """Replace the fitted spread."""
        return self if spread is self.spread else replace(self, spread=spread)

    def weighted(self, weights: Floats) -> "Problem":
        """Multiply each row's weight, and leave out the rows with next to none."""
        spread = (1.0 if self.spread is None else self.spread) / np.sqrt(np.maximum(weights, 1e-6))
        return self.with_spread(spread).subset(weights > 1e-6)

    def counted(self, counts: Floats) -> "Problem":
        """Multiply how often each row counts."""
        counts = counts if self.rows.counts is None else counts * self.rows.counts
        return replace(self, rows=replace(self.rows, counts=counts / counts.mean()))

    def subset(self, chosen: Indices | Mask) -> "Problem":
        """Keep the rows at these positions, or where this mask is true."""
        if chosen.dtype == bool and chosen.all():
            return self
        spread = None if self.spread is None else self.spread[chosen]
        return Problem(self.g, self.rows.subset(chosen), self.bounds, spread)

    def thinned(self, size: int) -> "Problem":
        """Return at most `size` rows, evenly spaced over the responses."""
        return self if len(self) <= size else self.subset(self.rows.spaced(size))

    def clip(self, beta: Floats) -> Floats:
        """Move `beta` inside the bounds."""
        return beta if self.bounds is None else np.clip(beta, *self.bounds)

    def fitted(self, beta: Floats) -> Floats:
        """Return g for each row."""
        return self.rows.apply(lambda X: self.g.value(X, beta))

    def residuals(self, beta: Floats) -> Floats:
        """Return the residuals at `beta`, as `around` does."""
        return self.around(self.fitted(beta))

    def around(self, fitted: Floats) -> Floats:
        """Return the residuals times the precision; infinite where g is undefined."""
        residuals = (self.rows.y - fitted) * self.precision
        residuals[np.isnan(residuals)] = np.inf
        return residuals

    def factored(
        self, beta: Floats, free: Indices
    ) -> Iterator[tuple[slice, Floats, Floats, Floats, Indices | None]]:
        """Yield each block's place, its g, and J as a factor for each row times a matrix.

        J is g's gradient times the precision. Last comes which of the matrix's rows are meant.
        """
        for span, X, chosen in self.rows.stretches():
            value, slope, matrix = self.g.factored(X, beta, free)
            if chosen is not None:
                value, slope = value[chosen], None if slope is None else slope[chosen]
            precision = self.precision[span]
            yield span, value, precision if slope is None else precision * slope, matrix, chosen

    def jacobians(self, beta: Floats, free: Indices) -> Iterator[tuple[slice, Floats]]:
        """Yield J block by block, with zeros in rows where it is not finite."""
        for span, _, factor, matrix, chosen in self.factored(beta, free):
            jacobian = scaled(matrix, chosen, factor)
            if not np.vdot(jacobian, jacobian) < 1e290:
                jacobian[~(np.abs(jacobian) < 1e140).all(axis=1)] = 0.0
            yield span, jacobian

    def jacobian(self, beta: Floats, free: Indices) -> Floats:
        """Return J for every row at once."""
        jacobian = np.empty((len(self), len(free)))
        for span, block in self.jacobians(beta, free):
            jacobian[span] = block
        return jacobian

    def gram(self, beta: Floats, free: Indices, weights: Floats) -> Floats:
        """Return J' diag(weights) J, for weights that are not negative."""
        return self._gram(self.jacobians(beta, free), free, weights)

    def _gram(
        self, blocks: Iterable[tuple[slice, Floats]], free: Indices, weights: Floats
    ) -> Floats:
        total = np.zeros((len(free), len(free)))
        for span, jacobian in blocks:
            half = jacobian * np.sqrt(weights[span, None])
            total += half.T.dot(half)
        if self.g.ridge is not None:
            total += self.g.ridge[:, free].T @ self.g.ridge[:, free]
        return total

    def prediction_variance(self, beta: Floats, free: Indices, gram: Floats) -> Floats:
        """Return each fitted value's variance over the error's; times its weight, its leverage."""
        return _variances(self.jacobians(beta, free), gram)

    def own_variance(self, beta: Floats, free: Indices, weights: Floats) -> Floats:
        """Return the `prediction_variance` in a fit to these rows, with these weights."""
        if len(self) > MANY_ROWS:
            return self.prediction_variance(beta, free, self.gram(beta, free, weights))
        blocks = list(self.jacobians(beta, free))
        return _variances(blocks, self._gram(blocks, free, weights))


def _variances(blocks: Iterable[tuple[slice, Floats]], gram: Floats) -> Floats:
    inverse = invert(gram)
    parts = [np.einsum("ij,ij->i", J.dot(inverse), J) for _, J in blocks]
    return np.maximum(np.concatenate(parts), 0.0)


def scaled(matrix: Floats, chosen: Indices | None, factor: Floats) -> Floats:
    """Multiply out what `Problem.factored` yields."""
    return (matrix if chosen is None else matrix.take(chosen, axis=0)) * factor[:, None]
