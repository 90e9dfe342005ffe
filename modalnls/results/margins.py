"""Marginal effects by variable, through whatever transforms and interactions use it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats

from modalnls._typing import Floats, Mask
from modalnls.data.columns import as_numbers
from modalnls.exceptions import unknown
from modalnls.results.render import Summary, check_level, estimates_table

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted

METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
PLACES = {"overall": "averaged over the rows", "mean": "at the means", "median": "at the medians"}
# Relative to the variable's spread; it balances rounding against truncation in a difference.
_STEP = 2e-5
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
        margins = _Margins(
            results, results.model.dataset.variables[believed], at, method, atexog or {}
        )
        effects = dict(margins.effects(dummy))
    if not effects:
        raise ValueError("The model has no variables that vary.")
    table = np.array(list(effects.values()))
    if not np.isfinite(table).all():
        name = list(effects)[int(np.isfinite(table).all(axis=1).argmin())]
        raise ValueError(f"The effect of {name!r} by method={method!r} is not finite in some rows.")
    rooted = table[:, 1:] @ results.covariance.root
    notes = [
        f"Marginal effects ({METHODS[method]}) on {results.model.dataset.response}, {PLACES[at]}."
    ]
    if atexog:
        notes.append(f"Held fixed: {', '.join(f'{k} = {v}' for k, v in atexog.items())}.")
    if not believed.all():
        notes.append(f"{(~believed).sum()} outliers far out in the columns are left out.")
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


class _Margins:
    """Moves one variable at a time. Each effect is a vector: its value, then its gradient."""

    def __init__(
        self,
        results: "Fitted",
        observed: pd.DataFrame,
        at: str,
        method: str,
        fixed: Mapping[str, Any],
    ) -> None:
        self.results, self.at, self.method = results, at, method
        self.factors = results.model.dataset.encoder.factors(observed)
        self.numbers = {
            str(name): as_numbers(observed[name]) for name in observed if name not in self.factors
        }
        self.table = observed.reset_index(drop=True).copy()
        for name, values in self.numbers.items():
            self.table[name] = values if at == "overall" else getattr(np, at)(values)
        for name, value in fixed.items():
            if name not in observed:
                raise ValueError(unknown("variable in atexog:", name, observed.columns))
            if np.ndim(value) or pd.isna(value):
                raise ValueError(f"atexog[{name!r}] must be one value, not {value!r}.")
            self.table[name] = value

    def effects(self, dummy: bool) -> Iterator[tuple[str, Floats]]:
        for name in self.table:
            if name in self.factors:
                base, *levels = self.factors[name]
                reference = self._response(name, base)
                for level in levels:
                    yield (
                        f"{name}[T.{level}]",
                        (self._response(name, level) - reference).mean(axis=0),
                    )
            elif dummy and set(np.unique(self.numbers[name])) == {0, 1}:
                yield name, (self._response(name, 1.0) - self._response(name, 0.0)).mean(axis=0)
            elif np.ptp(self.numbers[name]) > 0:
                yield name, self._slope(name)

    def _slope(self, name: str) -> Floats:
        values, observed = self.table[name].to_numpy(dtype=float), self.numbers[name]
        # A positive variable may be inside a logarithm, so its step must not reach zero.
        step = _STEP * np.minimum(observed.std(), values if values.min() > 0 else np.inf)
        above, below = values + step, values - step
        change = self._response(name, above) - self._response(name, below)
        factor = (values if self.method.endswith("ex") else 1.0) / (above - below)
        return (change * factor[: len(change), None]).mean(axis=0)

    def _response(self, name: str, values: Any) -> Floats:
        table = self.table.copy(deep=False)
        table[name] = values
        results = self.results
        X = results.model.encode(table)[0]
        if self.at != "overall":
            # As in Stata, a factor is at its mean when each dummy is at its share.
            X = X[:1] + (X - X[:1]).mean(axis=0)
        value, jacobian = results.fit.sample.g.linearize(
            X, results.fit.beta, results.covariance.estimated
        )
        if self.method.startswith("ey"):
            value, jacobian = np.log(np.abs(value)), jacobian / value[:, None]
        return np.column_stack([value, jacobian])
