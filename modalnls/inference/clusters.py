"""The covariance for rows that depend on each other within clusters."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.problem import Problem
from modalnls.functions.absorbed import Absorbed
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.equations import Equations
from modalnls.inference.freedom import Freedom, Spectrum, cluster_sums

# Along a direction in which one cluster has this leverage, its residuals show 1% of its errors.
_BLIND_LEVERAGE, _SUSPECT_LEVERAGE = 0.99, 0.3
# A factor with fewer levels is a control, and its levels are no sample of units.
_FEWEST_UNITS = 20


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
        (n, k), spectra = equations.basis.shape, []
        total = np.zeros((k, k))
        for sign, codes in self._signed:
            wider, uncounted = _with_crossing_effects(equations, codes)
            spectrum = Spectrum.of(wider, codes, (self.order - 1) / 2)
            sums = spectrum.corrected(cluster_sums(np.nan_to_num(wider.scores), codes))[:, :k]
            total += sign * (sums.T @ sums) * (n / max(n - uncounted, 1))
            if sign > 0:
                safe = self.called == "cluster"
                spectra.append(spectrum.correlated(wider, codes) if safe else spectrum)
        return total, Freedom(self.meat_df, tuple(spectra), equations.to_parameters)

    def corrected(self, equations: Equations) -> Equations:
        n, k = equations.basis.shape
        k += equations.absorption.rank_beyond(self.codes) if equations.absorption else 0
        return (
            equations.rescaled(np.sqrt((n - 1) / max(n - k, 1)))
            if self.use_correction
            else equations
        )

    def df(self, equations: Equations) -> float:
        return self.meat_df

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        """They are the eigenvectors of a cluster's part of the hat matrix with eigenvalue 1."""
        found, root = {}, np.sqrt(equations.weight)
        for way, codes in enumerate(self.codes):
            # Absorbed effects can make up the rest of a leverage that is already large.
            if np.bincount(codes, equations.leverage).max() < _SUSPECT_LEVERAGE:
                continue
            members, wider = _members(codes), _with_crossing_effects(equations, codes)[0]
            for code in np.flatnonzero(np.bincount(codes, wider.leverage) > _BLIND_LEVERAGE):
                rows = members[code]
                block = wider.basis[rows] * root[rows, None]
                _, values, vectors = np.linalg.svd(block, full_matrices=False)
                vectors = vectors[:, : equations.basis.shape[1]]
                if (
                    whole := (values**2 > _BLIND_LEVERAGE) & (np.abs(vectors).sum(axis=1) > 0.1)
                ).any():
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


def whole_units(problem: Problem, kind: CovarianceType) -> CovarianceType:
    """Return what folds and the bootstrap keep together: the clusters, or else absorbed units."""
    if kind.groupings or not isinstance(g := problem.g, Absorbed) or max(g.sizes) < _FEWEST_UNITS:
        return kind
    places = g.places(problem.rows.columns())[np.argmax(g.sizes)]
    return Clusters((places - places.min(),))


def _with_crossing_effects(equations: Equations, codes: Indices) -> tuple[Equations, int]:
    """Add the absorbed effects that cross the clusters to the basis, or count them if too many."""
    if (absorption := equations.absorption) is None:
        return equations, 0
    if (columns := absorption.basis_beyond(codes)) is None:
        return equations, absorption.rank_beyond((codes,))
    rest = np.hstack([equations.scores - equations.psi[:, None] * equations.basis, 0 * columns])
    return replace(equations.along(np.hstack([equations.basis, columns])), passed_on=rest), 0


def _members(codes: Indices) -> list[Indices]:
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
