"""One call of `fit`: the data, what was asked, and what came of it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from modalnls._typing import Floats, Mask
from modalnls.core.fit import Fit
from modalnls.core.problem import Problem
from modalnls.core.rows import Rows
from modalnls.core.solver import Solution
from modalnls.data.dataset import Dataset
from modalnls.data.parameters import Layout
from modalnls.estimators.base import Estimator
from modalnls.estimators.parameters import ParameterMap
from modalnls.estimators.procedure import Estimate, Options, Procedure
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.sandwich import Covariance, covariance
from modalnls.postfit.allowance import with_allowance
from modalnls.postfit.errors import ErrorLaw
from modalnls.postfit.outliers import outliers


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
    known_errors : ErrorLaw or None
        `errors`, where they cannot or need not be estimated again.
    """

    data: Dataset
    layout: Layout
    solver_names: list[str]
    procedure: Procedure
    estimate: Estimate
    covariance: Covariance
    typical_weight: float
    known_errors: ErrorLaw | None = None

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
            return outliers(self.fit, self.estimator)

    @cached_property
    def errors(self) -> ErrorLaw:
        """The law of a new row's error."""
        with np.errstate(all="ignore"):
            return self.known_errors or ErrorLaw.of(self.fit, self.procedure, self.outliers)

    def sandwich(self, fit: Fit) -> Covariance:
        """Return another fit's covariance, of this one's type and with no allowance."""
        stack = partial(self.procedure.stacked, self.estimate.first)
        return covariance(fit, self.options.cov_type, stack)

    def named(self, marked: Mask) -> list[str]:
        """Name the solver's parameters that are marked, each name once."""
        return list(dict.fromkeys(self.solver_names[j] for j in np.flatnonzero(marked)))

    def with_covariance(self, kind: CovarianceType) -> "Record":
        """Return the same estimate with another covariance."""
        procedure = replace(self.procedure, options=replace(self.options, cov_type=kind))
        with np.errstate(all="ignore"):
            found = full_covariance(self.estimate, procedure, self.layout)
        if len(self.fit.free) == len(self.fit.beta):
            # A refit no longer has the terms that its allowance is for.
            found = found.widened(self.covariance.allowance, self.covariance.responsible)
        return replace(self, procedure=procedure, covariance=found, known_errors=None)

    def without_rows(self) -> "Record":
        """Return what estimates, tests and new predictions need, with no row of the data."""
        data, fit, freedom = self.data.emptied(), self.fit, self.covariance.freedom.without_rows()
        nothing: Floats = np.zeros(0)
        problem = Problem(fit.problem.g, Rows.of(data.y, data.encode(None)[0]), fit.problem.bounds)
        solution = Solution(
            problem, fit.solution.expansion._replace(fitted=nothing), fit.solution.converged
        )
        fit = Fit(problem, nothing > 0, fit.loss, fit.free, solution, fit.scale, fit.spread)
        procedure = replace(
            self.procedure.without_rows(),
            problem=problem,
            options=replace(self.options, cov_type=CovarianceType()),
        )
        return replace(
            self,
            data=data,
            procedure=procedure,
            estimate=replace(
                self.estimate,
                fit=fit,
                trace=None,
                penalized=None,
                pilot=None,
                selection=None,
                first=(),
            ),
            covariance=replace(self.covariance, leverage=nothing, freedom=freedom),
            known_errors=self.errors,
        )


def full_covariance(estimate: Estimate, procedure: Procedure, layout: Layout) -> Covariance:
    """Return the sandwich, with the estimated tuning and the allowance for selection."""
    fit, options = estimate.fit, procedure.options
    if not options.cov_type.robust and (options.sampling or estimate.first):
        raise ValueError('cov_type="nonrobust" does not hold with sampling weights or instruments.')
    plain = covariance(fit, options.cov_type, partial(procedure.stacked, estimate.first))
    if not (options.allowance and fit.solution.converged):
        return plain
    return with_allowance(plain, fit, procedure, layout.intercepts)
