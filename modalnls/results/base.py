"""The results of the models whose mean function is given."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression._prediction import PredictionResults
from statsmodels.stats.contrast import ContrastResults

from modalnls._typing import Floats
from modalnls.data.factors import WithLabels
from modalnls.exceptions import ModalNLSWarning
from modalnls.functions.absorbed import Absorbed
from modalnls.inference.checks import FormTest, reset_test
from modalnls.postfit import comparison, prediction, refits
from modalnls.postfit.diagnosis import parameter_findings
from modalnls.postfit.instruments import InstrumentTests, instrument_tests
from modalnls.postfit.reported import Reported
from modalnls.results import plots
from modalnls.results.fitted import Fitted
from modalnls.results.summary import Report, parametric_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Fitted):
    """The results of `PenalizedModalNLS`, `PenalizedNLS` and `PenalizedCQR`."""

    def _own_findings(self) -> Iterable[ModalNLSWarning]:
        return parameter_findings(self.record)

    def _report(self) -> Report:
        return parametric_report(self)

    @property
    def xi(self) -> Any:
        """Theorem 2's Xi on the selected parameters, leaving out any on a bound.

        With a numeric `alpha` it includes the penalty's second derivative, Sigma.
        """
        return self._on_selected(self.record.covariance.xi)

    @property
    def omega(self) -> Any:
        """Theorem 2's Omega: the covariance is inv(xi) omega inv(xi) / nobs + allowance."""
        return self._on_selected(self.record.covariance.omega)

    def _on_selected(self, matrix: Floats) -> Any:
        covariance = self.record.covariance
        names = [self.names[j] for j in covariance.estimated if j < len(self.names)]
        matrix = covariance.concentrated(matrix, len(names))
        return pd.DataFrame(matrix, names, names) if self.reported.labelled else matrix

    @property
    def path_params(self) -> pd.DataFrame:
        """The penalized solution at each alpha of `path`."""
        alphas = pd.Index(self.trace.alphas, name="alpha")
        return pd.DataFrame(
            self.trace.params[:, : len(self.names)], index=alphas, columns=self.names
        )

    @property
    def separated(self) -> Any:
        """Over all the rows given, those left out because they are fitted exactly at infinity."""
        data = self.record.data
        mask = data.separated | np.zeros_like(data.rows.used)
        return pd.Series(mask, data.rows.known_index) if data.rows.labelled else mask

    @cached_property
    def form_test(self) -> FormTest | None:
        """The RESET-type test in the summary; None where the data leave no room for it."""
        data = self.record.data
        if self.exact or data.absorbed or data.instruments or not self.converged:
            return None
        with np.errstate(all="ignore"):
            record = self.record
            return reset_test(record.fit, record.covariance.estimated, record.options.cov_type)

    def predict(self, exog: Any = None, *, absorb: Any = None) -> Any:
        """Return the fit for new rows, matching columns by name; NaN where a row is incomplete.

        `absorb` gives the rows' absorbed levels, unless `exog` has them as columns.
        """
        exog = self._with_labels(exog, absorb)
        return self.record.data.evaluate(self.record.fit.problem.g, self.record.fit.beta, exog)

    def get_prediction(
        self, exog: Any = None, weights: Any = None, *, absorb: Any = None
    ) -> PredictionResults:
        """Predict with confidence bands and prediction intervals; see its `summary_frame()`.

        Prediction intervals follow the residuals' own shape and spread, without any gross outliers.
        Least squares with "nonrobust" errors takes them as normal. `weights` are the new rows'
        precision weights; by default, the column that the model's `weights` named, or without it
        the median of those fitted.
        """
        return prediction.predict(self.record, self._with_labels(exog, absorb), weights)

    def _with_labels(self, exog: Any, absorb: Any) -> Any:
        if absorb is not None and (exog is None or self.record.data.absorbed is None):
            raise ValueError("absorb goes with new rows, for a model that absorbs effects.")
        return exog if absorb is None else WithLabels(exog, absorb)

    @cached_property
    def instrument_tests(self) -> InstrumentTests | None:
        """With instruments: `first_stage_f`, `overidentification` and `exogeneity_pvalue`."""
        with np.errstate(all="ignore"):
            return instrument_tests(self.record) if self.record.data.instruments else None

    def fixef(self) -> dict[str, pd.Series]:
        """Return each absorbed factor's effects on the index, by level.

        The first factor holds the constant. Each other factor's first level, in every connected
        set, is zero.
        """
        self._require_data()
        factors, fit = self.record.data.absorbed, self.record.fit
        if factors is None or not isinstance(fit.problem.g, Absorbed):
            return {}
        return factors.tabulate(fit.problem.g.effects(fit.beta))

    def refit(self) -> Any:
        """Return the unpenalized fit of the selected parameters alone: the view for tables.

        It keeps this fit's bandwidth, spread, rows, covariance type and allowance for selection.
        """
        self._require_data()
        if self.record.whole:
            return self.model.results(self.record).wrapped()
        with np.errstate(all="ignore"):
            return self.model.narrowed(refits.unpenalized(self.record)).wrapped()

    def compare_restricted(self, restricted: Any) -> ContrastResults:
        """Test a nested fit against this one, by a robust likelihood-ratio-type F test.

        Both are refitted at this fit's bandwidth, spread and rows, and the statistic is calibrated
        by this fit's covariance. The result has `statistic`, `pvalue`, `df_num` and `df_denom`.
        """
        other = getattr(restricted, "_results", restricted)
        if not isinstance(other, Results):
            raise TypeError(f"restricted must be a fit, not a {type(restricted).__name__}.")
        if type(self.model) is not type(other.model):
            raise TypeError("Both fits must come from the same kind of model.")
        self._require_data()
        with np.errstate(all="ignore"):
            statistic, df, df_resid = refits.compare(self.record, other.record)
        return ContrastResults(F=statistic, df_num=df, df_denom=df_resid)

    def compare_least_squares(self) -> pd.DataFrame:
        """Set each estimate beside least squares on every term, and test the difference.

        They differ where outliers move least squares, where the errors' skew depends on the
        columns, so that an effect on the centre is not the average effect, or where a term was
        dropped. `std_err` is the difference's error, and `least_squares_std_err` is its own.
        """
        self._require_data()
        squares = own = errors = np.full(len(self.names), np.nan)
        with np.errstate(all="ignore"):
            if other := comparison.least_squares(self.record):
                reported = Reported.of(other)
                squares = reported.params + np.where(reported.selected, 0.0, np.nan)
                own = reported.errors
                errors = comparison.difference_errors(self.record, other)
                errors += 0 * np.where(self.selected, self.bse, own)
            t = (self.params - squares) / errors
        df = np.where(self.selected, self.df_params, self.df_resid_inference)
        columns = {
            "coef": self.params,
            "least_squares": squares,
            "difference": self.params - squares,
            "std_err": errors,
            "t": t,
            "pvalue": 2 * stats.t.sf(np.abs(t), df),
            "least_squares_std_err": own,
        }
        return pd.DataFrame(columns, pd.Index(self.names, name="parameter"))

    def plot_path(self) -> "Figure":
        """Plot the penalized coefficients and the criterion against alpha."""
        self._require_data()
        with np.errstate(all="ignore"):
            return plots.plot_path(self)
