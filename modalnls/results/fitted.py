"""What every model's results can do with the rows: weights, margins, resampling, plots."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base import wrapper
from statsmodels.base.model import LikelihoodResultsWrapper

from modalnls._typing import Floats, Mask
from modalnls.estimators.procedure import Trace
from modalnls.exceptions import ModalNLSWarning
from modalnls.inference.clusters import whole_units
from modalnls.postfit import arguments
from modalnls.postfit.anderson_rubin import AndersonRubin, anderson_rubin, is_default
from modalnls.postfit.dependence import covariance_type, read_clusters
from modalnls.postfit.diagnosis import diagnose
from modalnls.postfit.margins.table import marginal_effects
from modalnls.postfit.profiles.intervals import Profile
from modalnls.postfit.record import Record
from modalnls.postfit.refits import put_back, with_every_term
from modalnls.postfit.reported import Reported
from modalnls.postfit.resampling import replicates
from modalnls.results import maketables, stargazer
from modalnls.results.bootstrap import Bootstrap, tabulate
from modalnls.results.estimates import Estimates
from modalnls.results.margins import MarginalEffects
from modalnls.results.plots import diagnostics
from modalnls.results.plots.coefficients import plot_coefficients
from modalnls.results.plots.fit import plot_fit
from modalnls.results.render import Summary, check_level
from modalnls.results.summary import Report, summarize, warning_notes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How a note names a row or a cluster: by the label's repr.
_QUOTES_LABEL = re.compile(r"""\b(row|cluster)s? (['"\d-]|[\w.]*\()""")


class Fitted(Estimates, ABC):
    """A model fitted to rows.

    Attributes
    ----------
    alpha : float
        The penalty's level; 0 without a penalty.
    bandwidth : float
        h, at a row of median spread; infinite unless the loss is modal.
    scale : float
        The errors' standard deviation (not their variance), at a row of median spread.
    typical_weight : float
        The median precision weight, which a new row has unless its own is known.
    objective : float
        The loss summed over rows, without the penalty: h**2 (1 - w), r**2 / 2, or the check loss.
    converged : bool
        Whether the optimality conditions hold.
    weights : array_like
        Each row's robustness weight, from 0 to 1. It falls as the row lies far out in y or in X.
    row_scale : array_like
        Each row's fitted standard deviation: `scale`, with the spread and the row's weight.
    outliers : array_like of bool
        The rows more than 3.5 robust scales, at their own spread, from the fit.
    fittedvalues, resid : array_like
        g, and the response less g.
    nobs, df_resid, df_model : int
        The rows used; those less the kept parameters and absorbed effects;
        the kept parameters less any intercept.
    """

    model: Any
    #: How the summary says to keep selection from moving an effect.
    advice = "If one such effect is the question, name it in focus=[...]."
    _storage: ClassVar[tuple[Callable[..., None], Callable[..., Any]]]

    def __init__(self, model: Any, record: Record) -> None:
        super().__init__(model, Reported.of(record))
        fit, estimator, self.record = record.fit, record.estimator, record
        self.exact, self.was_penalized = estimator.is_exact(fit), record.estimate.trace is not None
        self.alpha, self.scale, self.bandwidth = (
            record.estimate.alpha,
            fit.scale,
            estimator.bandwidth(fit),
        )
        self.cov_type, self.converged = record.options.cov_type.name, bool(fit.solution.converged)
        self.nobs, self.typical_weight = len(fit.problem), record.typical_weight
        estimated = len(fit.free) + record.controls
        self.df_resid = self.nobs - estimated - fit.problem.g.absorbed_df
        self.df_model = estimated - model.k_constant
        with np.errstate(all="ignore"):
            self.fittedvalues = fit.fitted.copy()
            self.resid = record.data.y - self.fittedvalues
            fit = record.controlled or fit
            self.weights, self.outliers = fit.weights.copy(), record.outliers.copy()
            self.row_scale = fit.scale / fit.problem.precision
            self.objective = estimator.objective(fit)

    @classmethod
    def use_storage(cls, save: Callable[..., None], load: Callable[..., Any]) -> None:
        """Hand over the functions that write and read files, which live in a higher layer."""
        cls._storage = save, load

    @cached_property
    def findings(self) -> list[ModalNLSWarning]:
        """The warnings that the fit gave."""
        with np.errstate(all="ignore"):
            return diagnose(self.record, self._own_findings())

    @cached_property
    def report(self) -> Report:
        """The summary's facts and notes."""
        with np.errstate(all="ignore"):
            return self._report()

    @cached_property
    def with_every_term(self) -> Estimates | None:
        """The refit with the dropped terms put back, if there are any and it converges."""
        if self.selected.all() or self.exact or not self.converged:
            return None
        full = with_every_term(self.record)
        found = Estimates(self.model, Reported.of(full, self.params))
        return found if full.fit.solution.converged else None

    @cached_property
    def default_tests(self) -> dict[int, AndersonRubin]:
        """The tests that `conf_int` inverts by default, where they are not Wald's."""
        with np.errstate(all="ignore"):
            return self._anderson_rubin if is_default(self.record) else {}

    @cached_property
    def _anderson_rubin(self) -> dict[int, AndersonRubin]:
        if self.record.data.instruments is None:
            raise ValueError('method="anderson-rubin" is for a fit with instruments.')
        self._require_data()
        return {} if self.exact else anderson_rubin(self.record)

    def inverted_tests(self, method: str) -> Mapping[int, AndersonRubin | Profile]:
        if method == "profile":
            raise ValueError('A single index has no profiles. Use method="wald", or bootstrap().')
        if method == "wald":
            return {}
        return (
            self.default_tests if method == "auto" or self.default_tests else self._anderson_rubin
        )

    @abstractmethod
    def _own_findings(self) -> Iterable[ModalNLSWarning]: ...

    @abstractmethod
    def _report(self) -> Report: ...

    @cached_property
    def outlier_share(self) -> float:
        """The outliers' share of the rows, or with sampling weights, of the population."""
        return float(np.average(self.outliers, weights=self.record.fit.problem.rows.counts))

    @cached_property
    def rsquared_robust(self) -> float:
        """R-squared on the rows that are not outliers, with the user's weights."""
        data, kept = self.record.data, ~self.outliers
        y, weights = data.y[kept], None if data.weights is None else data.weights[kept]
        total = (
            np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
            if kept.any()
            else 0
        )
        return (
            float(1 - np.average(self.resid[kept] ** 2, weights=weights) / total)
            if total
            else np.nan
        )

    @property
    def infinite(self) -> Mask:
        """The parameters that separation sends to infinity, whose values are no estimates."""
        return self.record.infinite

    @property
    def label(self) -> str:
        """The estimator's name in a table of several models, such as "Modal" or "Quantile 0.5"."""
        return self.record.estimator.label + ", IV" * bool(self.record.data.instruments)

    def to_list(self) -> list[maketables.Column]:
        """Return the fit as maketables reads it; `ETable` calls this itself."""
        return [maketables.Column(self)]

    @property
    def params_penalized(self) -> Floats:
        """The penalized solution at `alpha`. With a numeric `alpha` it is `params`."""
        return self.record.parameters.values(self.penalized)

    @property
    def _selectable(self) -> list[str]:
        return self.names

    def wrapped(self) -> Any:
        """Return these results with pandas labels, as `fit` does."""
        return ResultsWrapper(self)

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
    def trace(self) -> Trace:
        """The path as arrays; without a penalty, the one fit."""
        if (trace := self.record.estimate.trace) is not None:
            return trace()
        beta = self.record.fit.beta
        return Trace(np.zeros(1), beta[None], np.full(1, np.nan), np.array([self.converged]))

    @cached_property
    def penalized(self) -> Floats:
        """The penalized solution at `alpha`, in the solver's parameters."""
        solve = self.record.estimate.penalized
        return self.record.fit.beta if solve is None else solve()

    @property
    def path(self) -> pd.DataFrame:
        """For each alpha: the number of parameters kept, the criterion, and convergence."""
        alphas, params, criterion, converged = self.trace
        kept = np.count_nonzero(params, axis=1)
        columns = {"alpha": alphas, "df": kept, "criterion": criterion, "converged": converged}
        return pd.DataFrame(columns)

    @property
    def allowance(self) -> Any:
        """What selection adds to `cov_params()`, on the selected parameters not on a bound."""
        reported = self.reported
        shown = reported.selected & ~self.record.parameters.touched(self.record.fit.on_bound())
        shown &= ~reported.fixed
        added = reported.variance.mapped(lambda root: root[shown]).added(reported.shares[shown])
        names = np.array(self.names, dtype=object)[shown]
        return pd.DataFrame(added, names, names) if reported.labelled else added

    def dropped_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Say how large each dropped effect could be, by refitting with its term put back.

        The table has each dropped parameter's estimate, error, test and interval in that fit.
        """
        self._require_data()
        with np.errstate(all="ignore"):
            names, values, errors, df = put_back(self.record)
            t, half = values / errors, stats.t.isf(check_level(alpha) / 2, df) * errors
        columns = {"coef": values, "std_err": errors, "t": t, "pvalue": 2 * stats.t.sf(abs(t), df)}
        limits = {"ci_lower": values - half, "ci_upper": values + half}
        return pd.DataFrame(columns | limits, pd.Index(names, name="parameter", dtype=object))

    def get_robustcov_results(
        self, cov_type: Any = "HC1", use_t: bool | None = None, **cov_kwds: Any
    ) -> Any:
        """Return the same estimate with another covariance type.

        Selection is not repeated. To calibrate it to clusters, pass them to `fit`.
        """
        self._require_data()
        if use_t is False:
            raise ValueError("use_t=False is not supported: every covariance uses t quantiles.")
        kind = covariance_type(cov_type, cov_kwds, self.record.data, self.record.estimator)
        return self.model.results(self.record.with_covariance(kind)).wrapped()

    def get_margeff(
        self,
        at: Any = "overall",
        method: str = "dydx",
        atexog: dict[str, Any] | None = None,
        dummy: bool = False,
    ) -> MarginalEffects:
        """Return each variable's marginal effect; for a factor, each level's discrete change.

        A variable that enters only through steps is treated as a factor. One that also has a
        slope has that slope, and a row for the jump at each step.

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
        with np.errstate(all="ignore"):
            effects = marginal_effects(self.record, at, method, atexog, dummy)
        return MarginalEffects(*effects, method)

    def bootstrap(
        self,
        reps: int = 500,
        seed: Any = 0,
        n_jobs: int | None = None,
        *,
        groups: Any = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Repeat the fit, with its tuning and selection, under random weights on the rows.

        Parameters
        ----------
        reps : int
            The number of replicates.
        seed : int or Generator
            The same seed gives the same draws for any `n_jobs` and backend.
        n_jobs : int, optional
            As in joblib; -1 uses every core.
        groups : array_like or str, optional
            Clusters whose rows share a weight. By default: those of the covariance, absorbed units,
            blocks of rows under HAC, a survey's units within their strata, and
            single rows otherwise.
        progress : bool
            Whether to show a progress bar.
        """
        self._require_data()
        record, reps = self.record, arguments.count(reps, "reps", 2)
        kind = (
            whole_units(record.fit.problem, record.options.cov_type)
            if groups is None
            else read_clusters(groups, record.data.rows)
        )
        done = replicates(record, kind, reps, seed, n_jobs, progress)
        return tabulate(done, reps, self.reported, self._selectable, kind.resampled_unit)

    def plot_fit(self, x: str | None = None, alpha: float = 0.05) -> "Figure":
        """Plot the data and the fit with its bands, marking the outliers.

        With one variable, or with `x`, the curve is drawn along it, and the other variables are
        held at their medians or commonest levels. Otherwise the axis is the fitted value. The axes
        cover the bulk of the rows, and the others are marked at the edge.
        """
        self._require_data()
        with np.errstate(all="ignore"):
            return plot_fit(self, x, alpha)

    def plot_coefficients(self, names: Any = None, alpha: float = 0.05) -> "Figure":
        """Plot the estimates with their intervals.

        `names` lists parameters or terms; by default, all but the intercept. One factor, or its
        product with a variable, is drawn along its levels with the reference at zero, as in an
        event study.
        """
        return plot_coefficients(self, names, alpha)

    def plot_diagnostics(self) -> "Figure":
        """Plot the residuals, the weights against leverage, and the bandwidth's curve."""
        self._require_data()
        with np.errstate(all="ignore"):
            return diagnostics.plot_diagnostics(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, and the columns that it used, to a file for :func:`modalnls.load`."""
        self._require_data()
        self._storage[0](self, path)

    @classmethod
    def load(cls, path: str | PathLike[str], *args: Any, **options: Any) -> "ResultsWrapper":
        """Read a file that `save` wrote; the same as :func:`modalnls.load`."""
        return cls._storage[1](path, *args, **options)

    def _forget_labels(self) -> None:
        """Reduce each warning to what its class means, since any may quote rows or clusters."""
        report, quoted = self.report, warning_notes(self)
        self.findings = [
            kind(f"{(kind.__doc__ or kind.__name__).splitlines()[0]} Details went with the data.")
            for kind in dict.fromkeys(map(type, self.findings))
        ]
        notes = [n for n in report.notes if n not in quoted and not _QUOTES_LABEL.search(n)]
        self.report = report._replace(notes=[*warning_notes(self), *notes])

    def remove_data(self) -> None:
        """Let go of every row and its label. Estimates, tests, the summary and predictions remain.

        Of each warning, only its kind remains.
        """
        for name in ("trace", "penalized", "default_tests", "outlier_share", "rsquared_robust"):
            getattr(self, name)
        self._forget_labels()
        self.with_every_term = None
        self.model, self.record = self.model.without_data(), self.record.without_rows()
        self.reported = replace(self.reported, covariance=self.record.covariance)
        self.fittedvalues = self.resid = self.weights = self.row_scale = np.zeros(0)
        self.outliers = np.zeros(0, dtype=bool)

    def _require_data(self) -> None:
        if not len(self.record.data.y):
            raise ValueError("This needs the rows, which remove_data() has let go.")


class ResultsWrapper(LikelihoodResultsWrapper):
    """Labels the results' arrays with the names and index of the user's data."""

    _wrap_attrs = {  # noqa: RUF012
        **dict.fromkeys(["params", "bse", "tvalues", "pvalues", "df_params"], "columns"),
        **dict.fromkeys(["selected", "params_penalized"], "columns"),
        **dict.fromkeys(["fittedvalues", "resid", "weights", "outliers"], "rows"),
        **dict.fromkeys(["row_scale", "index_values"], "rows"),
    }

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, and the columns that it used, to a file for :func:`modalnls.load`."""
        self._results.save(path)

    load = Fitted.load

    def _repr_html_(self) -> str:
        return str(self.summary().as_html())

    def __repr__(self) -> str:
        kept = f"{self.selected.sum()} of {len(self.params)} parameters"
        return f"<{type(self.model).__name__} results: {self.nobs} rows, {kept}>"


wrapper.populate_wrapper(ResultsWrapper, Estimates)
stargazer.register(ResultsWrapper)
