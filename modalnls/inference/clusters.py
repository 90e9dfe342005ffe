"""The covariance for rows that depend on each other within clusters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.equations import Equations
from modalnls.inference.freedom import Freedom, Spectrum, cluster_sums

# Along a direction in which one cluster has this leverage, its residuals show 1% of its errors.
_BLIND_LEVERAGE = 0.99


@dataclass(frozen=True, eq=False)
class Clusters(CovarianceType):
    """One or two sets of clusters.

    Attributes
    ----------
    codes : tuple of ndarray
        Each row's cluster in each set, numbered from 0 without gaps.
    use_correction : bool
        Whether `meat` has Stata's and statsmodels' small-sample factor.
    labels : tuple of pandas.Index
        The user's names for them, where they are known.
    order : {1, 2, 3}
        CR1 is that meat. CR2 and CR3 correct for each cluster's leverage in its place.
    called : str
        The name that the user gave. "cluster" also lets the degrees of freedom allow for the
        errors' correlation.
    """

    codes: tuple[Indices, ...]
    use_correction: bool = True
    labels: tuple[Any, ...] = ()
    order: int = 2
    called: str = "cluster"

    @property
    def name(self) -> str:
        return self.called

    @property
    def counts(self) -> list[int]:
        """The number of clusters in each set."""
        return [int(codes.max()) + 1 for codes in self.codes]

    def facts(self) -> list[tuple[str, str]]:
        correction = f"CR{self.order}" if self.use_correction else "none"
        facts = [("No. Clusters:", " and ".join(map(str, self.counts)))]
        return facts + [("Correction:", correction)] * (correction != self.called)

    def describe(self, way: int, code: int) -> str:
        if not self.labels:
            return super().describe(way, code)
        return f"{self.labels[way].name} = {self.labels[way][code]}"

    @cached_property
    def _signed(self) -> list[tuple[int, Indices]]:
        parts = [(1, codes) for codes in self.codes]
        if len(parts) == 2:
            pairs = self.codes[0].astype(np.int64) * self.counts[1] + self.codes[1]
            parts.append((-1, np.unique(pairs, return_inverse=True)[1]))
        return parts

    def meat(self, equations: Equations) -> Floats:
        """Sum the scores within clusters; two ways, add both and subtract their intersection."""
        scores = equations.scores
        total = np.zeros((scores.shape[1],) * 2)
        for sign, codes in self._signed:
            count = len(sums := cluster_sums(scores, codes))
            total += sign * (count / (count - 1) if self.use_correction else 1) * (sums.T @ sums)
        return total

    def variance(self, equations: Equations) -> tuple[Floats, Freedom]:
        if self.order == 1 or not equations.basis.size:
            return super().variance(equations)
        scores, spectra = np.nan_to_num(equations.scores), []
        total = np.zeros((scores.shape[1],) * 2)
        for sign, codes in self._signed:
            spectrum = Spectrum.of(equations, codes, (self.order - 1) / 2)
            sums = spectrum.corrected(cluster_sums(scores, codes))
            total += sign * (sums.T @ sums)
            if sign > 0:
                safe = self.called == "cluster"
                spectra.append(spectrum.correlated(equations, codes) if safe else spectrum)
        return total, Freedom(self.meat_df, tuple(spectra), equations.to_parameters)

    def corrected(self, equations: Equations) -> Equations:
        n, k = equations.basis.shape
        return equations.rescaled(np.sqrt((n - 1) / (n - k))) if self.use_correction else equations

    def df(self, equations: Equations) -> float:
        return self.meat_df

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        """They are the eigenvectors of a cluster's part of the hat matrix with eigenvalue 1."""
        found, root = {}, np.sqrt(equations.weight)
        for way, codes in enumerate(self.codes):
            members = _members(codes)
            for code in np.flatnonzero(np.bincount(codes, equations.leverage) > _BLIND_LEVERAGE):
                rows = members[code]
                block = equations.basis[rows] * root[rows, None]
                _, values, vectors = np.linalg.svd(block, full_matrices=False)
                if (whole := values**2 > _BLIND_LEVERAGE).any():
                    found[self.describe(way, int(code))] = vectors[whole].T
        return found

    @property
    def meat_df(self) -> float:
        return min(self.counts) - 1

    @property
    def groupings(self) -> tuple[Indices, ...]:
        return self.codes

    @property
    def resampled_unit(self) -> str:
        return "clusters"

    def random_counts(self, n: int, random: np.random.Generator) -> Floats:
        """A cluster's rows count alike. Two ways, the counts multiply (Owen and Eckles 2012)."""
        draws = [random.exponential(size=codes.max() + 1)[codes] for codes in self.codes]
        return np.asarray(np.prod(draws, axis=0))


def _members(codes: Indices) -> list[Indices]:
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
