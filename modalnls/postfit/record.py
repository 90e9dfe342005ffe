"""One call of `fit`: the data, what was asked, and what came of it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Mask
from modalnls.core.fit import Fit
from modalnls.core.rows import Rows
from modalnls.core.solver import Solution
from modalnls.data.dataset import Dataset
from modalnls.data.parameters import Layout
from modalnls.estimators.base import Estimator
from modalnls.estimators.parameters import ParameterMap
from modalnls.estimators.procedure import Estimate, Options, Procedure
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.sandwich import Covariance, covariance


@dataclass(frozen=True, eq=False)
class Record:
    """Everything that is computed after a fit starts from this.

    Attributes
    ----------
    layout : Layout
        The reported parameters.
    solver_names : list of str
        What messages call the solver's parameters.
    typical_weight : float
        The precision weight of a new row whose own is not known.
    """

    data: Dataset
    layout: Layout
    solver_names: list[str]
    procedure: Procedure
    estimate: Estimate
    covariance: Covariance
    typical_weight: float

    @property
    def fit(self) -> Fit:
        """The reported fit."""
        return self.estimate.fit

    @property
    def options(self) -> Options:
        """The choices of `fit`."""
        return self.procedure.options

    @property
    def estimator(self) -> Estimator:
        """The loss, with its tuning."""
        return self.options.estimator

    @cached_property
    def parameters(self) -> ParameterMap:
        """The map from the solver's parameters to the reported ones."""
        return self.procedure.parameters(self.fit)

    @cached_property
    def outliers(self) -> Mask:
        """The rows that lie far from the fit."""
        with np.errstate(all="ignore"):
            return self.estimator.outliers(self.fit)

    def named(self, marked: Mask) -> list[str]:
        """Name the solver's parameters that are marked, each name once."""
        return list(dict.fromkeys(np.array(self.solver_names, dtype=object)[marked]))

    def with_covariance(self, kind: CovarianceType) -> "Record":
        """Return the same estimate with another covariance."""
        procedure = replace(self.procedure, options=replace(self.options, cov_type=kind))
        with np.errstate(all="ignore"):
            return replace(self, procedure=procedure, covariance=covariance(self.fit, kind))

    def without_rows(self) -> "Record":
        """Return what estimates, tests and new predictions need, with no row of the data."""
        data, fit = self.data.emptied(), self.fit
        nothing: Floats = np.zeros(0)
        problem = replace(fit.problem, rows=Rows.of(data.y, data.X), spread=None)
        solution = Solution(fit.solution.expansion._replace(fitted=nothing), fit.solution.converged)
        fit = Fit(problem, nothing > 0, fit.loss, fit.free, solution, fit.scale, fit.spread)
        procedure = replace(
            self.procedure,
            problem=problem,
            start=replace(self.procedure.start, factor_levels=()),
            options=replace(self.options, cov_type=CovarianceType()),
        )
        return replace(
            self,
            data=data,
            procedure=procedure,
            estimate=replace(self.estimate, fit=fit, trace=None, penalized=None, pilot=None),
            covariance=replace(self.covariance, leverage=nothing),
        )
