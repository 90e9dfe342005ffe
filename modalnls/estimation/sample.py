"""The rows that a fit sees, and the sums over them that the solver needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.losses import Loss
from modalnls.functions.base import MeanFunction

# Rows are visited in blocks of about this many cells, which stay in the processor's cache.
BLOCK_CELLS = 1 << 17
# A subset of at most this many cells is copied once; a larger one is read through an index.
_COPY_CELLS = 1 << 22
# Residuals this small beside a typical response are rounding error.
_RESOLUTION = 1e-11


class Expansion(NamedTuple):
    """The loss near `beta`: about `loss - score @ step + step @ gram @ step / 2`.

    `variance` turns `step @ gram @ step` into squared standard errors, and `magnitude` is the
    weighted sum of squared responses, which sets the rounding error.
    """

    beta: Floats
    loss: float
    score: Floats
    gram: Floats
    variance: float
    magnitude: float
    newton: bool


@dataclass(frozen=True)
class Sample:
    """A mean function with its data.

    Attributes
    ----------
    y, precision : ndarray, shape (n,)
        The response, and 1 / v, the inverse of each row's relative spread.
    X : ndarray
        The columns. Where `rows` is given, it says which rows of X belong to this sample.
    bounds : tuple of two ndarrays, or None
        The parameters' lower and upper limits.
    mass_point : float or None
        A value shared by so many responses that they must not set the scale.
    """

    g: MeanFunction
    y: Floats
    X: Floats
    precision: Floats
    bounds: tuple[Floats, Floats] | None = None
    mass_point: float | None = None
    rows: Indices | None = None

    def __len__(self) -> int:
        return len(self.y)

    def subset(self, chosen: Indices | Mask) -> "Sample":
        """Keep the rows at these positions, or where this mask is true."""
        if chosen.dtype == bool:
            if chosen.all():
                return self
            chosen = np.flatnonzero(chosen)
        rows = chosen if self.rows is None else self.rows[chosen]
        part = {"y": self.y[chosen], "precision": self.precision[chosen]}
        if len(rows) * self.X.shape[1] <= _COPY_CELLS:
            return replace(self, X=self.X[rows], rows=None, **part)  # type: ignore[arg-type]
        return replace(self, rows=rows, **part)  # type: ignore[arg-type]

    def reweighted(self, factor: Floats) -> "Sample":
        """Multiply each row's precision by `factor`."""
        return replace(self, precision=self.precision * factor)

    def clip(self, beta: Floats) -> Floats:
        """Move `beta` inside the bounds."""
        return beta if self.bounds is None else np.clip(beta, *self.bounds)

    @cached_property
    def resolution(self) -> float:
        """The smallest residual scale that is not rounding error."""
        sizes = np.abs(self.y * self.precision)
        sizes = sizes[sizes > 0]
        return _RESOLUTION * (median(sizes) if len(sizes) else 1.0)

    @cached_property
    def order(self) -> Indices:
        """An order of the rows that is free of their position and the columns' order and units."""
        order = np.argsort(self.y)
        if (np.diff(self.y[order]) > 0).all():
            return order
        inverse = sum(np.abs(X).sum(axis=0) for _, X in self.blocks()) + np.zeros(self.X.shape[1])
        inverse = 1 / np.where(inverse > 0, inverse, 1.0)
        key = np.concatenate([X @ inverse for _, X in self.blocks()])
        return np.lexsort((key.astype(np.float32), self.y))

    def thinned(self, size: int) -> "Sample":
        """Return at most `size` rows, evenly spread over the responses."""
        if len(self) <= size:
            return self
        return self.subset(self.order[((np.arange(size) + 0.5) * len(self) / size).astype(int)])

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield each block's place among the rows, and its part of X."""
        length = max(BLOCK_CELLS // max(self.X.shape[1], 8), 1024)
        for first in range(0, len(self.y), length):
            span = slice(first, first + length)
            yield span, self.X[span] if self.rows is None else self.X[self.rows[span]]

    def columns(self) -> Floats:
        """Return this sample's rows of X."""
        return self.X if self.rows is None else self.X[self.rows]

    def fitted(self, beta: Floats) -> Floats:
        """Return g for each row."""
        parts = [self.g.value(X, beta) for _, X in self.blocks()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def residuals(self, beta: Floats) -> Floats:
        """Return r / v. A row where g is undefined counts as infinitely far away."""
        residuals = (self.y - self.fitted(beta)) * self.precision
        residuals[np.isnan(residuals)] = np.inf
        return residuals

    def jacobians(self, beta: Floats, free: Indices) -> Iterator[tuple[slice, Floats]]:
        """Yield J = G / v block by block, with zeros in rows where it is not finite."""
        for span, X in self.blocks():
            jacobian = self.g.linearize(X, beta, free)[1] * self.precision[span, None]
            if not np.abs(jacobian).max(initial=0.0) < 1e150:
                jacobian[~(np.abs(jacobian) < 1e150).all(axis=1)] = 0.0
            yield span, jacobian

    def jacobian(self, beta: Floats, free: Indices) -> Floats:
        """Return J for every row at once."""
        jacobian = np.empty((len(self), len(free)))
        for span, block in self.jacobians(beta, free):
            jacobian[span] = block
        return jacobian

    def gram(self, beta: Floats, free: Indices, weights: Floats) -> Floats:
        """Return J' diag(weights) J."""
        total = np.zeros((len(free), len(free)))
        for span, jacobian in self.jacobians(beta, free):
            total += jacobian.T @ (weights[span, None] * jacobian)
        if self.g.ridge is not None:
            total += self.g.ridge[:, free].T @ self.g.ridge[:, free]
        return total

    def reach(self, beta: Floats, free: Indices, weights: Floats) -> Floats:
        """Return each fitted value's variance over the error's; times its weight, its leverage."""
        inverse = invert(self.gram(beta, free, weights))
        parts = [np.einsum("ij,ij->i", J @ inverse, J) for _, J in self.jacobians(beta, free)]
        return np.maximum(np.concatenate(parts), 0.0)

    def expand(self, loss: Loss, beta: Floats, free: Indices, newton: bool) -> Expansion:
        """Sum the loss, its score and its Gram matrix; `newton` weighs by psi' in place of w."""
        total = squares = mass = magnitude = 0.0
        score, gram = np.zeros(len(free)), np.zeros((len(free), len(free)))
        for span, X in self.blocks():
            value, jacobian = self.g.linearize(X, beta, free)
            y, precision = self.y[span], self.precision[span]
            rho, psi, weight, curvature = loss.terms((y - value) * precision)
            factor = (curvature if newton else weight) * precision * precision
            part = jacobian.T @ (factor[:, None] * jacobian)
            if not np.isfinite(part.trace()):
                # A row that overflows is harmless once the loss has rejected it.
                jacobian = np.where((weight == 0)[:, None], 0.0, jacobian)
                part = jacobian.T @ (factor[:, None] * jacobian)
            gram += part
            score += (psi * precision) @ jacobian
            total += rho.sum()
            squares += float(psi @ psi)
            mass += weight.sum()
            magnitude += abs(float((factor * y) @ y))
        if self.g.ridge is not None:
            roughness, ridge = self.g.ridge @ beta, self.g.ridge[:, free]
            total += 0.5 * float(roughness @ roughness)
            score, gram = score - roughness @ ridge, gram + ridge.T @ ridge
        if not np.isfinite(total + gram.trace()):
            total = np.inf
        return Expansion(beta, total, score, gram, squares / (mass or 1.0), magnitude, newton)


def median(values: Floats) -> float:
    """The upper median, at a fraction of numpy's overhead."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def solve_definite(matrix: Floats, right: Floats, ridge: float = 1e-14) -> Floats | None:
    """Solve a positive semi-definite system, or return None if the matrix is indefinite.

    The ridge is relative to the diagonal, so the result does not depend on the parameters' units.
    """
    if not len(matrix):
        return right.copy()
    diagonal = matrix.diagonal()
    padded = matrix.copy()
    padded.flat[:: len(matrix) + 1] = diagonal * (1 + ridge) + 1e-100 * (diagonal == 0)
    _, solution, failed = lapack.dposv(padded, right)
    return None if failed else solution


def solve_gram(gram: Floats, right: Floats) -> Floats:
    """Solve with a matrix that is positive semi-definite but for rounding."""
    for ridge in (1e-14, 1e-11, 1e-8):
        solution = solve_definite(gram, right, ridge)
        if solution is not None:
            return solution
    return np.zeros_like(right)


def invert(gram: Floats) -> Floats:
    """Invert a positive semi-definite matrix; directions without information come out huge."""
    return solve_gram(gram, np.eye(len(gram)))
