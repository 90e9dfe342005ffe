"""The table of marginal effects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from modalnls._typing import Floats
from modalnls.postfit.margins.table import METHODS
from modalnls.results.render import Summary, check_level, estimates_table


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
    notes: list[str]
    df: Floats
    method: str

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
        values = np.column_stack(self._columns(alpha))
        return pd.DataFrame(values, self.names, [METHODS[self.method], *headers])

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the effects as a summary."""
        table = estimates_table(self.names, self._columns(alpha), alpha, self.method)
        return Summary([table], self.notes)
