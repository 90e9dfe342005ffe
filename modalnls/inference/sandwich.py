"""Theorem 2's covariance, Xi^-1 Omega Xi^-1 / n, with J = G / v:

    Xi = sum(psi' J J') / n        Omega = sum(psi^2 J J') / n

Everything is computed in an orthonormal basis of the weighted Jacobian, so that badly scaled or
nearly collinear parameters lose no more digits than they must.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.algebra import is_definite
from modalnls.estimation.losses import Squared
from modalnls.estimation.methods import Tuned
from modalnls.estimation.start import search_rows
from modalnls.inference.dependence import Autocorrelation, Clusters

COV_TYPES = ("HC0", "HC1", "HC2", "HC3", "nonrobust", "cluster", "HAC")
#: Directions weaker than this, among unit-length columns, are not identified (as in R's lm).
RANK_TOLERANCE = 1e-7
#: A row with a leverage above this is fitted exactly, whatever its response.
FULL_LEVERAGE = 1 - 1e-7
# Along a direction in which one cluster has this leverage, its residuals show 1% of its errors.
_BLIND_LEVERAGE = 0.99
# An estimate with this share of its variance in such directions has no standard error.
_BLIND_SHARE = 0.25


@dataclass(frozen=True)
class CovarianceType:
    """One of `COV_TYPES`, with the clusters or lags that it needs."""

    name: str = "HC3"
    dependence: Clusters | Autocorrelation | None = None


@dataclass(frozen=True)
class BlindSpots:
    """The directions that a single cluster or row determines, so that its residuals sum to zero.

    A robust covariance is zero there by construction. With Q an orthonormal basis of sqrt(w) J,
    they are the eigenvectors of a cluster's Q_g' Q_g with eigenvalue 1.

    Attributes
    ----------
    directions : ndarray, shape (rank, r)
        Orthonormal, in that basis.
    to_parameters : ndarray, shape (k, rank)
        Takes the basis to the parameters.
    """

    directions: Floats
    to_parameters: Floats

    def marks(self, gradients: Floats) -> Mask:
        """Mark the rows of `gradients` whose estimates rest on these directions."""
        if not self.directions.size:
            return np.zeros(len(gradients), dtype=bool)
        inside = gradients @ self.to_parameters
        return ((inside @ self.directions) ** 2).sum(axis=1) > _BLIND_SHARE * (inside**2).sum(
            axis=1
        )


NO_BLIND_SPOTS = BlindSpots(np.zeros((0, 0)), np.zeros((0, 0)))


@dataclass(frozen=True)
class Covariance:
    """The covariance of the parameters that were estimated freely.

    Attributes
    ----------
    root : ndarray
        The covariance of the estimated parameters is `root @ root.T`.
    estimated : ndarray
        The positions that `root`, `xi` and `omega` cover: selected, and not on a bound.
    unidentified : ndarray of bool
        Parameters whose covariances hold only for combinations that are identified.
    one_row : ndarray of bool
        Parameters that rest mainly on a row with leverage 1.
    repaired : bool
        Whether negative eigenvalues of a two-way clustered covariance were set to zero.
    blind : BlindSpots
        Where the pooled variance stands in. That serves bands, but no test may rest on it.
    """

    root: Floats
    xi: Floats
    omega: Floats
    df: float
    estimated: Indices
    unidentified: Mask
    one_row: Mask
    leverage: Floats
    repaired: bool = False
    blind: BlindSpots = NO_BLIND_SPOTS

    @cached_property
    def unseen(self) -> Mask:
        """The parameters that rest on `blind`."""
        unseen = np.zeros(len(self.unidentified), dtype=bool)
        unseen[self.estimated] = self.blind.marks(np.eye(len(self.estimated)))
        return unseen & ~self.unidentified

    @cached_property
    def full_root(self) -> Floats:
        """`root` with a row for every parameter."""
        root = np.zeros((len(self.unidentified), self.root.shape[1]))
        root[self.estimated] = self.root
        return root


def factorize(
    matrix: Floats, weights: Floats | None = None, ridge: Floats | None = None
) -> tuple[Floats, Floats, Mask]:
    """Return T such that `matrix @ T` has orthonormal weighted columns, and its inverse.

    The third result marks the columns that take part in a linear dependence. The rows of
    `ridge` count as further rows of the matrix.
    """
    triangle = np.zeros((0, matrix.shape[1])) if ridge is None else ridge
    for first in range(0, len(matrix), step := max(4096, 4 * matrix.shape[1])):
        block = matrix[first : first + step]
        if weights is not None:
            block = block * np.sqrt(weights[first : first + step, None])
        triangle = np.asarray(np.linalg.qr(np.vstack([triangle, block]), mode="r"))
    sizes = np.sqrt((triangle**2).sum(axis=0))
    sizes[~(sizes > 1e-150)] = 1.0
    _, values, vectors = np.linalg.svd(triangle / sizes)
    rank = int((values > RANK_TOLERANCE).sum())
    tangled = np.sqrt((vectors[rank:] ** 2).sum(axis=0)) > 1e-4
    kept, values = vectors[:rank], values[:rank]
    return kept.T / values / sizes[:, None], values[:, None] * kept * sizes, tangled


class Linearization:
    """A fit's scores and curvature along the parameters at `free`."""

    def __init__(self, fit: Tuned, free: Indices) -> None:
        self.fit, ridge = fit, fit.sample.g.ridge
        jacobian = fit.sample.jacobian(fit.beta, free)
        ridge = np.zeros((0, len(free))) if ridge is None else ridge[:, free]
        self.residuals = np.where(fit.kept, fit.sample.residuals(fit.beta), 0.0)
        _, self.psi, weight, curvature = fit.loss.influence(self.residuals)
        self.weight, self.curvature = weight * fit.kept, curvature * fit.kept
        if fit.spread is not None:
            # The spread follows the fit, so under skewed errors it moves the scores too.
            drift = fit.spread.log_slope(fit.sample.fitted(fit.beta)) / fit.sample.precision
            pull = self.curvature * np.where(self.weight > 0, self.residuals, 0.0) + self.psi
            self.curvature = self.curvature + np.where(self.weight > 0, pull * drift, 0.0)
        jacobian[~fit.kept] = 0.0
        self.to_parameters, self.from_parameters, self.tangled = factorize(
            jacobian, self.weight, ridge
        )
        self._ridge = ridge @ self.to_parameters
        self.basis = jacobian @ self.to_parameters

    def determined_by(self, codes: Indices) -> dict[int, Floats]:
        """Return, for each cluster that has any, the directions that it alone determines."""
        order, ends = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))
        found = {}
        for code in np.flatnonzero(np.bincount(codes, self.leverage) > _BLIND_LEVERAGE).tolist():
            rows = order[ends[code - 1] if code else 0 : ends[code]]
            rows = rows[self.weight[rows] > 0]
            block = self.basis[rows] * np.sqrt(self.weight[rows, None])
            _, values, vectors = np.linalg.svd(block, full_matrices=False)
            if (whole := values**2 > _BLIND_LEVERAGE).any():
                found[code] = vectors[whole].T
        return found

    def blind(self, kind: CovarianceType) -> BlindSpots:
        """Return the directions in which this type of covariance sees no error."""
        if isinstance(kind.dependence, Clusters):
            parts = [v for c in kind.dependence.codes for v in self.determined_by(c).values()]
        elif kind.name in ("HC0", "HC1", "HAC"):
            lone = self.leverage > FULL_LEVERAGE
            parts = [self.basis[lone].T * np.sqrt(self.weight[lone])] if lone.any() else []
        else:
            parts = []
        if not parts:
            return NO_BLIND_SPOTS
        return BlindSpots(linalg.orth(np.hstack(parts), 1e-3), self.to_parameters)

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix of sqrt(w) J."""
        visible = np.where(self.weight[:, None] > 0, self.basis, 0.0)
        return np.minimum(self.weight * np.einsum("ij,ij->i", visible, visible), 1.0)

    def bread(self, kind: CovarianceType) -> Floats:
        """Return n Xi in the basis."""
        curvature = self.curvature
        if kind.name == "nonrobust":
            curvature = np.full(len(curvature), curvature.sum() / self.fit.kept.sum())
        return self.basis.T @ (curvature[:, None] * self.basis) + self._ridge.T @ self._ridge

    @cached_property
    def pooled(self) -> float:
        """The mean of psi**2."""
        lost = self.basis.shape[1] * isinstance(self.fit.loss, Squared)
        return float(self.psi @ self.psi / (self.fit.kept.sum() - lost))

    def meat(self, kind: CovarianceType) -> Floats:
        """Return n Omega in the basis."""
        (n, k), psi = self.basis.shape, self.psi
        pooled = self.pooled
        if kind.name == "nonrobust":
            return pooled * (self.basis.T @ self.basis)
        if kind.dependence is not None:
            return kind.dependence.meat(psi[:, None] * self.basis) * kind.dependence.correction(
                n, k
            )
        if kind.name in ("HC2", "HC3"):
            psi = psi / np.maximum(1 - self.leverage, 1e-300) ** (0.5 if kind.name == "HC2" else 1)
            # Such a row's residual is zero by construction, so the others' variance stands in.
            psi = np.where(self.leverage > FULL_LEVERAGE, np.sqrt(pooled), psi)
        scores = psi[:, None] * self.basis
        return (scores.T @ scores) * (n / (n - k) if kind.name == "HC1" else 1.0)

    def sandwich(
        self, kind: CovarianceType, blind: BlindSpots = NO_BLIND_SPOTS
    ) -> tuple[Floats, Floats, Floats, bool]:
        """Return the covariance, bread and meat in the basis, and whether the meat was repaired."""
        bread, meat = self.bread(kind), self.meat(kind)
        repaired = False
        if isinstance(kind.dependence, Clusters) and len(kind.dependence.codes) == 2:
            # Repairing in this basis, not the parameters', keeps the result free of their units.
            values, vectors = np.linalg.eigh(meat)
            if repaired := bool(len(values) and values[0] < -1e-12 * values[-1]):
                meat = (vectors * np.maximum(values, 0)) @ vectors.T
        if blind.directions.size:
            variance = self.psi @ self.psi / self.weight.sum() * len(self.psi)
            variance /= max(len(self.psi) - len(meat), 1)
            meat = meat + variance * blind.directions @ blind.directions.T
        inverse = np.linalg.pinv(np.nan_to_num(bread), rcond=1e-15, hermitian=True)
        return inverse @ meat @ inverse, bread, meat, repaired

    def df(self, kind: CovarianceType) -> float:
        """The degrees of freedom of t and F quantiles."""
        if isinstance(kind.dependence, Clusters):
            return kind.dependence.df
        return len(self.basis) - self.basis.shape[1]


def tangled_columns(matrix: Floats) -> Mask:
    """Mark the columns that take part in a linear dependence; quick when there is clearly none."""
    gram = matrix.T @ matrix
    if (gram.diagonal() > 0).all() and is_definite(gram - 1e-9 * np.diag(gram.diagonal())):
        return np.zeros(len(gram), dtype=bool)
    return factorize(matrix)[2]


def unidentified(fit: Tuned) -> Indices:
    """Return the parameters that the fit's rows cannot tell apart."""
    # A few rows are enough to prove full rank; only a failure needs them all.
    for sample in (fit.used.thinned(search_rows(len(fit.free))), fit.used):
        tangled = tangled_columns(sample.jacobian(fit.beta, fit.free))
        if not tangled.any():
            break
    return fit.free[tangled]


