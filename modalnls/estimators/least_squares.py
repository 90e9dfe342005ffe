"""Least squares, and any other loss that has nothing to tune."""

from dataclasses import dataclass, field, replace

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.fit import Fit
from modalnls.core.losses import Loss, Squared
from modalnls.core.mstep import Shrinkage
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import solve
from modalnls.estimators.base import Estimator, Stage, Start
from modalnls.estimators.descent import best_descent
from modalnls.estimators.scale import OUTLIER_CUTOFF, robust_scale


@dataclass(frozen=True)
class LeastSquares(Estimator):
    """Minimises `loss` as it is. The scale is the root of twice the loss per degree of freedom."""

    loss: Loss = field(default_factory=Squared)

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        beta = start.exact
        if beta is None:
            beta = best_descent(problem, self.loss, start.guesses(problem, free), free)
        solution = solve(Objective(problem, self.loss), beta, free, tolerance=stage.tolerance)
        return self.scaled(
            Fit(problem, np.ones(len(problem), dtype=bool), self.loss, free, solution, 0)
        )

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        return self.scaled(fit.solved(beta, free, tolerance=stage.tolerance, after=fit.solution))

    def polish(self, fit: Fit, shrinkage: Shrinkage | None = None) -> Fit:
        return self.scaled(fit) if shrinkage is None else fit

    def outliers(self, fit: Fit) -> Mask:
        scale = robust_scale(
            fit.problem.rows, fit.residuals, len(fit.free) + fit.problem.g.absorbed_df
        )
        return np.abs(fit.residuals) > OUTLIER_CUTOFF * scale

    def is_exact(self, fit: Fit) -> bool:
        return fit.scale <= 0.01 * fit.problem.rows.resolution

    def scaled(self, fit: Fit) -> Fit:
        """Set a fit's scale."""
        df = len(fit.problem) - len(fit.free) - fit.problem.g.absorbed_df
        return replace(fit, scale=float(np.sqrt(2 * fit.solution.loss / max(df, 1))))
