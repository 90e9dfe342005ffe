"""Each cluster's part of the hat matrix, and the corrections and degrees of freedom that follow.

The references are Bell and McCaffrey (2002) for one contrast, and Pustejovsky and Tipton (2018) for
several. No matrix has a cluster's rows on both sides unless they are fewer than the parameters.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import crossed, inverse_root
from modalnls.inference.equations import FULL_LEVERAGE, Equations

# Among this many clusters with leverages below this, a first-order correction is right to 1e-6.
_MANY_CLUSTERS, _SLIGHT = 1000, 1e-3
# Among so many clusters, bounding the part of those below this widens a band by under 0.6%.
_LEADING = 5e-3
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

    @property
    def _size(self) -> int:
        return int(self.batches[0].factors.shape[2])

    @property
    def _count(self) -> int:
        return sum(len(batch.clusters) for batch in self.batches)

    def _padded(self, contrasts: Floats) -> Floats:
        """Give no weight to the further columns that absorbed effects have added to the basis."""
        return np.pad(contrasts, [(0, self._size - len(contrasts)), (0, 0)])

    def _parts(self, contrasts: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield each cluster's corrected weights on its errors, and their fitted part."""
        for _, factors, values in self.batches:
            weights = (factors @ contrasts) * self._inflation(values)[..., None]
            yield weights, factors.swapaxes(1, 2) @ weights

    def _forms(self, contrasts: Floats, product: str) -> Iterator[tuple[Floats, Floats, Floats]]:
        """Yield the variance estimate as a form in the errors: diag(total) + left @ right'.

        The first takes the errors as independent, and any second as correlated. `product` says
        which products of the contrasts `total` holds.
        """
        parts = [(np.einsum(product, w, w), fitted) for w, fitted in self._parts(contrasts)]
        total, fitted = (np.concatenate(part) for part in zip(*parts, strict=True))
        fitted = np.ascontiguousarray(fitted.transpose(2, 0, 1))
        yield total, fitted, -fitted
        if self.shared is not None:
            order = np.concatenate([batch.clusters for batch in self.batches])
            shared = self.shared[order]
            own = self.corrected(self.shared)[order] @ contrasts
            cross = own.T[..., None] * shared
            left = np.concatenate([fitted, cross], axis=2)
            right = np.concatenate(
                [fitted @ (self.shared.T @ self.shared) - fitted - cross, -fitted], axis=2
            )
            yield total + np.einsum(product, own[:, None], own[:, None]), left, right

    def moments(self, contrasts: Floats) -> Floats:
        """Return, for each law of the errors, the contrasts' variances and their estimates' law.

        That is the true variance, the estimate's mean, and half of the estimate's variance.
        """
        contrasts = self._padded(contrasts)
        size, count = contrasts.shape
        if count > 1 and 4 * count * size * self._count > _MOST_CELLS:
            halves = np.array_split(contrasts, 2, axis=1)
            return np.concatenate([self.moments(half) for half in halves], axis=2)
        found = []
        forms = self._forms(contrasts, "gra,gra->ga")
        for truth, (total, left, right) in zip(self.truths, forms, strict=True):
            own = np.einsum("jgk,jgk->gj", left, right)
            wide = left.shape[1] < left.shape[2]
            product = left @ right.swapaxes(1, 2) if wide else left.swapaxes(1, 2) @ right
            squares = np.einsum("jab,jba->j", product, product)
            squares += (total * (total + 2 * own)).sum(axis=0)
            true = (contrasts * (truth @ contrasts)).sum(axis=0)
            found.append([true, (total + own).sum(axis=0), squares])
        return np.array(found)

    @cached_property
    def truths(self) -> Floats:
        """The estimates' covariance under each law."""
        shared = [] if self.shared is None else [self.shared.T @ self.shared]
        return np.eye(self._size) + np.array([np.zeros((self._size,) * 2), *shared])

    def condenses(self, size: int) -> bool:
        """Say whether `condensed` is affordable, and leaves fewer numbers."""
        held = sum(batch.factors.size for batch in self.batches)
        cells = size * self._size * max(self._count, size * self._size)
        return size**4 <= held and cells <= _MOST_CELLS

    def condensed(self, size: int) -> "SummedSpectrum":
        """Sum over the clusters, for contrasts of `size` entries."""
        means, tensors = [], []
        for total, left, right in self._forms(self._padded(np.eye(size)), "gra,grb->gab"):
            own = np.einsum("agi,bgi->gab", left, right)
            sides = (np.tensordot(side, side, (1, 1)) for side in (left, right))
            tensor = np.einsum("aicj,bidj->abcd", *sides, optimize=True)
            tensor += np.tensordot(total + own, total + own, (0, 0))
            tensors.append(tensor - np.tensordot(own, own, (0, 0)))
            means.append((total + own).sum(axis=0))
        return SummedSpectrum(self.truths[:, :size, :size], np.array(means), np.array(tensors))

    def leading(self) -> "Spectrum | LeadingSpectrum":
        """If the clusters are many, sum over those with little leverage."""
        if self._count <= _MANY_CLUSTERS:
            return self
        leverages = [np.einsum("grk,grk->g", b.factors, b.factors) for b in self.batches]
        least = min(_LEADING, max(map(np.max, leverages)))
        batches, (gram, bound) = [], np.zeros((2, self._size, self._size))
        for batch, leverage in zip(self.batches, leverages, strict=True):
            batches.append(_Batch(*(part[leverage >= least] for part in batch)))
            rows = batch.factors.reshape(-1, self._size)
            shares = np.repeat(leverage * (leverage < least), batch.factors.shape[1])
            gram += crossed(rows.T, np.sign(shares), rows.T)
            bound += crossed(rows.T, shares, rows.T)
        means = self.truths - np.eye(self._size) + gram
        if self.shared is not None:
            own = self.shared[np.concatenate([batch.clusters for batch in batches])]
            means[1] -= own.T @ own
        return LeadingSpectrum(replace(self, batches=batches), means, bound)

    def joint(self, contrasts: Floats) -> float:
        """Return the degrees of freedom of the Wishart law nearest to their covariance's."""
        contrasts = self._padded(contrasts)
        (size, q), count = contrasts.shape, self._count
        if max((min(size, count) * q) ** 2, size * count * q) > 4 * _MOST_CELLS:
            return float(1 / np.mean(1 / np.maximum(_satterthwaite(self.moments(contrasts)), 1)))
        parts = [(w.swapaxes(1, 2) @ w, fitted) for w, fitted in self._parts(contrasts)]
        total, fitted = (np.concatenate(part) for part in zip(*parts, strict=True))
        own = fitted.swapaxes(1, 2) @ fitted
        whiten = inverse_root((total - own).sum(axis=0))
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


