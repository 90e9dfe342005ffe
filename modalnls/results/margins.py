"""The table of marginal effects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from modalnls._typing import Floats, Mask
from modalnls.exceptions import unknown
from modalnls.results.effects import Effects, Mean
from modalnls.results.render import Summary, check_level, estimates_table

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted

METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
PLACES = {"overall": "averaged over the rows", "mean": "at the means", "median": "at the medians"}
# An outlier whose fitted value is this many times less certain than any other row's is a bad
# leverage point, at which the model is not believed.
_BAD_LEVERAGE = 4.0


@dataclass(frozen=True)
class MarginalEffects:
    """Marginal effects with delta-method standard errors.

    Attributes
    ----------
    names : list of str
        A variable, or `variable[T.level]` for the change from a factor's reference level.
        Steps give `variable[T.16 to 18]` or, beside a slope, `variable[step at 16]`.
    margeff, margeff_se, tvalues, pvalues : ndarray
        The standard error is NaN for a variable that selection dropped.
    margeff_cov : ndarray
    """

    names: list[str]
    margeff: Floats
    margeff_cov: Floats
    df: float
    method: str
    notes: list[str]

    @property
    def margeff_se(self) -> Floats:
        variance = self.margeff_cov.diagonal()
        return np.sqrt(np.where(variance > 0, variance, np.nan))

    @property
    def tvalues(self) -> Floats:
        return self.margeff / self.margeff_se

    @property
    def pvalues(self) -> Floats:
        return 2 * stats.t.sf(np.abs(self.tvalues), self.df)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return each effect's lower and upper limit."""
        half = stats.t.isf(check_level(alpha) / 2, self.df) * self.margeff_se
        return np.column_stack([self.margeff - half, self.margeff + half])

    def _columns(self, alpha: float) -> list[Floats]:
        return [self.margeff, self.margeff_se, self.tvalues, self.pvalues, *self.conf_int(alpha).T]

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the effects as a table, indexed by variable."""
        headers = ["Std. Err.", "t", "Pr(>|t|)", "Conf. Int. Low", "Conf. Int. Hi."]
        return pd.DataFrame(
            np.column_stack(self._columns(alpha)), self.names, [METHODS[self.method], *headers]
        )

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the effects as a summary."""
        return Summary(
            [estimates_table(self.names, self._columns(alpha), alpha, self.method)], self.notes
        )


def marginal_effects(
    results: "Fitted", at: Any, method: str, atexog: Mapping[str, Any] | None, dummy: bool
) -> MarginalEffects:
    """Compute the effects; see `Results.get_margeff`."""
    if isinstance(at, Mapping):
        at, atexog = "overall", {**at, **(atexog or {})}
    for name, value, known in (("at", at, PLACES), ("method", method, METHODS)):
        if not isinstance(value, str) or value not in known:
            raise ValueError(unknown(f"value for {name}:", value, known))
    with np.errstate(all="ignore"):
        believed = _believed(results)
        mean = Mean(results.fit.sample.g, results.fit.beta, results.covariance.estimated)
        margins = Effects(results.model.dataset, believed, mean, method)
        effects = margins.compute(at, atexog or {}, dummy)
    if not effects:
        raise ValueError(" ".join(margins.notes) or "The model has no variables that vary.")
    table = np.array(list(effects.values()))
    if not np.isfinite(table).all():
        name = list(effects)[int(np.isfinite(table).all(axis=1).argmin())]
        raise ValueError(f"The effect of {name!r} by method={method!r} is not finite in some rows.")
    rooted = table[:, 1:] @ results.covariance.root
    notes = [
        f"Marginal effects ({METHODS[method]}) on {results.model.dataset.response}, {PLACES[at]}.",
        *margins.notes,
    ]
    if atexog:
        notes.append(f"Held fixed: {', '.join(f'{k} = {v}' for k, v in atexog.items())}.")
    if not believed.all():
        notes.append(f"{(~believed).sum()} outliers far out in the columns are left out.")
    if (unseen := results.covariance.blind.marks(table[:, 1:])).any():
        rooted[unseen] = np.nan
        notes.append("An effect that rests on a single cluster or row has no standard error.")
    return MarginalEffects(
        list(effects), table[:, 0], rooted @ rooted.T, results.df_resid_inference, method, notes
    )


def _believed(results: "Fitted") -> Mask:
    fit, suspect = results.fit, results.outliers & (results.weights < 0.01)
    if not suspect.any() or suspect.all():
        return np.ones(results.nobs, dtype=bool)
    reach = fit.sample.reach(fit.beta, fit.free, results.weights)
    remote = (reach > _BAD_LEVERAGE * reach[~suspect].max()) | ~(
        np.abs(results.fittedvalues) < 1e140
    )
    return ~(suspect & remote)
