"""The results of a fit."""

from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base import wrapper
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper
from statsmodels.regression._prediction import PredictionResults
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults

from modalnls._typing import Floats, Mask
from modalnls.estimation.losses import Modal, Squared
from modalnls.estimation.procedure import Estimate, Settings, Trace
from modalnls.estimation.scale import OUTLIER_CUTOFF, robust_scale
from modalnls.estimation.solver import solve
from modalnls.exceptions import ModalNLSWarning
from modalnls.inference.checks import FormTest, reset_test
from modalnls.inference.dependence import Clusters
from modalnls.inference.sandwich import Covariance, CovarianceType, covariance, on_bound
from modalnls.results import arguments, hypotheses, plots, prediction, stargazer
from modalnls.results.bootstrap import Bootstrap, bootstrap
from modalnls.results.diagnosis import diagnose, is_exact
from modalnls.results.margins import MarginalEffects, marginal_effects
from modalnls.results.render import Summary, check_level
from modalnls.results.summary import Report, report, summarize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.models.base import PenalizedModel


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
        start_params: Floats | None = None,
        known: Covariance | None = None,
    ) -> None:
        fit = estimate.fit
        super().__init__(model, fit.beta, scale=fit.scale, use_t=True)
        self.estimate, self.fit, self.settings, self.kind = estimate, fit, settings, kind
        self.names, self.start_params = model.layout.names, start_params
        self.exact, self.was_penalized = is_exact(fit), estimate.trace is not None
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

    @cached_property
    def findings(self) -> list[ModalNLSWarning]:
        """The warnings that the fit gave."""
        with np.errstate(all="ignore"):
            return diagnose(self)

    @cached_property
    def testable(self) -> Mask:
        """Mark the parameters that have a standard error."""
        return self.selected & ~on_bound(self.fit) & ~self.covariance.unidentified

    @cached_property
    def bse(self) -> Floats:
        """Standard errors; NaN where a parameter is dropped, on a bound or not identified."""
        return np.where(self.testable, np.sqrt(np.abs(self.covariance.matrix.diagonal())), np.nan)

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
        if self.exact or not self.converged:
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
        self._require_data()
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
        return summarize(self, alpha, title)

    @cached_property
    def report(self) -> Report:
        """The summary's facts and notes."""
        with np.errstate(all="ignore"):
            return report(self)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a tidy table with a row for each parameter, dropped ones included."""
        columns = [self.params, self.bse, self.tvalues, self.pvalues, *self.conf_int(alpha).T]
        headers = ["coef", "std_err", "t", "pvalue", "ci_lower", "ci_upper"]
        table = pd.DataFrame(
            np.column_stack(columns), pd.Index(self.names, name="parameter"), headers
        )
        return table.assign(selected=self.selected)

    def get_robustcov_results(
        self, cov_type: str = "HC1", use_t: bool | None = None, **cov_kwds: Any
    ) -> "ResultsWrapper":
        """Return the same estimate with another covariance type.

        Selection is not repeated. To calibrate it to clusters, pass them to `fit`.
        """
        self._require_data()
        if use_t is False:
            raise ValueError("use_t=False is not supported: every covariance uses t quantiles.")
        kind = arguments.covariance_type(cov_type, cov_kwds, self.model.dataset.rows)
        return ResultsWrapper(
            type(self)(self.model, self.estimate, self.settings, kind, self.start_params)
        )

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test each linear hypothesis, given as in statsmodels, such as "educ = 2 * exper"."""
        matrix = self.covariance.matrix if cov_p is None else cov_p
        return super().t_test(hypotheses.constraints(self, r_matrix), matrix, use_t)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test linear hypotheses jointly. One on a dropped parameter is refused."""
        read = hypotheses.standardized if invcov is None else hypotheses.constraints
        matrix = self.covariance.matrix if cov_p is None else cov_p
        return super().wald_test(
            read(self, r_matrix), matrix, invcov, use_f, df_constraints, scalar
        )

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test each kept term, such as all of a factor's dummies."""
        return hypotheses.by_term(self, skip_single, extra_constraints or [], combine_terms or [])

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05
    ) -> MultiCompResult:
        """Compare each pair of a factor's levels, with p-values corrected by `method`."""
        return hypotheses.pairwise(self, term_name, method, alpha)

    def delta(self, function: Any) -> ContrastResults:
        """Estimate a function of the parameters, with a delta-method standard error.

        Parameters
        ----------
        function : str, list of str, or callable
            Arithmetic on parameter names, such as "1/(1+rho)"; or a function of `params`.

        Returns
        -------
        ContrastResults
            As from `t_test`, with `effect`, `sd`, `conf_int()` and `summary()`.
        """
        return hypotheses.delta(self, function)

    def compare_restricted(self, restricted: Any) -> ContrastResults:
        """Test a nested fit against this one, by a robust likelihood-ratio-type F test.

        Both are refitted at this fit's bandwidth, spread and rows, and the statistic is calibrated
        by this fit's covariance. The result has `statistic`, `pvalue`, `df_num` and `df_denom`.
        """
        other = getattr(restricted, "_results", restricted)
        if not isinstance(other, Results):
            raise TypeError(f"restricted must be a fit, not a {type(restricted).__name__}.")
        self._require_data()
        return hypotheses.compare(self, other)

    def get_margeff(
        self,
        at: Any = "overall",
        method: str = "dydx",
        atexog: dict[str, Any] | None = None,
        dummy: bool = False,
    ) -> MarginalEffects:
        """Return each variable's marginal effect; for a factor, each level's discrete change.

        Parameters
        ----------
        at : {"overall", "mean", "median"} or dict
            Average the effects over the rows, or take them at the variables' means or medians.
            A dict is short for `atexog`.
        method : {"dydx", "eyex", "dyex", "eydx"}
            The derivative, the elasticity, or a semi-elasticity.
        atexog : dict, optional
            Values at which to hold some variables, by name.
        dummy : bool
            Whether numeric variables that are 0 or 1 get a discrete change too.
        """
        self._require_data()
        return marginal_effects(self, at, method, atexog, dummy)

    def get_prediction(self, exog: Any = None, weights: Any = None) -> PredictionResults:
        """Predict with confidence bands and prediction intervals; see its `summary_frame()`.

        Prediction intervals are for rows that are not outliers, and take their errors as normal
        with the fitted scale and spread. `weights` are the new rows' precision weights.
        """
        return prediction.predict(self, exog, weights)

    def bootstrap(
        self,
        reps: int = 500,
        seed: Any = 0,
        n_jobs: int | None = None,
        *,
        groups: Any = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Repeat the whole fit, with its tuning and selection, on resampled data.

        Parameters
        ----------
        reps : int
            The number of replicates.
        seed : int or Generator
            The same seed gives the same draws for any `n_jobs` and backend.
        n_jobs : int, optional
            As in joblib; -1 uses every core.
        groups : array_like or str, optional
            Clusters to resample. By default: those of the covariance, blocks of rows under HAC,
            and single rows otherwise.
        progress : bool
            Whether to show a progress bar.
        """
        self._require_data()
        scheme = self.kind.dependence
        if groups is not None:
            scheme = Clusters(arguments.cluster_codes(groups, self.model.dataset.rows))
        return bootstrap(self, arguments.count(reps, "reps", 2), seed, n_jobs, scheme, progress)

    def plot_path(self) -> "Figure":
        """Plot the penalized coefficients and the criterion against alpha."""
        self._require_data()
        with np.errstate(all="ignore"):
            return plots.plot_path(self)

    def plot_fit(self, x: str | None = None, alpha: float = 0.05) -> "Figure":
        """Plot the data and the fit with its bands, marking the outliers.

        With one variable, or with `x`, the curve is drawn along it, and the other variables are
        held at their medians or commonest levels. Otherwise the axis is the fitted value.
        """
        self._require_data()
        with np.errstate(all="ignore"):
            return plots.plot_fit(self, x, alpha)

    def plot_diagnostics(self) -> "Figure":
        """Plot the residuals, the weights against leverage, and the bandwidth's curve."""
        self._require_data()
        with np.errstate(all="ignore"):
            return plots.plot_diagnostics(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, and the columns that it used, to a file for :func:`modalnls.load`."""
        self._require_data()
        self.model.save_results(self, path)

    def remove_data(self) -> None:
        """Let go of every row. Estimates, tests, the summary and new predictions remain."""
        for name in ("report", "trace", "form_test"):
            getattr(self, name)
        self.model = self.model.without_data()
        nothing, nobody = np.zeros(0), np.zeros(0, dtype=bool)
        sample = replace(self.fit.sample, y=nothing, X=self.model.dataset.X, precision=nothing)
        self.fit = replace(self.fit, sample=sample, kept=nobody, suspects=None)
        self.estimate = replace(self.estimate, fit=self.fit, trace=None, pilot=None)
        self.settings = replace(self.settings, dependence=None, units=None)
        self.kind, self.covariance = (
            CovarianceType(self.cov_type),
            replace(self.covariance, leverage=nothing),
        )
        self.fittedvalues, self.resid, self.weights, self.outliers = (
            nothing,
            nothing,
            nothing,
            nobody,
        )

    def _require_data(self) -> None:
        if not len(self.fit.sample):
            raise ValueError("This needs the rows, which remove_data() has let go.")


class ResultsWrapper(LikelihoodResultsWrapper):
    """Labels the results' arrays with the names and index of the user's data."""

    _wrap_attrs = {  # noqa: RUF012
        **dict.fromkeys(["params", "bse", "tvalues", "pvalues"], "columns"),
        **dict.fromkeys(["selected", "params_penalized"], "columns"),
        **dict.fromkeys(["fittedvalues", "resid", "weights", "outliers"], "rows"),
    }

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, and the columns that it used, to a file for :func:`modalnls.load`."""
        self._results.save(path)

    def _repr_html_(self) -> str:
        return str(self.summary().as_html())

    def __repr__(self) -> str:
        kept = f"{self.selected.sum()} of {len(self.params)} parameters"
        return f"<{type(self.model).__name__} results: {self.nobs} rows, {kept}>"


wrapper.populate_wrapper(ResultsWrapper, Results)
stargazer.register(ResultsWrapper)
