"""The covariance types. Each says how rows depend on each other, and corrects for few of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from statsmodels.stats.sandwich_covariance import S_hac_simple

from modalnls._typing import Floats, Indices
from modalnls.inference.equations import FULL_LEVERAGE, Equations

# Along a direction in which one cluster has this leverage, its residuals show 1% of its errors.
_BLIND_LEVERAGE = 0.99


class CovarianceType:
    """Independent rows, with no correction: HC0. A subclass overrides what it does otherwise."""

    #: Whether the meat holds under uneven spread.
    robust = True

    @property
    def name(self) -> str:
        """What the summary calls it."""
        return type(self).__name__

    def facts(self) -> list[tuple[str, str]]:
        """Return further lines for the summary."""
        return []

    def meat(self, equations: Equations) -> Floats:
        """Return the covariance of the summed scores: n Omega."""
        scores = equations.scores
        return scores.T @ scores

    def corrected(self, equations: Equations) -> Equations:
        """Undo what fitting has taken from the scores."""
        return equations

    def df(self, equations: Equations, contrast: Floats | None = None) -> float:
        """Return the degrees of freedom of a contrast, given in the basis, or of a typical one."""
        return len(equations.basis) - equations.basis.shape[1]

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        """Return, by what causes them, the directions in which the meat is zero by construction."""
        lone = equations.leverage > FULL_LEVERAGE
        rows = equations.basis[lone].T * np.sqrt(equations.weight[lone])
        return {"": rows} if lone.any() else {}

    @property
    def meat_df(self) -> float:
        """Where rows are dependent, the meat's degrees of freedom. Selection allows for them."""
        return np.inf

    @property
    def groupings(self) -> tuple[Indices, ...]:
        """Each row's cluster, for every set of clusters. Folds keep the first set whole."""
        return ()

    def describe(self, way: int, code: int) -> str:
        """Name a cluster of one set."""
        return f"cluster {code + 1} of set {way + 1}"

    @property
    def resampled_unit(self) -> str:
        """What `resample` draws."""
        return "rows"

    def resample(self, n: int, random: np.random.Generator) -> tuple[Indices, "CovarianceType"]:
        """Draw rows for the bootstrap, and return this type for them."""
        return random.integers(n, size=n), self


@dataclass(frozen=True)
class Heteroskedastic(CovarianceType):
    """MacKinnon and White's HC0 to HC3."""

    order: int = 3

    @property
    def name(self) -> str:
        return f"HC{self.order}"

    def corrected(self, equations: Equations) -> Equations:
        n, k = equations.basis.shape
        if self.order < 2:
            return equations.rescaled((n / (n - k)) ** (self.order / 2))
        lone, psi = equations.leverage > FULL_LEVERAGE, equations.psi
        inflated = equations.rescaled(
            np.where(lone, 1, 1 - equations.leverage) ** ((1 - self.order) / 2)
        )
        # Such a row's residual is zero by construction, so the others' variance stands in.
        pooled = np.sqrt(psi @ psi / equations.classical_df)
        return replace(inflated, psi=np.where(lone, pooled, inflated.psi))

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        return super().blind_directions(equations) if self.order < 2 else {}


@dataclass(frozen=True)
class Classical(CovarianceType):
    """Errors that are alike in every row: psi**2 and psi' are pooled, as in the paper's (4.1)."""

    robust = False

    @property
    def name(self) -> str:
        return "nonrobust"

    def meat(self, equations: Equations) -> Floats:
        psi, basis = equations.psi, equations.basis
        return np.asarray(basis.T @ basis * (psi @ psi / equations.kept.sum()))

    def corrected(self, equations: Equations) -> Equations:
        n = equations.kept.sum()
        pooled = np.full(len(equations.psi), equations.curvature.sum() / n)
        return replace(equations.rescaled(np.sqrt(n / equations.classical_df)), curvature=pooled)

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        return {}


@dataclass(frozen=True, eq=False)
class Clusters(CovarianceType):
    """One or two sets of clusters, with Stata's and statsmodels' small-sample factor.

    Attributes
    ----------
    codes : tuple of ndarray
        Each row's cluster in each set, numbered from 0 without gaps.
    labels : tuple of pandas.Index
        The user's names for them, where they are known.
    """

    codes: tuple[Indices, ...]
    use_correction: bool = True
    labels: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return "cluster"

    @property
    def counts(self) -> list[int]:
        """The number of clusters in each set."""
        return [int(codes.max()) + 1 for codes in self.codes]

    def facts(self) -> list[tuple[str, str]]:
        return [("No. Clusters:", " and ".join(map(str, self.counts)))]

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
            count = int(codes.max()) + 1
            sums = np.array([np.bincount(codes, column) for column in scores.T]).reshape(-1, count)
            total += sign * (count / (count - 1) if self.use_correction else 1) * (sums @ sums.T)
        return total

    def corrected(self, equations: Equations) -> Equations:
        n, k = equations.basis.shape
        return equations.rescaled(np.sqrt((n - 1) / (n - k))) if self.use_correction else equations

    def df(self, equations: Equations, contrast: Floats | None = None) -> float:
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

    def resample(self, n: int, random: np.random.Generator) -> tuple[Indices, CovarianceType]:
        """Each set of clusters is drawn in turn, and a cluster drawn twice counts as two."""
        rows: Indices = np.arange(n)
        labels: list[Indices] = []
        for codes, count in zip(self.codes, self.counts, strict=True):
            members = _members(codes[rows], count)
            drawn = [members[cluster] for cluster in random.integers(count, size=count)]
            chosen = np.concatenate(drawn)
            rows, labels = rows[chosen], [earlier[chosen] for earlier in labels]
            labels.append(np.repeat(np.arange(count), [len(part) for part in drawn]))
        renumbered = tuple(np.unique(codes, return_inverse=True)[1] for codes in labels)
        return rows, Clusters(renumbered, self.use_correction)


def _members(codes: Indices, count: int = 0) -> list[Indices]:
    ends = np.cumsum(np.bincount(codes, minlength=count))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


@dataclass(frozen=True, eq=False)
class Autocorrelated(CovarianceType):
    """Newey and West's estimator, for `rows` rows; `order` puts them in the order of time."""

    maxlags: int
    rows: int
    use_correction: bool = False
    order: Indices | None = None

    @property
    def name(self) -> str:
        return "HAC"

    def facts(self) -> list[tuple[str, str]]:
        return [("Lags (Bartlett):", str(self.maxlags))]

    def meat(self, equations: Equations) -> Floats:
        scores = equations.scores if self.order is None else equations.scores[self.order]
        return np.asarray(S_hac_simple(scores, nlags=self.maxlags))

    def corrected(self, equations: Equations) -> Equations:
        n, k = equations.basis.shape
        return equations.rescaled(np.sqrt(n / (n - k))) if self.use_correction else equations

    @property
    def meat_df(self) -> float:
        """The equivalent degrees of freedom of Bartlett's window."""
        return 1.5 * self.rows / (self.maxlags + 1)

    @property
    def resampled_unit(self) -> str:
        return "blocks"

    def resample(self, n: int, random: np.random.Generator) -> tuple[Indices, CovarianceType]:
        """The circular block bootstrap."""
        length = min(2 * self.maxlags + 1, n // 2)
        firsts = random.integers(n, size=-(-n // length))
        times = (firsts[:, None] + np.arange(length)).ravel()[:n] % n
        return times if self.order is None else self.order[times], replace(self, order=None)
