"""Each cluster's part of the hat matrix, and the corrections and degrees of freedom that follow.

The references are Bell and McCaffrey (2002) for one contrast, and Pustejovsky and Tipton (2018) for
several. No matrix has a cluster's rows on both sides unless they are fewer than the parameters.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.inference.equations import FULL_LEVERAGE, Equations

# Among this many clusters with leverages below this, a first-order correction is right to 1e-6.
_MANY_CLUSTERS, _SLIGHT = 1000, 1e-3
# An interval this many times as wide is clearly wider.
_CLEARLY_WIDER = 1.1
# The most cells that an intermediate array may have.
_MOST_CELLS = 2e7


class _Batch(NamedTuple):
    """Clusters of one size. Each one's `factors` has orthogonal rows of squared length `values`."""

    clusters: Indices
    factors: Floats
    values: Floats


@dataclass(frozen=True)
class Spectrum:
    """One set of clusters, whose residuals are multiplied by (I - H_gg) ** -`power`.

    If the errors are taken to share a part within clusters, `shared` has each cluster's sum of the
    basis, times that part's standard deviation over the rest's.
    """

    batches: list[_Batch]
    power: float
    shared: Floats | None = None

    @classmethod
    def of(cls, equations: Equations, codes: Indices, power: float) -> "Spectrum":
        """Decompose each cluster's part of the Gram matrix."""
        sizes, order, batches = np.bincount(codes), np.argsort(codes, kind="stable"), []
        firsts, root = np.cumsum(sizes) - sizes, np.sqrt(equations.weight)
        for size in np.unique(sizes):
            clusters = np.flatnonzero(sizes == size)
            rows = order[firsts[clusters, None] + np.arange(size)]
            block = np.nan_to_num(equations.basis[rows] * root[rows, None])
            if len(sizes) > _MANY_CLUSTERS and equations.leverage[rows].sum(axis=1).max() < _SLIGHT:
                values = np.zeros(rows.shape)
            elif size < block.shape[2]:
                values, vectors = np.linalg.eigh(block @ block.swapaxes(1, 2))
                block = vectors.swapaxes(1, 2) @ block
            else:
                values, vectors = np.linalg.eigh(block.swapaxes(1, 2) @ block)
                block = vectors.swapaxes(1, 2) * np.sqrt(np.maximum(values, 0))[..., None]
            batches.append(_Batch(clusters, block, values))
        return cls(batches, power)

    def correlated(self, equations: Equations, codes: Indices) -> "Spectrum":
        """Estimate the errors' correlation within clusters. Every cluster has an equal say."""
        psi, sizes = equations.psi, np.bincount(codes)
        pairs = np.bincount(codes, psi) ** 2 - np.bincount(codes, psi**2)
        within = (pairs / np.maximum(sizes * (sizes - 1), 1)).sum() / max((sizes > 1).sum(), 1)
        if not within > 0:
            return self
        ratio = within / max(np.mean(psi**2) - within, 0.05 * within)
        sums = cluster_sums(np.nan_to_num(equations.basis * equations.weight[:, None]), codes)
        return replace(self, shared=ratio**0.5 * sums)

    def _inflation(self, values: Floats) -> Floats:
        """The inverse is a pseudo-inverse where a cluster alone determines a direction."""
        return np.where(values > FULL_LEVERAGE, 0.0, np.maximum(1 - values, 1e-9) ** -self.power)

    def corrected(self, sums: Floats) -> Floats:
        """Correct the scores' sums, which have a row for each cluster."""
        sums = sums.copy()
        for clusters, factors, values in self.batches:
            gain = (self._inflation(values) - 1) / np.maximum(values, 1e-9)
            gain = np.where(values > 1e-9, gain, self.power)
            along = np.einsum("grk,gk->gr", factors, sums[clusters])
            sums[clusters] += np.einsum("grk,gr->gk", factors, gain * along)
        return sums

    def padded(self, contrasts: Floats) -> Floats:
        """Give no weight to the further columns that absorbed effects have added to the basis."""
        return np.pad(contrasts, [(0, self.batches[0].factors.shape[2] - len(contrasts)), (0, 0)])

    def _parts(self, contrasts: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield each cluster's corrected weights on its errors, and their fitted part."""
        for _, factors, values in self.batches:
            weights = (factors @ contrasts) * self._inflation(values)[..., None]
            yield weights, factors.swapaxes(1, 2) @ weights

    def single(self, contrasts: Floats) -> Floats:
        """Return Satterthwaite's degrees of freedom for each column of `contrasts`.

        They assume independent errors. Where a correlation within clusters would call for a clearly
        wider 95% interval, as when one cluster is huge, they are lowered to give that interval
        (after Imbens and Kolesar 2016).
        """
        size, count = contrasts.shape
        order = np.concatenate([batch.clusters for batch in self.batches])
        if count > 1 and 4 * count * size * len(order) > _MOST_CELLS:
            halves = np.array_split(contrasts, 2, axis=1)
            return np.concatenate([self.single(half) for half in halves])
        parts = [((weights**2).sum(axis=1), fitted) for weights, fitted in self._parts(contrasts)]
        total, fitted = (np.concatenate(part) for part in zip(*parts, strict=True))
        total, fitted = total.T, np.ascontiguousarray(fitted.transpose(2, 0, 1))
        df = _satterthwaite(total, fitted, -fitted)[1]
        if self.shared is None:
            return df
        shared, own = self.shared[order], (self.corrected(self.shared)[order] @ contrasts).T
        cross = own[..., None] * shared
        left = np.concatenate([fitted, cross], axis=2)
        right = np.concatenate([fitted @ (shared.T @ shared) - fitted - cross, -fitted], axis=2)
        expected, fewer = _satterthwaite(total + own**2, left, right)
        shortfall = (1 + ((shared @ contrasts) ** 2).sum(axis=0)) / np.maximum(expected, 1e-9)
        needed = np.sqrt(shortfall) * special.stdtrit(np.fmax(fewer, 1), 0.975) / _CLEARLY_WIDER
        grid = np.geomspace(1e4, 1, 200)
        return np.fmin(df, np.interp(needed, special.stdtrit(grid, 0.975), grid, left=np.inf))

    def joint(self, contrasts: Floats) -> float:
        """Return the degrees of freedom of the Wishart law nearest to their covariance's."""
        (size, q), count = contrasts.shape, sum(len(batch.clusters) for batch in self.batches)
        if max((min(size, count) * q) ** 2, size * count * q) > 4 * _MOST_CELLS:
            return float(1 / np.mean(1 / np.maximum(self.single(contrasts), 1)))
        parts = [(w.swapaxes(1, 2) @ w, fitted) for w, fitted in self._parts(contrasts)]
        total, fitted = (np.concatenate(part) for part in zip(*parts, strict=True))
        own = fitted.swapaxes(1, 2) @ fitted
        values, vectors = np.linalg.eigh((total - own).sum(axis=0))
        whiten = vectors / np.sqrt(np.maximum(values, 1e-300))
        total, own, fitted = whiten.T @ total @ whiten, whiten.T @ own @ whiten, fitted @ whiten
        if size < count:
            cross = np.tensordot(fitted, fitted, (0, 0))
            traces = (cross**2).sum()
        else:
            cross = np.tensordot(fitted, fitted, (1, 1))
            traces = (np.einsum("gshs->gh", cross) ** 2).sum()
        variance = np.einsum("asbt,atbs->", cross, cross) + traces
        for sign, blocks in ((1, total - own), (-1, own)):
            variance += sign * ((blocks**2).sum() + (np.einsum("gss->g", blocks) ** 2).sum())
        return float(q * (q + 1) / variance)


def cluster_sums(values: Floats, codes: Indices) -> Floats:
    """Sum each column within clusters."""
    sums = [np.bincount(codes, column) for column in values.T]
    return np.array(sums, dtype=float).reshape(-1, codes.max() + 1).T


def _satterthwaite(diagonal: Floats, left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the degrees of freedom of each form diag(diagonal) + left @ right'."""
    own = np.einsum("jgk,jgk->jg", left, right)
    wide = left.shape[1] < left.shape[2]
    product = left @ right.swapaxes(1, 2) if wide else left.swapaxes(1, 2) @ right
    squares = (diagonal * (diagonal + 2 * own)).sum(axis=1) + np.einsum(
        "jab,jba->j", product, product
    )
    mean = (diagonal + own).sum(axis=1)
    return mean, mean**2 / np.maximum(squares, 1e-300)


@dataclass(frozen=True)
class Freedom:
    """The degrees of freedom of contrasts, which are rows of weights on the estimated parameters.

    Attributes
    ----------
    typical : float
        Those of every contrast, unless they depend on the design.
    spectra, to_parameters
        The design of each set of clusters, and the map from its basis.
    own : ndarray or None
        Each parameter's, once the design has gone with the data.
    """

    typical: float
    spectra: tuple[Spectrum, ...] = ()
    to_parameters: Floats | None = None
    own: Floats | None = None

    @property
    def varies(self) -> bool:
        """Whether contrasts differ in their degrees of freedom."""
        return bool(self.spectra) or self.own is not None

    def _in_basis(self, contrasts: Floats) -> Floats:
        assert self.to_parameters is not None
        inside = np.nan_to_num(contrasts @ self.to_parameters)
        return np.asarray(inside.T / np.maximum(np.hypot.reduce(inside, axis=1, initial=0), 1e-300))

    def single(self, contrasts: Floats) -> Floats:
        """Return each contrast's own."""
        if self.own is not None:
            return np.where(contrasts != 0, self.own, np.inf).min(axis=1, initial=self.typical)
        if not (self.spectra and contrasts.size):
            return np.full(len(contrasts), float(self.typical))
        inside = self._in_basis(contrasts)
        return np.asarray(
            np.fmax(np.min([s.single(s.padded(inside)) for s in self.spectra], axis=0), 1.0)
        )

    def joint(self, contrasts: Floats) -> float:
        """Return Hotelling's, for independent contrasts that are tested together."""
        if not self.spectra:
            return float(self.single(contrasts).min())
        inside = np.linalg.qr(self._in_basis(contrasts))[0]
        if inside.shape[1] == 1:
            return float(self.single(contrasts)[0])
        found = [spectrum.joint(spectrum.padded(inside)) for spectrum in self.spectra]
        for spectrum in (s for s in self.spectra if s.shared is not None):
            own, plain = (
                s.single(s.padded(inside)) for s in (spectrum, replace(spectrum, shared=None))
            )
            found += (own[own < plain] + inside.shape[1] - 1).tolist()
        return min(found)

    def without_rows(self) -> "Freedom":
        """Let go of the design. A contrast then takes the fewest that any of its parameters has."""
        if self.to_parameters is None:
            return self
        own = self.single(np.eye(len(self.to_parameters)))
        return replace(self, spectra=(), to_parameters=None, own=own)