class SummedSpectrum(NamedTuple):
    """What `Spectrum.moments` and `joint` need, summed over the clusters so that it shows none.

    Each part has an entry for each law of the errors.
    """

    truths: Floats
    means: Floats
    tensors: Floats

    def moments(self, contrasts: Floats) -> Floats:
        """As in `Spectrum`."""
        pairs = (contrasts[:, None] * contrasts).reshape(-1, contrasts.shape[1])
        true, mean, half = (pairs.T @ part.reshape(len(part), len(pairs), -1) for part in self)
        return np.stack([true[..., 0], mean[..., 0], (half * pairs.T).sum(axis=2)], axis=1)

    def joint(self, contrasts: Floats) -> float:
        """As in `Spectrum`."""
        whitened = contrasts @ inverse_root(contrasts.T @ self.means[0] @ contrasts)
        both, q = whitened @ whitened.T, contrasts.shape[1]
        paths = ("abcd,ad,bc->", "abcd,ab,cd->")
        return float(q * (q + 1) / sum(np.einsum(p, self.tensors[0], both, both) for p in paths))


class LeadingSpectrum(NamedTuple):
    """The clusters with leverage, and the others' part of the variance estimate.

    With H a cluster's part of the Gram matrix, the sum of (c'Hc)^2 is at most c' `bound` c, where
    `bound` is the sum of trace(H) H. `means` has the sum of c'Hc under each law of the errors.
    """

    spectrum: Spectrum | SummedSpectrum
    means: Floats
    bound: Floats

    def moments(self, contrasts: Floats) -> Floats:
        """As in `Spectrum`."""
        found, size = self.spectrum.moments(contrasts), len(contrasts)
        forms = np.concatenate([self.means, [self.bound]])[:, :size, :size]
        *means, bound = (forms @ contrasts * contrasts).sum(axis=1)
        found[:, 1] += means
        found[:, 2] += bound * np.square(means / np.maximum(means[0], 1e-9))
        return found


