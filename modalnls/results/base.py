"""The results of the models whose mean function is given."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.regression._prediction import PredictionResults
from statsmodels.stats.contrast import ContrastResults

from modalnls._typing import Floats
from modalnls.estimation.losses import Squared
from modalnls.estimation.procedure import Estimate
from modalnls.estimation.solver import solve
from modalnls.exceptions import ModalNLSWarning
from modalnls.inference.checks import FormTest, reset_test
from modalnls.inference.resampling import Estimator, ParametricEstimator
from modalnls.inference.sandwich import on_bound
from modalnls.results import hypotheses, plots, prediction
from modalnls.results.diagnosis import diagnose, parameter_findings
from modalnls.results.estimates import UNSEEN, Reported
from modalnls.results.fitted import Fitted, Record
from modalnls.results.summary import Report, parametric_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.models.parametric import PenalizedModel


class Results(Fitted):
    """The results of `PenalizedModalNLS`, `PenalizedNLS` and `PenalizedCQR`."""

    model: "PenalizedModel"

    @property
    def params_penalized(self) -> Floats:
        """The penalized solution at `alpha`. With a numeric `alpha` it is `params`."""
        return self.penalized.beta[: len(self.names)]

    def _reported(self, record: Record) -> Reported:
        fit, spread = record.estimate.fit, record.covariance
        # Composite quantiles may have added a constant after g's own parameters.
        shown = slice(len(self.model.layout.names))
        selected = np.isin(np.arange(len(fit.beta)), fit.free)[shown]
        bound = {"is at its bound, where the usual tests do not apply": on_bound(fit)[shown]}
        bound[UNSEEN] = spread.unseen[shown]
        return Reported(
            fit.beta[shown],
            spread.full_root[shown],
            spread.df,
            selected,
            spread.unidentified[shown],
            bound,
        )

    def _diagnose(self) -> list[ModalNLSWarning]:
        return diagnose(self, parameter_findings(self))

    def _report(self) -> Report:
        return parametric_report(self)

    def estimator(self) -> Estimator:
        """What the bootstrap repeats."""
        sample, terms, start = self.model.problem(self.settings.method, self.record.start_params)
        if sample.g.has_local_optima:
            # The draws must land on this solution, not on one with its parameters swapped.
            start = replace(start, hint=self.fit.beta)
        return ParametricEstimator(sample, start, self.settings, terms)

    @property
    def xi(self) -> Any:
        """Theorem 2's Xi on the selected parameters, leaving out any on a bound."""
        return self._on_selected(self.covariance.xi)

    @property
    def omega(self) -> Any:
        """Theorem 2's Omega, such that the covariance is inv(xi) omega inv(xi) / nobs."""
        return self._on_selected(self.covariance.omega)

    def _on_selected(self, matrix: Floats) -> Any:
        names = [self.names[j] for j in self.covariance.estimated if j < len(self.names)]
        if len(names) < len(matrix):
            xi = self.covariance.xi
            # Project the added constant out of the scores.
            rest = np.column_stack([np.eye(len(names)), -xi[:-1, -1] / xi[-1, -1]])
            matrix = rest @ matrix @ rest.T
        return pd.DataFrame(matrix, names, names) if self.model.dataset.rows.labelled else matrix

    @property
    def path_params(self) -> pd.DataFrame:
        """The penalized solution at each alpha of `path`."""
        alphas = pd.Index(self.trace.alphas, name="alpha")
        return pd.DataFrame(
            self.trace.params[:, : len(self.names)], index=alphas, columns=self.names
        )

    @cached_property
    def form_test(self) -> FormTest | None:
        """The RESET-type test in the summary; None where the data leave no room for it."""
        if self.exact or not self.converged:
            return None
        with np.errstate(all="ignore"):
            return reset_test(self.fit, self.covariance.estimated, self.kind)

    def predict(self, exog: Any = None) -> Any:
        """Return the fit for new rows, matching columns by name; NaN where a row is incomplete."""
        return self.model.evaluate(self.fit.sample.g, self.fit.beta, exog)

    def get_prediction(self, exog: Any = None, weights: Any = None) -> PredictionResults:
        """Predict with confidence bands and prediction intervals; see its `summary_frame()`.

        Prediction intervals are for rows that are not outliers, and take their errors as normal
        with the fitted scale and spread. `weights` are the new rows' precision weights; by default,
        the column that the model's `weights` named, or without it the median of those fitted.
        """
        return prediction.predict(self, exog, weights)

    def refit(self) -> Any:
        """Return the unpenalized fit of the selected parameters alone: the view for tables.

        It keeps this fit's bandwidth, spread, rows and covariance type.
        """
        self._require_data()
        fit, method = self.fit, self.settings.method
        model, free = self.model.restricted(np.flatnonzero(self.selected)), np.arange(len(fit.free))
        sample = replace(model.problem(method)[0], precision=fit.sample.precision)
        with np.errstate(all="ignore"):
            solution = solve(sample.subset(fit.kept), fit.loss, fit.beta[fit.free], free)
            fit = method.polish(replace(fit, sample=sample, free=free, solution=solution))
        if isinstance(fit.loss, Squared):
            fit = replace(fit, scale=float(np.sqrt(2 * solution.loss / self.df_resid)))
        estimate = Estimate(fit, np.zeros(len(free), dtype=bool))
        settings = replace(self.settings, penalty=None, alpha=None)
        return type(self)(model, Record.of(estimate, settings, self.kind)).wrapped()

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

    def plot_path(self) -> "Figure":
        """Plot the penalized coefficients and the criterion against alpha."""
        self._require_data()
        with np.errstate(all="ignore"):
            return plots.plot_path(self)
