"""Named estimates with a covariance: errors, intervals and tests."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import stats
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats import contrast

from modalnls._typing import Floats
from modalnls.data.parameters import Layout
from modalnls.exceptions import listing, unknown
from modalnls.postfit.reported import Reported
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
        missing = np.outer(self.reported.unidentified | self.reported.unseen, self.selected)
        return np.where(missing | missing.T, np.nan, self.matrix)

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
        index = pd.Index(self.names, name="parameter")
        return pd.DataFrame(np.column_stack(columns), index, headers).assign(selected=self.selected)

    def _constraints(self, hypothesis: Any) -> tuple[Floats, Floats]:
        """Read a hypothesis in any form that statsmodels takes, as R and q in R beta = q."""
        try:
            parsed = patsy.DesignInfo(self.names).linear_constraint(hypothesis)
        except patsy.PatsyError as error:
            raise ValueError(f"{error}\nThe parameters are {listing(self.names, 20)}.") from None
        self.reported.refuse_untestable(parsed.coefs.any(axis=0))
        return parsed.coefs, parsed.constants[:, 0]

    def _standardized(self, hypothesis: Any) -> tuple[Floats, Floats]:
        """Scale each constraint to unit variance, so that no small one is taken for redundant."""
        matrix, values = self._constraints(hypothesis)
        sizes = np.sqrt(np.abs(np.einsum("ij,jk,ik->i", matrix, self.matrix, matrix)))
        sizes[sizes == 0] = 1.0
        df = self.df_resid_inference
        if len(matrix) > df and np.linalg.matrix_rank(matrix) > df:
            raise ValueError(
                f"The test has {len(matrix)} restrictions, but the covariance has only "
                f"{df:g} degrees of freedom. Use compare_restricted."
            )
        return matrix / sizes[:, None], values / sizes

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test each linear hypothesis, given as in statsmodels, such as "educ = 2 * exper"."""
        matrix = self.matrix if cov_p is None else cov_p
        return ContrastResults.of(super().t_test(self._constraints(r_matrix), matrix, use_t))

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
        read = self._standardized if invcov is None else self._constraints
        matrix = self.matrix if cov_p is None else cov_p
        return super().wald_test(read(r_matrix), matrix, invcov, use_f, df_constraints, scalar)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test each kept term, such as all of a factor's dummies."""
        identity = np.eye(len(self.names))
        terms = [term for term in self.layout.terms if np.isfinite(self.bse[term.positions]).all()]
        tests = [(t.name, identity[t.positions]) for t in terms if len(t.positions) > skip_single]
        for name in combine_terms or []:
            positions = [term.positions for term in terms if name in term.name]
            if not positions:
                raise ValueError(unknown("term in combine_terms:", name, [t.name for t in terms]))
            tests.append((name, identity[np.concatenate(positions)]))
        rows, df = {}, self.df_resid_inference
        for name, hypothesis in [*tests, *(extra_constraints or [])]:
            if (count := len(self._constraints(hypothesis)[1])) > df:
                rows[name] = [np.nan, np.nan, count, df]
            else:
                f = self.f_test(hypothesis)
                rows[name] = [float(f.statistic), float(f.pvalue), int(f.df_num), f.df_denom]
        columns = ["statistic", "pvalue", "df_constraint", "df_denom"]
        table = pd.DataFrame.from_dict(rows, "index", columns=columns)
        return WaldTestResults(None, "F", None, table)

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05
    ) -> MultiCompResult:
        """Compare each pair of a factor's levels, with p-values corrected by `method`."""
        factors = {t.name: (t.positions, t.coding) for t in self.layout.terms if t.coding}
        if term_name not in factors:
            raise ValueError(unknown("factor", term_name, factors))
        positions, (levels, matrix) = factors[term_name]
        first, second = np.triu_indices(len(levels), 1)
        contrasts = np.zeros((len(first), len(self.names)))
        contrasts[:, positions] = matrix[second] - matrix[first]
        labels = [f"{levels[j]}-{levels[i]}" for i, j in zip(first, second, strict=True)]
        frame = contrast.t_test_multi(
            self, contrasts, method=method, alpha=alpha, contrast_names=labels
        )
        return MultiCompResult(
            result_frame=frame,
            contrasts=contrasts,
            term=term_name,
            contrast_labels=labels,
            term_encoding_matrix=matrix,
        )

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
