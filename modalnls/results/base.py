"""The results of the models whose mean function is given."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression._prediction import PredictionResults
from statsmodels.stats.contrast import ContrastResults

from modalnls._typing import Floats, Mask
from modalnls.data.dataset import NewRows
from modalnls.exceptions import ModalNLSWarning
from modalnls.functions.absorbed import Absorbed
from modalnls.inference.checks import FormTest, reset_test
from modalnls.postfit import comparison, prediction, refits
from modalnls.postfit.anderson_rubin import AndersonRubin
from modalnls.postfit.diagnosis import parameter_findings
from modalnls.postfit.instruments import InstrumentTests, instrument_tests
from modalnls.postfit.profiles.intervals import Profile, profiles
from modalnls.postfit.reported import Reported
from modalnls.results.fitted import Fitted
from modalnls.results.plots import diagnostics
from modalnls.results.render import check_level
from modalnls.results.summary import Report, parametric_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Fitted):
    """The results of `PenalizedModalNLS`, `PenalizedNLS` and `PenalizedCQR`."""

    def _own_findings(self) -> Iterable[ModalNLSWarning]:
        return parameter_findings(self.record)

    def _report(self) -> Report:
        return parametric_report(self)

    @cached_property
    def _profiles(self) -> dict[int, Profile]:
        """The profiles that have been asked for, by the parameter's position."""
        return {}

    def profiles(self, chosen: Mask) -> dict[int, Profile]:
        """Return the profiles of the chosen parameters that have a standard error."""
        if self.record.data.instruments:
            raise ValueError('Instruments leave no loss to profile. Use method="anderson-rubin".')
        known = self._profiles
        wanted = np.flatnonzero(chosen & (self.bse > 0) & (not self.exact)).tolist()
        if new := [j for j in wanted if j not in known]:
            self._require_data()
            known |= profiles(self.record, self.reported, new)
        return {j: known[j] for j in wanted}

    @cached_property
    def profiled(self) -> Mask:
        """The parameters whose default intervals and p-values are profiled."""
        record = self.record
        if record.data.instruments or not record.profiled or self.exact:
            return np.zeros(len(self.names), dtype=bool)
        parameters = self.model.g.parameters(record.data.columns)
        return np.array([not p.is_coefficient for p in parameters], dtype=bool) & (self.bse > 0)

    def inverted_tests(self, method: str) -> Mapping[int, AndersonRubin | Profile]:
        if method == "profile":
            return self.profiles(self.selected)
        if method == "auto" and self.profiled.any():
            return self.profiles(self.profiled)
        return super().inverted_tests(method)

    def remove_data(self) -> None:
        self.inverted_tests("auto")
        for profile in self._profiles.values():
            profile.release()
        super().remove_data()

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
        shown = covariance.estimated[covariance.estimated < len(self.names)]
        names = [self.names[j] for j in shown]
        steps = np.eye(len(self.record.fit.beta))[:, shown]
        with np.errstate(all="ignore"):
            changes = self.record.parameters.changes(self.record.fit.beta, steps)[shown]
            sizes = np.abs(changes).max(axis=1, initial=1e-300)
            back = np.linalg.pinv(changes / sizes[:, None]) / sizes
        matrix = back.T @ covariance.concentrated(matrix, len(names)) @ back
        return pd.DataFrame(matrix, names, names) if self.reported.labelled else matrix

    @property
    def path_params(self) -> pd.DataFrame:
        """The penalized solution at each alpha of `path`."""
        alphas = pd.Index(self.trace.alphas, name="alpha")
        params = list(map(self.record.parameters.values, self.trace.params))
        return pd.DataFrame(params, index=alphas, columns=self.names)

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

    def predict(
        self, exog: Any = None, *, absorb: Any = None, offset: Any = None, exposure: Any = None
    ) -> Any:
        """Return the fit for new rows, matching columns by name; NaN where a row is incomplete.

        `absorb`, `offset` and `exposure` are the new rows' own. They may be left out if the model
        named them as columns, and `exog` has those. With `whole_series`, `exog` is a new series.
        """
        exog = self._new_rows(exog, absorb=absorb, offset=offset, exposure=exposure)
        return self.record.data.evaluate(self.record.fit.problem.g, self.record.fit.beta, exog)

    def get_prediction(
        self,
        exog: Any = None,
        weights: Any = None,
        *,
        absorb: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> PredictionResults:
        """Predict with confidence bands and prediction intervals; see its `summary_frame()`.

        Prediction intervals follow the residuals' own shape and spread, without any gross outliers.
        Least squares with "nonrobust" errors takes them as normal. `weights` are the new rows'
        precision weights; by default, the column that the model's `weights` named, or without it
        the median of those fitted.
        """
        exog = self._new_rows(exog, absorb=absorb, offset=offset, exposure=exposure)
        return prediction.predict(self.record, exog, weights)

    def _new_rows(self, exog: Any, **keywords: Any) -> Any:
        data = self.record.data
        given = {keyword: value for keyword, value in keywords.items() if value is not None}
        fitted = [*["absorb"] * bool(data.absorbed), *(data.offset.columns if data.offset else ())]
        if stray := [keyword for keyword in given if exog is None or keyword not in fitted]:
            raise ValueError(f"{stray[0]} goes with new rows, for a model that has {stray[0]}=.")
        return NewRows(exog, given) if given else exog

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
            return diagnostics.plot_path(self)

    def plot_profile(self, names: Any = None, alpha: float = 0.05) -> "Figure":
        """Plot each parameter's profile, tau, beside the straight line of Wald's interval.

        `names` lists parameters or terms; by default, those that `conf_int` profiles, or else all.
        Dots mark the limits at the level 1 - `alpha`.
        """
        chosen = self.profiled if self.profiled.any() else self.selected
        found = self.profiles(chosen if names is None else self.layout.mask(names, "names"))
        if not found:
            raise ValueError(
                "None of these parameters has a standard error, so none has a profile."
            )
        return diagnostics.plot_profiles(found, self.reported, check_level(alpha))
