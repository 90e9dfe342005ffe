"""A solution together with the problem, the loss and the rows that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.absorbed import Descent
from modalnls.core.losses import Loss, LossTerms
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import TIGHT, Solution, solve

AnyFit = TypeVar("AnyFit", bound="Fit")


class SpreadModel(Protocol):
    """How the errors' spread differs between rows."""

    @property
    def sources(self) -> Indices:
        """The columns that it follows, with -1 for the fitted value."""

    def relative(self, X: Floats, fitted: Floats) -> Floats:
        """Return v."""

    def describe(self, columns: Sequence[str]) -> list[str]:
        """Write the factors whose product is v."""

    def log_slope(self, fitted: Floats) -> Floats:
        """Return the derivative of log v by the fitted value."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A fit of the parameters at `free`.

    `problem` holds every row, with its fitted spread. `solution` is that of the rows in `kept`.
    """

    problem: Problem
    kept: Mask
    loss: Loss
    free: Indices
    solution: Solution
    scale: float
    spread: SpreadModel | None = None

    @property
    def beta(self) -> Floats:
        """The parameters."""
        return self.solution.beta

    @cached_property
    def objective(self) -> Objective:
        """The loss on the rows that take part."""
        return Objective(self.problem.subset(self.kept), self.loss)

    @property
    def used(self) -> Problem:
        """The rows that take part."""
        return self.objective.problem

    @cached_property
    def terms(self) -> LossTerms:
        """The loss in each row that takes part."""
        return self.objective.terms(self.solution.fitted)

    @cached_property
    def fitted(self) -> Floats:
        """g for every row."""
        return self.solution.fitted if self.kept.all() else self.problem.fitted(self.beta)

    @cached_property
    def residuals(self) -> Floats:
        """Every row's residual, times its precision."""
        return self.problem.around(self.fitted)

    @cached_property
    def weights(self) -> Floats:
        """Every row's robustness weight; 0 if it takes no part."""
        counts = self.used.rows.counts
        return self.padded(self.terms.weight if counts is None else self.terms.weight / counts)

    def padded(self, values: Floats) -> Floats:
        """Go from the rows that take part to all rows, with zeros for the others."""
        if len(values) == len(self.kept):
            return values
        every = np.zeros(len(self.kept))
        every[self.kept] = values
        return every

    def prediction_variance(self) -> Floats:
        """Return every fitted value's variance over the error's."""
        return self.problem.own_variance(self.beta, self.free, self.padded(self.terms.weight))

    def on_bound(self) -> Mask:
        """Mark the free parameters that lie on a bound."""
        bound = np.zeros(len(self.beta), dtype=bool)
        if self.problem.bounds is not None:
            lower, upper = self.problem.bounds
            bound[self.free] = ((self.beta <= lower) | (self.beta >= upper))[self.free]
        return bound

    def solved(self: AnyFit, beta: Floats, free: Indices, **options: Any) -> AnyFit:
        """Return the fit of the parameters at `free`, from `beta`, with the same tuning."""
        return replace(self, free=free, solution=solve(self.objective, beta, free, **options))

    def refitted(self: AnyFit, beta: Floats, free: Indices, tolerance: float = TIGHT) -> AnyFit:
        """Do as `solved` does, but fit absorbed effects anew, and not just to first order."""
        if not self.problem.g.label_columns:
            return self.solved(beta, free, tolerance=tolerance)
        descent = Descent(self.problem, beta, free, self.kept)
        problem, solution = descent.result(self.loss, descent.run(self.loss, tolerance))
        return replace(self, problem=problem, free=free, solution=solution)
