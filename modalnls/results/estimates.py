"""Named estimates with a covariance: errors, intervals and tests."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import linalg, special, stats
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats import contrast

from modalnls._typing import Floats
from modalnls.data.parameters import Layout
from modalnls.exceptions import WeakInstrumentWarning, listing, unknown
from modalnls.postfit.anderson_rubin import AndersonRubin
from modalnls.postfit.arguments import choice
from modalnls.postfit.profiles.intervals import Profile
from modalnls.postfit.reported import Reported
from modalnls.results.contrasts import ContrastResults, MultiCompResult, WaldTestResults
from modalnls.results.render import check_level, number

_METHODS = ["auto", "wald", "profile", "anderson-rubin"]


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
        self.df_resid = self.df_resid_inference = reported.df

    @cached_property
    def matrix(self) -> Floats:
        """The covariance, with finite entries even where parameters are not identified."""
        return self.reported.variance.matrix(self.reported.shares)

    @cached_property
    def cov_params_default(self) -> Floats:
        """What `cov_params` returns: NaN where it is unknown."""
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

    @property
    def df_params(self) -> Floats:
        """Each parameter's degrees of freedom, which under CR2 and CR3 depend on the design."""
        return self.reported.dfs

    @cached_property
    def pvalues(self) -> Floats:
        """Two-sided p-values from the t distribution, or from the test that `conf_int` inverts."""
        pvalues = 2 * stats.t.sf(np.abs(self.tvalues), self.df_params)
        for j, test in self.inverted_tests("auto").items():
            pvalues[j] = test.pvalue()
        return np.asarray(pvalues)

    def inverted_tests(self, method: str) -> Mapping[int, AndersonRubin | Profile]:
        """Return the tests that replace Wald's under this method, by the parameter's position."""
        return {}

    def conf_int(self, alpha: float = 0.05, *, method: str = "auto") -> Floats:
        """Return each parameter's lower and upper limit at the level 1 - `alpha`.

        `method` is "wald", "profile", or "anderson-rubin" for the endogenous rows of a fit with
        instruments. "auto" profiles a curve's named parameters, and is Wald's for the columns of an
        index, but Anderson and Rubin's for one endogenous column with a first-stage F below 10. An
        open end is infinite, or the parameter's bound. A set in several pieces is given by its
        outer ends, with a warning.
        """
        half = -special.stdtrit(self.df_params, check_level(alpha) / 2) * self.bse
        limits = np.column_stack([self.params - half, self.params + half])
        for j, test in self.inverted_tests(choice(method, "method", _METHODS)).items():
            limits[j] = test.limits(alpha)
            if (
                method != "auto"
                and isinstance(test, AndersonRubin)
                and len(test.pieces(alpha)) != 1
            ):
                message = describe_set(self.names[j], test, alpha)
                warnings.warn(message, WeakInstrumentWarning, stacklevel=3)
        return limits

    def quantile(self, alpha: float) -> float:
        """A typical contrast's t quantile, for a two-sided interval at the level 1 - `alpha`."""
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
        self.reported.refuse_contrasts(parsed.coefs)
        return parsed.coefs, parsed.constants[:, 0]

    def _standardized(self, hypothesis: Any) -> tuple[Floats, Floats]:
        """Scale each constraint to unit variance, so that no small one is taken for redundant."""
        matrix, values = self._constraints(hypothesis)
        sizes = self.reported.variance.of(matrix).errors
        sizes[sizes == 0] = 1.0
        return matrix / sizes[:, None], values / sizes

    def _joint_df(self, matrix: Floats) -> tuple[int, float]:
        """Count the independent restrictions, and their covariance's degrees of freedom."""
        freedom, rank = self.reported.covariance.freedom, len(matrix)
        if not (freedom.varies or rank > freedom.typical):
            return rank, freedom.typical
        sizes = self.reported.variance.errors
        sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)
        independent = linalg.orth((matrix * sizes).T).T / sizes
        if (rank := len(independent)) > freedom.typical:
            return rank, freedom.typical
        with np.errstate(all="ignore"):
            return rank, freedom.joint(self.reported.to_estimated(independent))

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test each linear hypothesis, given as in statsmodels, such as "educ = 2 * exper".

        It may name dropped parameters. They count as 0, and their allowance widens the error.
        """
        matrix, values = self._constraints(r_matrix)
        test = super().t_test((matrix, values), self.matrix if cov_p is None else cov_p, use_t)
        if cov_p is not None:
            return ContrastResults.of(test)
        sd = self.reported.variance.of(matrix).errors
        t = np.divide(test.effect - values, sd, out=np.zeros(len(sd)), where=sd != 0)
        sd, t = sd.reshape(np.shape(test.sd)), t.reshape(np.shape(test.statistic))
        if test.distribution != "t":
            return ContrastResults(effect=test.effect, statistic=t, sd=sd, distribution="norm")
        df = _shared(self.reported.df_of(matrix))
        return ContrastResults(effect=test.effect, t=t, sd=sd, df_denom=df)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> contrast.ContrastResults:
        """Test linear hypotheses jointly. As in `t_test`, they may name dropped parameters.

        Under CR2 and CR3 this is Hotelling's test, with degrees of freedom from the design.
        """
        hypothesis = (self._standardized if invcov is None else self._constraints)(r_matrix)
        rank, df = self._joint_df(hypothesis[0])
        if invcov is None and not _testable(rank, df):
            raise ValueError(
                f"The test has {rank} restrictions, but the covariance has only "
                f"{df:.3g} degrees of freedom. Use compare_restricted."
            )
        variance = self.reported.variance
        root = np.hstack([variance.theorem, variance.joint_allowance(hypothesis[0])])
        matrix = root @ root.T if cov_p is None else cov_p
        test = super().wald_test(hypothesis, matrix, invcov, use_f, df_constraints, scalar)
        own = cov_p is None and invcov is None and test.distribution == "F"
        if not (own and self.reported.covariance.freedom.varies):
            return test
        left = df - rank + 1
        return contrast.ContrastResults(F=test.statistic * left / df, df_num=rank, df_denom=left)

    def joint_pvalue(self, positions: list[int]) -> float:
        """Test that these parameters are all zero; NaN if the covariance cannot."""
        if len(positions) == 1:
            return float(self.pvalues[positions[0]])
        return self._joint_test(np.eye(len(self.names))[positions])[1]

    def _joint_test(self, hypothesis: Any) -> tuple[float, float, int, float]:
        count, df = self._joint_df(self._standardized(hypothesis)[0])
        if not _testable(count, df):
            return np.nan, np.nan, count, df
        f = self.f_test(hypothesis)
        return float(f.statistic), float(f.pvalue), int(f.df_num), f.df_denom

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test each kept term, such as all of a factor's dummies.

        `combine_terms` tests all the terms whose names contain a text, dropped ones included.
        """
        identity = np.eye(len(self.names))
        untestable = np.any([self.reported.fixed, *self.reported.untestable.values()], axis=0)
        terms = [term for term in self.layout.terms if not untestable[term.positions].any()]
        kept = [term for term in terms if self.selected[term.positions].all()]
        tests = [(t.name, identity[t.positions]) for t in kept if len(t.positions) > skip_single]
        for name in combine_terms or []:
            positions = [term.positions for term in terms if name in term.name]
            if not positions:
                raise ValueError(unknown("term in combine_terms:", name, [t.name for t in terms]))
            tests.append((name, identity[np.concatenate(positions)]))
        rows = {name: self._joint_test(h) for name, h in [*tests, *(extra_constraints or [])]}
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
        labels, effect, sd, df = self.reported.delta(function)
        with np.errstate(all="ignore"):
            test = ContrastResults(effect=effect, t=effect / sd, sd=sd, df_denom=_shared(df))
        test.c_names = labels
        return test


def describe_set(name: str, test: AndersonRubin, alpha: float) -> str:
    """Say what Anderson and Rubin's set is."""
    pieces = [f"{number(low)} to {number(high)}" for low, high in test.pieces(alpha)]
    shapes = {0: "empty: the instruments disagree on every value", 1: "", 2: "in two pieces: "}
    shape = shapes.get(len(pieces), "in several pieces: ")
    level = f"{100 * (1 - alpha):g}%"
    return f"The {level} Anderson-Rubin set for {name} is {shape}{' and '.join(pieces)}."


def _shared(df: Floats | float) -> Any:
    """Give one contrast's degrees of freedom as a number, as statsmodels does."""
    return df if np.size(df) > 1 else np.asarray(df).item()


def _testable(restrictions: int, df: float) -> bool:
    return restrictions < df + 0.5
