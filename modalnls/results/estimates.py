"""Named estimates with a covariance: errors, intervals and tests."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats import contrast

from modalnls._typing import Floats
from modalnls.data.parameters import Layout
from modalnls.postfit.reported import Reported
from modalnls.results import hypotheses
from modalnls.results.contrasts import ContrastResults, MultiCompResult, WaldTestResults
from modalnls.results.render import check_level


class Estimates(LikelihoodModelResults):
    """Parameters with their inference. Vectors and matrices are pandas objects if the data was.

    Attributes
    ----------
    params : array_like
        The estimates; exactly 0 where a parameter was dropped.
    selected : array_like of bool
        Which parameters were kept.
    """

    def __init__(self, model: Any, reported: Reported) -> None:
        super().__init__(model, reported.params, use_t=True)
        self.reported, self.names, self.selected = reported, reported.names, reported.selected
        self.layout: Layout = model.layout
        self.df_resid_inference = reported.df

    @cached_property
    def matrix(self) -> Floats:
        """The covariance, with finite entries even where parameters are not identified."""
        return self.reported.root @ self.reported.root.T

    @cached_property
    def cov_params_default(self) -> Floats:
        """What `cov_params` returns: zeros where dropped, and NaN where unknown."""
        unknown = np.outer(self.reported.unidentified | self.reported.unseen, self.selected)
        return np.where(unknown | unknown.T, np.nan, self.matrix)

    @cached_property
    def bse(self) -> Floats:
        """Standard errors; NaN where a parameter is dropped, on a bound or not identified."""
        return self.reported.errors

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

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a tidy table with a row for each parameter, dropped ones included."""
        columns = [self.params, self.bse, self.tvalues, self.pvalues, *self.conf_int(alpha).T]
        headers = ["coef", "std_err", "t", "pvalue", "ci_lower", "ci_upper"]
        table = pd.DataFrame(
            np.column_stack(columns), pd.Index(self.names, name="parameter"), headers
        )
        return table.assign(selected=self.selected)

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test each linear hypothesis, given as in statsmodels, such as "educ = 2 * exper"."""
        matrix = self.matrix if cov_p is None else cov_p
        test = super().t_test(hypotheses.constraints(self, r_matrix), matrix, use_t)
        return ContrastResults.of(test)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> contrast.ContrastResults:
        """Test linear hypotheses jointly. One on a dropped parameter is refused."""
        read = hypotheses.standardized if invcov is None else hypotheses.constraints
        matrix = self.matrix if cov_p is None else cov_p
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
        labels, effect, sd = self.reported.delta(function)
        with np.errstate(all="ignore"):
            test = ContrastResults(effect=effect, t=effect / sd, sd=sd, df_denom=self.reported.df)
        test.c_names = labels
        return test
