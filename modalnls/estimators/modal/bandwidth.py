"""Choosing the bandwidth h."""

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import median
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective, inflation
from modalnls.core.problem import Problem
from modalnls.core.rows import MANY_ROWS
from modalnls.core.solver import Solution, solve
from modalnls.estimators.base import Stage
from modalnls.estimators.scale import residual_sizes

#: The bandwidths tried, in scales. Under normal errors the ends are 94% and 99.5% efficient.
NARROWEST = 2.0
MULTIPLES = NARROWEST * 2 ** np.linspace(0, 1, 9)
# The fit is taken to depend on the bandwidth from this t-value on.
_SKEW_T = 2.3
# However noisy the variance curve is, no more than this share of efficiency is given up.
_MOST_SLACK = 0.05


def corrected_residuals(
    objective: Objective, beta: Floats, free: Indices, fitted: Floats
) -> Floats:
    """Return the residuals, enlarged by what each row's own pull has taken from it."""
    return objective.problem.around(fitted) * inflation(objective.leverage(beta, free, fitted))


def relative_variance(residuals: Floats, bandwidths: Floats) -> Floats:
    """The paper's (2.10), mean(psi**2) / mean(psi')**2, at each bandwidth."""
    squares = np.minimum((residuals / bandwidths[:, None]) ** 2, 100.0)
    weights = np.exp(-0.5 * squares)
    pulls = squares * weights
    slope = weights.sum(axis=1) - pulls.sum(axis=1)
    variance = len(residuals) * bandwidths**2 * np.einsum("ij,ij->i", pulls, weights)
    return np.where(slope > 0, variance / slope**2, np.inf)


def dependence(residuals: Floats, bandwidth: float) -> tuple[float, float]:
    """Return the mean derivative of psi by log h, and how far to believe it, from 0 to 1.

    It is zero under symmetric errors, and is believed only once it is significant.
    """
    _, psi, _, _ = Modal(bandwidth).at(residuals)
    moves = psi * np.minimum((residuals / bandwidth) ** 2, 100.0)
    moves -= psi * (moves @ psi) / max(float(psi @ psi), 1e-300)
    t_squared = moves.sum() ** 2 / max(moves @ moves, 1e-300)
    return float(moves.mean()), float(1 - (_SKEW_T**2 / max(t_squared, _SKEW_T**2)) ** 2)


def efficient(residuals: Floats, scale: float, stage: Stage) -> Modal:
    """Return the loss at the most efficient bandwidth for these studentized residuals.

    A wider one is preferred if its variance is within the stage's slack / sqrt(n) of the least.
    """
    slack = min(stage.slack / len(residuals) ** 0.5, _MOST_SLACK)
    if len(residuals) > 2 * MANY_ROWS:
        step = len(residuals) // MANY_ROWS
        residuals = np.sort(residuals)[step // 2 :: step]
    curve = relative_variance(residuals, MULTIPLES * scale)
    if slack:
        # Under skew, a wider bandwidth would estimate another centre.
        slack *= 1 - dependence(residuals, NARROWEST * scale)[1]
    return Modal(float(MULTIPLES[curve <= curve.min() * (1 + slack)][-1] * scale))


def narrow(
    problem: Problem, beta: Floats, scale: float, free: Indices, tolerance: float
) -> tuple[Modal, Solution]:
    """Shrink h in steps to Kemp and Santos Silva's 1.6 median|r| n**(-1/7), following the mode."""
    bandwidth = MULTIPLES[0] * scale
    for _ in range(100):
        target = (
            1.6
            * median(residual_sizes(problem.rows, problem.residuals(beta)))
            * len(problem) ** (-1 / 7)
        )
        # With few rows the fit can pass through half of them, and the rule would collapse.
        target = max(target, 0.1 * scale, problem.rows.resolution)
        settled = abs(target / bandwidth - 1) < max(tolerance, 1e-6)
        bandwidth = max(target, 0.7 * bandwidth)
        loss = Modal(float(bandwidth))
        precision = tolerance if bandwidth == target else 0.1
        solution = solve(Objective(problem, loss), beta, free, tolerance=precision)
        beta = solution.beta
        if settled:
            break
    return loss, solution