def on_bound(fit: Tuned) -> Mask:
    """Mark the selected parameters that lie on a bound."""
    bound = np.zeros(len(fit.beta), dtype=bool)
    if fit.sample.bounds is not None:
        lower, upper = fit.sample.bounds
        bound[fit.free] = ((fit.beta <= lower) | (fit.beta >= upper))[fit.free]
    return bound


def covariance(fit: Tuned, kind: CovarianceType) -> Covariance:
    """Return the sandwich on the selected set, holding parameters on a bound fixed."""
    estimated = fit.free[~on_bound(fit)[fit.free]]
    linear, n = Linearization(fit, estimated), len(fit.sample)
    blind = linear.blind(kind)
    inner, bread, meat, repaired = linear.sandwich(kind, blind)
    out, back = linear.to_parameters, linear.from_parameters
    values, vectors = np.linalg.eigh(np.nan_to_num(inner))
    root = out @ (vectors * np.sqrt(np.maximum(values, 0)))
    tangled, one_row = np.zeros((2, len(fit.beta)), dtype=bool)
    lone = linear.leverage > FULL_LEVERAGE
    sway = (linear.basis[lone] @ out.T) ** 2 * linear.weight[lone, None]
    tangled[estimated] = linear.tangled
    one_row[estimated] = sway.sum(axis=0) > 0.25 * (out * out).sum(axis=1)
    xi, omega = back.T @ bread @ back / n, back.T @ meat @ back / n
    df, leverage = linear.df(kind), linear.leverage
    return Covariance(root, xi, omega, df, estimated, tangled, one_row, leverage, repaired, blind)
