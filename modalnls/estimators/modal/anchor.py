"""The joint limit of a modal fit, its scale and its spread, from which the bandwidth is chosen."""

from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import Solution, solve
from modalnls.estimators.modal.bandwidth import MULTIPLES, corrected_residuals
from modalnls.estimators.modal.spread import Spread, change, update_spread
from modalnls.estimators.scale import robust_scale

# Under strong skew, a group's fit can sink, narrow its own spread, and so sink further without
# end. A row's spread may therefore fall to no less than this share of that at the reference fit.
_LEAST_SHARE = 0.4
_MOST_ROUNDS = 60


@dataclass(frozen=True)
class Anchor:
    """The fit at the narrowest bandwidth.

    `reference` is an earlier fit that limits the spread, and `solution` the last that was found.
    """

    beta: Floats
    scale: float | None = None
    spread: Spread | None = None
    reference: Floats | None = None
    solution: Solution | None = None

    def weigh(self, problem: Problem, fitted: Floats | None = None) -> Problem:
        """Give each row its spread. `fitted` spares evaluating g."""
        if self.spread is None:
            return problem
        least = (
            0.0 if self.reference is None else self.spread.relative(problem.fitted(self.reference))
        )
        relative = self.spread.relative(problem.fitted(self.beta) if fitted is None else fitted)
        return problem.with_spread(np.maximum(relative, _LEAST_SHARE * least))


def narrowest(problem: Problem, scale: float) -> Objective:
    """Return the modal objective at the narrowest bandwidth."""
    return Objective(problem, Modal(float(MULTIPLES[0] * scale)))


def iterate(problem: Problem, anchor: Anchor, free: Indices, tolerance: float) -> Anchor:
    """Alternate the fit with its scale and spread. The limit does not depend on the way there."""
    moved, precision, fitted = 1.0, np.inf, problem.fitted(anchor.beta)
    for iteration in range(_MOST_ROUNDS):
        weighed, beta, previous = anchor.weigh(problem, fitted), anchor.beta, anchor.scale
        accuracy = 0.1 * max(tolerance, 0.01 * min(moved, 1.0))
        scale = robust_scale(problem.rows, weighed.around(fitted), len(free), previous, accuracy)
        moved = abs(np.log(scale / previous)) if previous and iteration else 1.0
        anchor = replace(anchor, scale=scale)
        if (before := anchor.spread) is not None:
            # Uncorrected, a smaller spread would give rows leverage, and so a smaller spread again.
            residuals = corrected_residuals(narrowest(weighed, scale), beta, free, fitted)
            spread = update_spread(before, fitted, residuals * before.relative(fitted), scale)
            moved += change(before, spread, fitted)
            anchor = replace(anchor, spread=spread)
            weighed = anchor.weigh(problem, fitted)
        if moved < tolerance and precision <= tolerance:
            break
        # An error of e standard errors in the fit moves the scale by less than e / sqrt(n).
        precision = max(tolerance, 0.01 * min(moved, 1.0))
        solution = solve(
            narrowest(weighed, scale),
            beta,
            free,
            tolerance=0.3 * min(precision, 0.03) * len(problem) ** 0.5,
            max_iterations=100,
            warm=iteration > 0,
            after=anchor.solution,
        )
        anchor, fitted = replace(anchor, beta=solution.beta, solution=solution), solution.fitted
    return anchor
