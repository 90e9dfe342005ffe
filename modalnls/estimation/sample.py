"""The rows that a fit sees, and the sums over them that the solver needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.algebra import invert, median
from modalnls.estimation.losses import Loss
from modalnls.functions.base import MeanFunction

# Rows are visited in blocks of about this many cells, which stay in the processor's cache.
BLOCK_CELLS = 1 << 17
# A subset of at most this many cells is copied once; a larger one is read through an index.
_COPY_CELLS = 1 << 20
# Above this many rows a leverage is small, and the loss close to quadratic near its minimum.
MANY_ROWS = 5000
# With this many parameters too, a Gram matrix costs many times a score, so it is reused.
_MANY_PARAMETERS = 12
_COSTLY_GRAM = 1e8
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
    _memory: dict[str, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.y)

    def subset(self, chosen: Indices | Mask) -> "Sample":
        """Keep the rows at these positions, or where this mask is true."""
        mask = chosen if chosen.dtype == bool else None
        if mask is not None and mask.all():
            return self
        positions: Any = chosen if mask is None else np.flatnonzero(mask)
        rows = positions if self.rows is None else self.rows[positions]
        copied = len(rows) * self.X.shape[1] <= _COPY_CELLS
        alike = mask is not None and 2 * len(rows) > len(self)
        part = Sample(
            self.g,
            self.y[positions],
            self.X.take(rows, axis=0) if copied else self.X,
            self.precision[positions],
            self.bounds,
            self.mass_point,
            None if copied else rows,
            self._memory if alike else {},
        )
        if "_last" in vars(self):
            key, fitted = vars(self)["_last"]
            vars(part)["_last"] = key, fitted[positions]
        if alike:
            vars(part)["resolution"] = self.resolution
        if mask is not None and len(self) > MANY_ROWS:
            vars(part)["order"] = (np.cumsum(mask) - 1)[self.order[mask[self.order]]]
        return part

    def reweighted(self, factor: Floats) -> "Sample":
        """Multiply each row's precision by `factor`."""
        sample = replace(self, precision=self.precision * factor)
        shared = ("order", "_stretches", "_last")
        vars(sample).update({name: vars(self)[name] for name in shared if name in vars(self)})
        return sample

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

    @cached_property
    def _squares(self) -> Floats:
        return (self.y * self.precision) ** 2

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield each block's place among the rows, and its part of X."""
        for span, X, chosen in self._stretches:
            yield span, X() if callable(X) else X if chosen is None else X[chosen]

    def columns(self) -> Floats:
        """Return this sample's rows of X."""
        return self.X if self.rows is None else self.X[self.rows]

    def factored(
        self, beta: Floats, free: Indices
    ) -> Iterator[tuple[slice, Floats, Floats, Floats, Any]]:
        """Yield each block's place, its g, and J = G / v as a factor for each row times a matrix.

        Last comes None, or which rows of the matrix are meant: reading most of X's rows in place
        is quicker than gathering them.
        """
        for span, X, chosen in self._stretches:
            value, slope, matrix = self.g.factored(X() if callable(X) else X, beta, free)
            if chosen is not None:
                value, slope = value[chosen], None if slope is None else slope[chosen]
            precision = self.precision[span]
            yield span, value, precision if slope is None else precision * slope, matrix, chosen

    @cached_property
    def _stretches(self) -> list[tuple[slice, Any, Any]]:
        rows, length = self.rows, max(BLOCK_CELLS // max(self.X.shape[1], 8), 1024)
        spans = [slice(first, first + length) for first in range(0, len(self.y), length)]
        if rows is None:
            return [(span, self.X[span], None) for span in spans]
        if 2 * len(rows) < len(self.X) or (np.diff(rows) <= 0).any():
            return [(span, partial(self.X.take, rows[span], axis=0), None) for span in spans]
        parts = ((span, rows[span]) for span in spans)
        return [(span, self.X[part[0] : part[-1] + 1], part - part[0]) for span, part in parts]

    def fitted(self, beta: Floats) -> Floats:
        """Return g for each row. The last answer is remembered, so it must not be changed."""
        key, fitted = vars(self).get("_last", (None, None))
        if key != beta.tobytes():
            parts = [
                self.g.value(X() if callable(X) else X, beta)[
                    slice(None) if chosen is None else chosen
                ]
                for _, X, chosen in self._stretches
            ]
            fitted = self._remember(beta, parts)
        return fitted

    def _remember(self, beta: Floats, parts: list[Floats]) -> Floats:
        fitted = parts[0] if len(parts) == 1 else np.concatenate(parts)
        vars(self)["_last"] = beta.tobytes(), fitted
        return fitted

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches, which would repeat X."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def residuals(self, beta: Floats) -> Floats:
        """Return r / v. A row where g is undefined counts as infinitely far away."""
        residuals = (self.y - self.fitted(beta)) * self.precision
        residuals[np.isnan(residuals)] = np.inf
        return residuals

    def jacobians(self, beta: Floats, free: Indices) -> Iterator[tuple[slice, Floats]]:
        """Yield J = G / v block by block, with zeros in rows where it is not finite."""
        for span, _, factor, matrix, chosen in self.factored(beta, free):
            jacobian = _scaled(matrix, chosen, factor)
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
        total = np.zeros((len(free), len(free)))
        for span, jacobian in self.jacobians(beta, free):
            jacobian *= np.sqrt(weights[span, None])
            total += jacobian.T @ jacobian
        if self.g.ridge is not None:
            total += self.g.ridge[:, free].T @ self.g.ridge[:, free]
        return total

    def reach(
        self, beta: Floats, free: Indices, weights: Floats, where: Mask | None = None
    ) -> Floats:
        """Return each fitted value's variance over the error's; times its weight, its leverage.

        With `where`, only those rows are computed, and from a recent Gram matrix if there is one.
        """
        if where is None:
            rows, gram = self, self.gram(beta, free, weights)
        else:
            rows, recent = self.subset(where), self.recent_gram(free)
            gram = (
                self.gram(beta, free, weights)
                if recent is None
                else recent[0] * (weights.sum() / recent[1])
            )
        inverse = invert(gram)
        parts = [np.einsum("ij,ij->i", J @ inverse, J) for _, J in rows.jacobians(beta, free)]
        return np.maximum(np.concatenate(parts), 0.0)

    def reuses_gram(self, free: Indices) -> bool:
        """Say whether steps near the solution keep an earlier Gram matrix."""
        costly = len(self.y) > MANY_ROWS or len(self.y) * len(free) ** 2 > _COSTLY_GRAM
        return costly and len(free) >= _MANY_PARAMETERS and self.g.ridge is None

    def recent_gram(self, free: Indices) -> tuple[Floats, float, float] | None:
        """Return the last Gram matrix that `expand` weighed by w, with two sums of its weights."""
        if not self.reuses_gram(free):
            return None
        g, earlier, gram, mass, heft = self._memory.get("gram", (None,) * 5)
        if g is not self.g or not np.isin(free, earlier).all():
            return None
        inside = np.searchsorted(earlier, free)
        return gram[np.ix_(inside, inside)], mass, heft

    def expand(self, loss: Loss, beta: Floats, free: Indices, newton: bool) -> Expansion:
        """Sum the loss, its score and its Gram matrix; `newton` weighs by psi' in place of w.

        On many rows, a Newton expansion rescales the last Gram matrix in place of summing one.
        """
        reused = self.reuses_gram(free)
        recent = self.recent_gram(free) if newton and reused else None
        newton = newton and (recent is not None or (loss.has_newton and not reused))
        total = squares = mass = heft = magnitude = 0.0
        score, gram = np.zeros(len(free)), np.zeros((len(free), len(free)))
        values = []
        for span, value, factor, matrix, chosen in self.factored(beta, free):
            y, precision = self.y[span], self.precision[span]
            rho, psi, weight, curvature = loss.terms((y - value) * precision)
            bend = curvature if newton else weight
            pull, part = _sums(matrix, chosen, factor, psi, None if recent else bend, newton)
            if not math.isfinite(part.trace() + pull @ pull):
                # A row that overflows is harmless once the loss has rejected it.
                matrix = np.where(weight[:, None] == 0, 0.0, _scaled(matrix, chosen, factor))
                pull, part = _sums(
                    matrix, None, np.ones(len(y)), psi, None if recent else bend, newton
                )
            values.append(value)
            score += pull
            gram += part
            total += rho.sum()
            squares += float(psi @ psi)
            mass += weight.sum()
            magnitude += float(weight @ self._squares[span])
            if reused:
                heft += float(bend @ (precision * precision))
        self._remember(beta, values)
        if recent is not None:
            gram = recent[0] * (heft / recent[2])
        elif self.g.ridge is not None:
            roughness, ridge = self.g.ridge @ beta, self.g.ridge[:, free]
            total += 0.5 * float(roughness @ roughness)
            score, gram = score - roughness @ ridge, gram + ridge.T @ ridge
        if not math.isfinite(total + gram.trace() + score @ score):
            total = np.inf
        elif not newton and heft > 0:
            self._memory["gram"] = self.g, free, gram, mass, heft
        return Expansion(beta, total, score, gram, squares / (mass or 1.0), magnitude, newton)


_NO_GRAM = np.zeros((1, 1))


def _scaled(matrix: Floats, chosen: Any, factor: Floats) -> Floats:
    return (matrix if chosen is None else matrix.take(chosen, axis=0)) * factor[:, None]


def _sums(
    matrix: Floats, chosen: Any, factor: Floats, psi: Floats, bend: Floats | None, signed: bool
) -> tuple[Floats, Floats]:
    """Return J' psi and, unless `bend` is None, J' diag(bend) J."""
    if bend is None and chosen is not None:
        pulls = np.zeros(len(matrix))
        pulls[chosen] = psi * factor
        return pulls @ matrix, _NO_GRAM
    matrix = matrix if chosen is None else matrix.take(chosen, axis=0)
    score = (psi * factor) @ matrix
    if bend is None:
        return score, _NO_GRAM
    if signed:
        return score, matrix.T @ (matrix * (bend * factor * factor)[:, None])
    # BLAS does half the work for a matrix times itself.
    half = matrix * (np.sqrt(bend) * factor)[:, None]
    return score, half.T @ half


@dataclass(frozen=True)
class Quadratic(Sample):
    """Stands in for many rows on the path: the loss as a quadratic in the parameters at `wide`."""

    origin: Expansion | None = None
    wide: Indices | None = None

    def expand(self, loss: Loss, beta: Floats, free: Indices, newton: bool) -> Expansion:
        origin = self.origin
        assert origin is not None and self.wide is not None
        step, inside = (beta - origin.beta)[self.wide], np.searchsorted(self.wide, free)
        bent = origin.gram @ step
        total = origin.loss - float(step @ (origin.score - 0.5 * bent))
        gram = origin.gram if len(free) == len(step) else origin.gram[np.ix_(inside, inside)]
        return origin._replace(
            beta=beta, loss=total, score=(origin.score - bent)[inside], gram=gram
        )
