"""Quasi-likelihood: mean effects for counts, amounts and shares (Wedderburn 1974)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.core.fit import Fit
from modalnls.core.losses import Loss, LossTerms
from modalnls.core.mstep import Shrinkage
from modalnls.core.problem import Problem
from modalnls.estimators.absorbed import AbsorbedLeastSquares
from modalnls.estimators.base import Stage, Start
from modalnls.estimators.least_squares import LeastSquares
from modalnls.functions.base import Restricted
from modalnls.functions.index import IndexFunction, regress

FAMILIES = ("poisson", "gamma", "binomial")
# A mean on its way to an end of its range is held this far inside it.
_LEAST, _MOST = 1e-100, 1 - 1e-15


@dataclass(frozen=True)
class Deviance(Loss):
    """Half a family's deviance. It is also the spread that the family's variance function gives."""

    family: str

    counts_parameters = has_variance = True

    @property
    def limits(self) -> tuple[float, float]:
        """The range of the response."""
        return 0.0, 1.0 if self.family == "binomial" else np.inf

    def _inside(self, mean: Floats) -> Floats:
        return np.clip(mean, _LEAST, _MOST if self.family == "binomial" else 1 / _LEAST)

    def variance(self, mean: Floats) -> Floats:
        """Return V, to which the response's variance is proportional."""
        mean = self._inside(mean)
        return (
            mean
            if self.family == "poisson"
            else mean * (mean if self.family == "gamma" else 1 - mean)
        )

    def terms(self, y: Floats, mean: Floats, precision: Floats) -> LossTerms:
        inside, (low, high) = self._inside(mean), self.limits
        if self.family == "gamma":
            rho = y / inside - 1 - np.log(np.where(y > 0, y, 1.0) / inside)
        else:
            rho = special.kl_div(y, inside)
            rho = rho + special.kl_div(1 - y, 1 - inside) if self.family == "binomial" else rho
        weight = 1 / self.variance(mean)
        rho = np.where((mean >= low) & (mean <= high) & (mean < np.inf), rho * precision**2, np.inf)
        return LossTerms(rho, (y - inside) * precision * weight, weight, weight)

    @property
    def sources(self) -> Indices:
        """The spread follows the fitted value alone."""
        return np.array([-1])

    def relative(self, X: Floats, fitted: Floats) -> Floats:
        """Return the root of V."""
        return np.sqrt(self.variance(fitted))

    def describe(self, columns: Sequence[str]) -> list[str]:
        """Write the root of V."""
        return [{"poisson": "sqrt(fit)", "gamma": "fit"}.get(self.family, "sqrt(fit * (1 - fit))")]

    def log_slope(self, fitted: Floats) -> Floats:
        """Return the derivative of its logarithm by the fitted value."""
        mean = self._inside(fitted)
        slope = {"poisson": 1 + 0 * mean, "gamma": 2 * mean}.get(self.family, 1 - 2 * mean)
        return np.asarray(0.5 * slope / self.variance(mean))


@dataclass(frozen=True)
class QuasiLikelihood(LeastSquares):
    """Minimises a `Deviance`. Residuals are Pearson's, and the scale is their root mean square."""

    title = "Penalized Quasi-Likelihood Results"

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        g = problem.g.full if isinstance(problem.g, Restricted) else problem.g
        if isinstance(g, IndexFunction) and start.hint is None:
            # The mean function's own guesses are for a median, which here may be an end of the
            # range.
            X, level = (
                problem.thinned(10_000).rows.columns(),
                g.inverse(problem.rows.y.mean(keepdims=True)),
            )
            columns = problem.g.factored(X, np.zeros(start.size), np.arange(start.size))[2]
            start = replace(start, hint=regress(columns, np.full(len(X), np.nan_to_num(level[0]))))
        return super().pilot(problem, start, free, stage)

    def polish(self, fit: Fit, shrinkage: Shrinkage | None = None) -> Fit:
        fit = super().polish(fit, shrinkage)
        # Least squares leaves a shrunken fit's scale alone, but the variance must follow the fit.
        return fit if shrinkage is None else self.scaled(fit)

    def scaled(self, fit: Fit) -> Fit:
        assert isinstance(self.loss, Deviance)
        problem = fit.problem.with_spread(np.sqrt(self.loss.variance(fit.fitted)))
        squares = problem.around(fit.fitted) ** 2 * (
            1.0 if problem.rows.counts is None else problem.rows.counts
        )
        df = max(len(problem) - len(fit.free) - problem.g.absorbed_df, 1)
        return replace(
            fit, problem=problem, scale=float(np.sqrt(squares.sum() / df)), spread=self.loss
        )

    def is_exact(self, fit: Fit) -> bool:
        return bool(
            np.abs(fit.problem.rows.y - fit.fitted).max(initial=0) <= fit.problem.rows.resolution
        )

    def facts(self, fit: Fit) -> list[tuple[str, float | str]]:
        assert isinstance(self.loss, Deviance)
        return [("Variance:", self.loss.family)]

    def notes(self, fit: Fit) -> list[str]:
        if fit.problem.g.label_columns and self.loss == Deviance("binomial"):
            return [
                "With few rows in each level, absorbed effects bias a binomial fit away from zero."
            ]
        return []


@dataclass(frozen=True)
class AbsorbedQuasiLikelihood(QuasiLikelihood, AbsorbedLeastSquares):
    """The same with absorbed effects; for Poisson, PPML."""
