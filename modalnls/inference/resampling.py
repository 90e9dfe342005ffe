"""The bootstrap, which repeats the whole estimator on resampled rows."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.forward import is_wide
from modalnls.estimation.methods import Start
from modalnls.estimation.procedure import Settings, estimate
from modalnls.estimation.sample import Sample
from modalnls.estimation.start import UndefinedError
from modalnls.estimation.terms import Terms
from modalnls.exceptions import EstimationError
from modalnls.functions.user import raise_own_error
from modalnls.inference.dependence import Autocorrelation, Clusters
from modalnls.inference.sandwich import unidentified


@dataclass(frozen=True)
class Estimator(ABC):
    """The data, and a whole fit that can be repeated on other rows."""

    sample: Sample
    start: Start
    settings: Settings

    @abstractmethod
    def run(self) -> tuple[Floats, Floats] | None:
        """Return the parameters and which were kept, with NaN where unknown; None on failure."""


@dataclass(frozen=True)
class ParametricEstimator(Estimator):
    """The fit of a given mean function."""

    terms: Terms

    def run(self) -> tuple[Floats, Floats] | None:
        if len(self.sample) <= self.terms.size and not is_wide(len(self.sample), self.terms):
            return None
        result = estimate(self.sample, self.terms, self.start, self.settings)
        if not result.fit.solution.converged:
            return None
        params, selected = result.fit.beta.copy(), np.zeros(self.terms.size)
        selected[result.fit.free] = 1
        # A rare level may be absent from a draw, which then says nothing about it.
        unknown = unidentified(result.pilot or result.fit)
        params[unknown] = selected[unknown] = np.nan
        return params, selected


@dataclass(frozen=True)
class Plan:
    """Everything that a replicate needs. `scheme` says how the rows depend on each other."""

    estimator: Estimator
    scheme: Clusters | Autocorrelation | None

    def replicate(self, seed: np.random.SeedSequence) -> tuple[Floats, Floats] | None:
        """Draw rows, and run the estimator on them."""
        rows, dependence = self._draw(np.random.default_rng(seed))
        original = self.estimator
        levels = [np.flatnonzero(np.isin(rows, level)) for level in original.start.levels]
        units = dependence.codes[0] if isinstance(dependence, Clusters) else None
        sample, start = original.sample.subset(rows), replace(original.start, levels=levels)
        settings = replace(original.settings, dependence=dependence, units=units)
        outcome = None
        with np.errstate(all="ignore"):
            with suppress(EstimationError, UndefinedError, np.linalg.LinAlgError):
                outcome = replace(original, sample=sample, start=start, settings=settings).run()
            if outcome is None and sample.g.has_local_optima and start.hint is not None:
                # The solver takes g's errors for the edge of its domain, but the hint is the fit.
                raise_own_error(sample.g, sample.X, start.hint)
        return outcome

    def _draw(
        self, random: np.random.Generator
    ) -> tuple[Indices, Clusters | Autocorrelation | None]:
        n, scheme = len(self.estimator.sample), self.scheme
        if scheme is None:
            return random.integers(n, size=n), None
        if isinstance(scheme, Autocorrelation):
            length = min(2 * scheme.maxlags + 1, n // 2)
            firsts = random.integers(n, size=-(-n // length))
            times = (firsts[:, None] + np.arange(length)).ravel()[:n] % n
            return times if scheme.order is None else scheme.order[times], replace(
                scheme, order=None
            )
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
