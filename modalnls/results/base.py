"""The results of a fit."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base import wrapper
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper

from modalnls._typing import Floats, Mask
from modalnls.estimation.losses import Modal, Squared
from modalnls.estimation.procedure import Estimate, Settings, Trace
from modalnls.estimation.scale import OUTLIER_CUTOFF, robust_scale
from modalnls.estimation.solver import solve
from modalnls.exceptions import ModalNLSWarning
from modalnls.inference.checks import FormTest, reset_test
from modalnls.inference.sandwich import Covariance, CovarianceType, covariance, on_bound
from modalnls.results.diagnosis import diagnose, is_exact
from modalnls.results.render import Summary
from modalnls.results.summary import summarize

if TYPE_CHECKING:
    from modalnls.models.base import PenalizedModel


def check_level(alpha: float) -> float:
    """Refuse a significance level outside (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")
    return alpha


class Results(LikelihoodModelResults):
    """A fitted model. Vectors and matrices are pandas objects if the data was.

    Attributes
    ----------
    params : array_like
        The estimates; exactly 0 where a parameter was dropped.
    params_penalized : array_like
        The penalized solution at `alpha`. With a numeric `alpha` it is `params`.
    selected : array_like of bool
        Which parameters were kept.
    alpha : float
        The penalty's level; 0 without a penalty.
    bandwidth : float
        h, at a row of median spread; infinite for least squares.
    scale : float
        The errors' standard deviation (not their variance), at a row of median spread.
    objective : float
        The loss summed over rows, without the penalty: h**2 (1 - w), or r**2 / 2.
    converged : bool
        Whether the optimality conditions hold.
    weights : array_like
        Each row's robustness weight, from 0 to 1.
    outliers : array_like of bool
        The rows more than 3.5 robust scales, at their own spread, from the fit.
    fittedvalues, resid : array_like
        g, and the response less g.
    nobs, df_resid, df_model : int
        The rows used; those less the kept parameters; the kept parameters less any intercept.
    """

    model: "PenalizedModel"

    def __init__(
        self,
        model: "PenalizedModel",
        estimate: Estimate,
        settings: Settings,
        kind: CovarianceType,
        known: Covariance | None = None,
    ) -> None:
        fit = estimate.fit
        super().__init__(model, fit.beta, scale=fit.scale, use_t=True)
        self.estimate, self.fit, self.settings, self.kind = estimate, fit, settings, kind
        self.names = model.layout.names
        self.params_penalized, self.alpha = estimate.penalized, estimate.alpha
        self.selected = np.isin(np.arange(len(fit.beta)), fit.free)
        self.bandwidth = fit.loss.bandwidth if isinstance(fit.loss, Modal) else np.inf
        self.converged = bool(fit.solution.converged)
        self.nobs = len(fit.sample)
        self.df_resid = self.nobs - len(fit.free)
        self.df_model = len(fit.free) - model.k_constant
        with np.errstate(all="ignore"):
            self._describe_rows()
            self.covariance = known or covariance(fit, kind)
        self.cov_type, self.df_resid_inference = kind.name, self.covariance.df
        self.cov_params_default = self.covariance.matrix.copy()
        unidentified = self.covariance.unidentified
        self.cov_params_default[np.ix_(unidentified, self.selected)] = np.nan
        self.cov_params_default[np.ix_(self.selected, unidentified)] = np.nan

    def _describe_rows(self) -> None:
        fit = self.fit
        self.fittedvalues = fit.sample.fitted(fit.beta)
        self.resid = fit.sample.y - self.fittedvalues
        residuals = np.nan_to_num(self.resid * fit.sample.precision, nan=np.inf)
        terms = fit.loss.terms(residuals)
        self.objective, self.weights = float(terms.rho.sum()), terms.weight * fit.kept
        scale = fit.scale
        if isinstance(fit.loss, Squared):
            scale = robust_scale(fit.sample, residuals, len(fit.free))
        self.outliers = np.abs(residuals) > OUTLIER_CUTOFF * scale

    @property
    def was_penalized(self) -> bool:
        """Whether any parameter was open to selection."""
        return self.estimate.trace is not None

    @cached_property
    def findings(self) -> list[ModalNLSWarning]:
        """The warnings that the fit gave."""
        with np.errstate(all="ignore"):
            return diagnose(self)

    @cached_property
    def _testable(self) -> Mask:
        return self.selected & ~on_bound(self.fit) & ~self.covariance.unidentified

    @cached_property
    def bse(self) -> Floats:
        """Standard errors; NaN where a parameter is dropped, on a bound or not identified."""
        return np.where(self._testable, np.sqrt(np.abs(self.covariance.matrix.diagonal())), np.nan)

    @cached_property
    def tvalues(self) -> Floats:
        """The estimates over their standard errors."""
        with np.errstate(all="ignore"):
            return self.params / self.bse

    @cached_property
    def pvalues(self) -> Floats:
        """Two-sided p-values from the t distribution."""
        return 2 * stats.t.sf(np.abs(self.tvalues), self.df_resid_inference)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return each parameter's lower and upper limit at the level 1 - `alpha`."""
        half = self.quantile(alpha) * self.bse
        return np.column_stack([self.params - half, self.params + half])

    def quantile(self, alpha: float) -> float:
        """The t quantile of a two-sided interval at the level 1 - `alpha`."""
        return float(stats.t.isf(check_level(alpha) / 2, self.df_resid_inference))

    @property
    def xi(self) -> Any:
        """Theorem 2's Xi on the selected parameters, leaving out any on a bound."""
        return self._on_selected(self.covariance.xi)

    @property
    def omega(self) -> Any:
        """Theorem 2's Omega, such that the covariance is inv(xi) omega inv(xi) / nobs."""
        return self._on_selected(self.covariance.omega)

    def _on_selected(self, matrix: Floats) -> Any:
        if not self.model.dataset.rows.labelled:
            return matrix
        names = [self.names[j] for j in self.covariance.estimated]
        return pd.DataFrame(matrix, index=names, columns=names)

    @cached_property
    def trace(self) -> Trace:
        """The path as arrays; without a penalty, the one fit."""
        if self.estimate.trace is not None:
            return self.estimate.trace()
        return Trace(np.zeros(1), self.params[None], np.full(1, np.nan), np.array([self.converged]))

    @property
    def path(self) -> pd.DataFrame:
        """For each alpha: the number of parameters kept, the criterion, and convergence."""
        alphas, params, criterion, converged = self.trace
        kept = ((params != 0) | (self.model.terms.owner < 0)).sum(axis=1)
        columns = {"alpha": alphas, "df": kept, "criterion": criterion, "converged": converged}
        return pd.DataFrame(columns)

    @property
    def path_params(self) -> pd.DataFrame:
        """The penalized solution at each alpha of `path`."""
        alphas = pd.Index(self.trace.alphas, name="alpha")
        return pd.DataFrame(self.trace.params, index=alphas, columns=self.names)

    @cached_property
    def form_test(self) -> FormTest | None:
        """The RESET-type test in the summary; None where the data leave no room for it."""
        if is_exact(self.fit) or not self.converged:
            return None
        with np.errstate(all="ignore"):
            return reset_test(self.fit, self.covariance.estimated, self.kind)

    def predict(self, exog: Any = None) -> Any:
        """Return g for new rows, matching columns by name; NaN where a row is incomplete."""
        return self.model.predict(self.params, exog)

    def refit(self) -> "ResultsWrapper":
        """Return the unpenalized fit of the selected parameters alone: the view for tables.

        It keeps this fit's bandwidth, spread, rows and covariance type.
        """
        fit, model = self.fit, self.model.restricted(self.fit.free)
        sample = replace(fit.sample, g=model.g, bounds=model.limits)
        free = np.arange(len(fit.free))
        with np.errstate(all="ignore"):
            solution = solve(sample.subset(fit.kept), fit.loss, fit.beta[fit.free], free)
        fit = replace(fit, sample=sample, free=free, solution=solution)
        if isinstance(fit.loss, Squared):
            fit = replace(fit, scale=float(np.sqrt(2 * solution.loss / self.df_resid)))
        estimate = Estimate(fit, fit.beta, np.zeros(len(free), dtype=bool))
        settings = replace(self.settings, penalty=None, alpha=None)
        return ResultsWrapper(type(self)(model, estimate, settings, self.kind))

    def summary(self, alpha: float = 0.05, title: str | None = None) -> Summary:
        """Summarize the fit; the result has `as_text`, `as_html`, `as_latex` and `as_csv`.

        Parameters
        ----------
        alpha : float
            The significance level of the intervals.
        title : str, optional
            Replaces the heading.
        """
        with np.errstate(all="ignore"):
            return summarize(self, alpha, title)


class ResultsWrapper(LikelihoodResultsWrapper):
    """Labels the results' arrays with the names and index of the user's data."""

    _wrap_attrs = {  # noqa: RUF012
        **dict.fromkeys(["params", "bse", "tvalues", "pvalues"], "columns"),
        **dict.fromkeys(["selected", "params_penalized"], "columns"),
        **dict.fromkeys(["fittedvalues", "resid", "weights", "outliers"], "rows"),
    }

    def __repr__(self) -> str:
        kept = f"{self.selected.sum()} of {len(self.params)} parameters"
        return f"<{type(self.model).__name__} results: {self.nobs} rows, {kept}>"


wrapper.populate_wrapper(ResultsWrapper, Results)