def cluster_sums(values: Floats, codes: Indices) -> Floats:
    """Sum each column within clusters."""
    sums = [np.bincount(codes, column) for column in values.T]
    return np.array(sums, dtype=float).reshape(-1, codes.max() + 1).T


def _satterthwaite(moments: Floats) -> Floats:
    """Return Satterthwaite's degrees of freedom for each contrast.

    They assume independent errors. Where a correlation within clusters would call for a clearly
    wider 95% interval, as when one cluster is huge, they are lowered to give that interval
    (after Imbens and Kolesar 2016).
    """
    true, mean, squares = moments.swapaxes(0, 1)
    df = mean**2 / np.maximum(squares, 1e-300)
    if len(df) == 1:
        return np.asarray(df[0])
    shortfall = true[1] / np.maximum(mean[1], 1e-9)
    needed = np.sqrt(shortfall) * special.stdtrit(np.fmax(df[1], 1), 0.975) / _CLEARLY_WIDER
    grid = np.geomspace(1e4, 1, 200)
    return np.fmin(df[0], np.interp(needed, special.stdtrit(grid, 0.975), grid, left=np.inf))


@dataclass(frozen=True)
class Freedom:
    """The degrees of freedom of contrasts, which are rows of weights on the estimated parameters.

    Attributes
    ----------
    typical : float
        Those of every contrast, unless they depend on the design.
    spectra, to_parameters
        The design of each set of clusters, and the map from its basis.
    share : float
        The share of the clusters' degrees of freedom that centring within strata leaves.
    known_leading : tuple
        `leading`, once the rows have gone.
    """

    typical: float
    spectra: tuple[Spectrum | SummedSpectrum, ...] = ()
    to_parameters: Floats | None = None
    share: float = 1.0
    known_leading: tuple[Any, ...] = ()

    @cached_property
    def leading(self) -> tuple[Any, ...]:
        """The spectra for bands, which have too many contrasts to go through every cluster."""
        return self.known_leading or tuple(
            s.leading() if isinstance(s, Spectrum) else s for s in self.spectra
        )

    @property
    def varies(self) -> bool:
        """Whether contrasts differ in their degrees of freedom."""
        return bool(self.spectra)

    def _in_basis(self, contrasts: Floats) -> Floats:
        assert self.to_parameters is not None
        inside = np.nan_to_num(contrasts @ self.to_parameters)
        return np.asarray(inside.T / np.maximum(np.hypot.reduce(inside, axis=1, initial=0), 1e-300))

    def single(self, contrasts: Floats, rough: bool = False) -> Floats:
        """Return each contrast's own; if `rough`, from `leading`."""
        if not (self.spectra and contrasts.size):
            return np.full(len(contrasts), float(self.typical))
        inside, spectra = self._in_basis(contrasts), self.leading if rough else self.spectra
        found = np.min([_satterthwaite(s.moments(inside)) for s in spectra], axis=0)
        found = np.fmax(self.share * found, 1.0)
        # A contrast of dropped parameters alone has no part in the design.
        return np.where(inside.any(axis=0), found, self.typical)

    def joint(self, contrasts: Floats) -> float:
        """Return Hotelling's, for independent contrasts that are tested together."""
        if not self.spectra:
            return self.typical
        inside = self._in_basis(contrasts)
        if (rank := (basis := linalg.orth(inside, 1e-10)).shape[1]) <= 1:
            return float(self.single(contrasts).min())
        found = [spectrum.joint(basis) for spectrum in self.spectra]
        for spectrum in self.spectra:
            # These axes do not depend on how the hypothesis is written.
            truth = spectrum.truths[-1, : len(basis), : len(basis)]
            moments = spectrum.moments(basis @ np.linalg.eigh(basis.T @ truth @ basis)[1])
            own = _satterthwaite(moments)
            found += (own[own < _satterthwaite(moments[:1])] + rank - 1).tolist()
        return self.share * min(found)

    def without_rows(self) -> "Freedom":
        """Keep no more of the design than the degrees of freedom need."""
        size = 0 if self.to_parameters is None else self.to_parameters.shape[1]
        spectra, leading = list(self.spectra), list(self.leading)
        for j, (whole, part) in enumerate(zip(self.spectra, self.leading, strict=True)):
            if isinstance(whole, Spectrum) and whole.condenses(size):
                spectra[j] = leading[j] = whole.condensed(size)
                if part is not whole:
                    leading[j] = part._replace(spectrum=part.spectrum.condensed(size))
        return replace(self, spectra=tuple(spectra), known_leading=tuple(leading))
