"""The bootstrap, which repeats the whole estimator on resampled rows."""

from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.methods import Start
from modalnls.estimation.procedure import Settings, estimate
from modalnls.estimation.sample import Sample
from modalnls.estimation.terms import Terms
from modalnls.inference.dependence import Autocorrelation, Clusters
from modalnls.inference.sandwich import unidentified


@dataclass(frozen=True)
class Plan:
    """Everything that a replicate needs. `scheme` says how the rows depend on each other."""

    sample: Sample
    terms: Terms
    start: Start
    settings: Settings
    scheme: Clusters | Autocorrelation | None

    def replicate(self, seed: np.random.SeedSequence) -> tuple[Floats, Floats] | None:
        """Return one draw's parameters and selection, with NaN where it cannot tell; or None."""
        rows, dependence = self._draw(np.random.default_rng(seed))
        levels = [np.flatnonzero(np.isin(rows, level)) for level in self.start.levels]
        units = dependence.codes[0] if isinstance(dependence, Clusters) else None
        settings = replace(self.settings, dependence=dependence, units=units)
        if len(rows) <= len(self.terms.free(frozenset())):
            return None
        try:
            with np.errstate(all="ignore"):
                start = replace(self.start, levels=levels)
                result = estimate(self.sample.subset(rows), self.terms, start, settings)
                # A rare level may be absent from a draw, which then says nothing about it.
                unknown = unidentified(result.pilot or result.fit)
        except ValueError:
            return None
        if not result.fit.solution.converged:
            return None
        params, selected = result.fit.beta.copy(), np.zeros(self.terms.size)
        selected[result.fit.free] = 1
        params[unknown] = selected[unknown] = np.nan
        return params, selected

    def _draw(
        self, random: np.random.Generator
    ) -> tuple[Indices, Clusters | Autocorrelation | None]:
        n, scheme = len(self.sample), self.scheme
        if scheme is None:
            return random.integers(n, size=n), None
        if isinstance(scheme, Autocorrelation):
            length = min(2 * scheme.maxlags + 1, n // 2)
            firsts = random.integers(n, size=-(-n // length))
            return (firsts[:, None] + np.arange(length)).ravel()[:n] % n, scheme
        # Each set of clusters is drawn in turn, and a cluster drawn twice counts as two.
        rows: Indices = np.arange(n)
        labels: list[Indices] = []
        for codes, count in zip(scheme.codes, scheme.counts, strict=True):
            order = np.argsort(codes[rows], kind="stable")
            members = np.split(order, np.cumsum(np.bincount(codes[rows], minlength=count))[:-1])
            drawn = [members[cluster] for cluster in random.integers(count, size=count)]
            chosen = np.concatenate(drawn)
            rows, labels = rows[chosen], [earlier[chosen] for earlier in labels]
            labels.append(np.repeat(np.arange(count), [len(part) for part in drawn]))
        return rows, replace(
            scheme, codes=tuple(np.unique(c, return_inverse=True)[1] for c in labels)
        )
