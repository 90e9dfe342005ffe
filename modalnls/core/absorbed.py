"""Fitting slopes and absorbed effects together.

Each M-step is weighted least squares, so the effects are projected out under the current weights.
The result is an ordinary problem whose g holds that projection. Selection and the covariance work
on it as on any other: it has the same scores, and the Gram matrix of the profiled loss.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.dummies import Dummies, Projection, reciprocal
from modalnls.core.losses import Loss, LossTerms
from modalnls.core.mstep import m_step
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import TIGHT, Solution
from modalnls.functions.absorbed import Absorbed

# On this many rows, a projection serves until the weights have moved by this share of their sum.
_COSTLY_ROWS, _STALE = 10_000, 0.1
_MOST_STEPS, _MOST_HALVINGS = 300, 12
# Among many units some always lie where two modes merge, and creep. A fit whose steps are this many
# standard errors for each row, or in the end below the second number, has converged.
_CREEP, _STALLED = 3e-9, 1e-2


class Descent:
    """The current slopes and effects of a problem whose g is `Absorbed`. Only `kept` rows count."""

    def __init__(
        self, problem: Problem, beta: Floats, free: Indices, kept: Mask | None = None
    ) -> None:
        assert isinstance(problem.g, Absorbed)
        self.problem, self.g, self.free = problem, problem.g, free
        self.kept = np.ones(len(problem), dtype=bool) if kept is None else kept
        X = problem.rows.columns()
        self.X, self.dummies = (
            X.take(self.g.columns, axis=1),
            Dummies(self.g.places(X), self.g.sizes),
        )
        self._projection: Projection | None = None
        self.move(problem.clip(beta), self.g.effects(beta)[:-1])

    def move(self, beta: Floats, effects: Floats) -> None:
        """Go to these slopes and effects."""
        self.beta, self.effects = beta, effects
        self.index = self.X @ beta + self.dummies.expand(effects)
        self.fitted = self.g.inner.link(self.index)

    def switch(self, free: Indices) -> None:
        """Move other slopes from now on."""
        if len(free) != len(self.free):
            self.free, self._projection = free, None

    @cached_property
    def df(self) -> int:
        """How many effects these rows determine."""
        absent = np.count_nonzero(self.dummies.sums(np.ones(len(self.kept))) == 0)
        return self.g.rank - int(absent)

    @property
    def residuals(self) -> Floats:
        """Every row's residual, times its precision."""
        return self.problem.around(self.fitted)

    def terms(self, loss: Loss) -> LossTerms:
        """The loss in every row, with zeros for those that do not count."""
        terms = Objective(self.problem, loss).terms(self.fitted)
        return (
            terms
            if self.kept.all()
            else LossTerms(*(np.where(self.kept, part, 0.0) for part in terms))
        )

    def factor(self) -> Floats:
        """The residuals' derivative by the index, with zeros where g overflows."""
        slope = self.g.inner.slope(self.index, self.fitted)
        if slope is None:
            return self.problem.precision
        return np.where(np.abs(slope) < 1e140, slope * self.problem.precision, 0.0)

    def project(self, weights: Floats, stale: float = _STALE) -> Projection:
        """Set `slopes`, `within` and `gram` under these weights, or under nearly the same."""
        known, costly = self._projection, len(weights) > _COSTLY_ROWS
        if known is None or np.abs(weights - known.weights).sum() > costly * stale * weights.sum():
            known = self._projection = Projection(self.dummies, weights)
            self.slopes = known.regress(self.X)
            self.within = self.dummies.expand(-self.slopes)
            self.within += self.X
            half = self.within if len(self.free) == len(self.beta) else self.within[:, self.free]
            half = half * np.sqrt(weights)[:, None]
            self.gram = half.T @ half
        return known

    def run(self, loss: Loss, tolerance: float = TIGHT, steps: int = _MOST_STEPS) -> bool:
        """Go downhill, and say whether the last step was within `tolerance` standard errors."""
        dummies, free, terms, limits = (
            self.dummies,
            self.free,
            self.terms(loss),
            self.problem.bounds,
        )
        bounds, stale = limits and (limits[0][free], limits[1][free]), _STALE
        tolerance, size = max(tolerance, _CREEP * len(self.kept) * loss.has_newton), np.inf
        rounding = (1e-13 * np.abs(self.problem.rows.y * self.problem.precision)) ** 2
        for _ in range(steps):
            factor = self.factor()
            weights, scores = terms.weight * factor**2, terms.psi * factor
            projection, beta, sums = (
                self.project(weights, stale),
                self.beta.copy(),
                dummies.sums(scores),
            )
            beta[free] = m_step(self.gram, (scores @ self.within)[free], beta[free], bounds, None)
            step, own = beta - self.beta, projection.solve(sums)
            if projection.weights is not weights:
                # The units' own weights change most, and cost little to keep up with.
                masses = dummies.sums(weights)[dummies.first]
                own[dummies.first] += sums[dummies.first] * (
                    reciprocal(masses) - reciprocal(projection.masses[dummies.first])
                )
            length = step[free] @ self.gram @ step[free] + abs(own @ sums) / len(own)
            variance = terms.psi @ terms.psi / max(float(terms.weight.sum()), 1e-300)
            size = np.sqrt(
                max(float(length - terms.weight @ rounding), 0.0) / max(float(variance), 1e-300)
            )
            if not size > tolerance:
                return bool(size <= tolerance)
            if factor is not self.problem.precision:
                # A link bends, and a unit far from its level would overshoot.
                own[dummies.first] = np.clip(own[dummies.first], -1.0, 1.0)
            before, terms = terms, self._search(loss, terms, step, own - self.slopes @ step)
            if terms is before and not stale:
                break
            stale = _STALE * (terms is not before)
        return bool(size < _STALLED)

    def _search(self, loss: Loss, terms: LossTerms, step: Floats, moves: Floats) -> LossTerms:
        """Halve the step until the loss does not rise. Failing that, stay and return `terms`."""
        beta, effects, limit = self.beta, self.effects, terms.rho.sum() * (1 + 1e-13)
        for halving in range(_MOST_HALVINGS):
            self.move(self.problem.clip(beta + step / 2**halving), effects + moves / 2**halving)
            if (found := self.terms(loss)).rho.sum() <= limit:
                return found
        self.move(beta, effects)
        return terms

    def variances(self, masses: Floats) -> Floats:
        """Each effect's part of a fitted index's variance; exact for a balanced panel."""
        shared = (1 - 1 / len(self.g.sizes)) / max(masses[self.dummies.first].sum(), 1e-300)
        return np.maximum(reciprocal(masses) - shared, 0.0)

    def result(self, loss: Loss, converged: bool) -> tuple[Problem, Solution]:
        """Return the problem with the effects projected out, and its solution on the kept rows."""
        projection = self.project(
            self.terms(loss).weight * self.factor() ** 2, 0.02 * loss.has_newton
        )
        shares = self.dummies.sums(np.ones(len(self.kept))) / self.dummies.places.size
        levels, variances = (
            self.effects + self.slopes @ self.beta,
            self.variances(projection.masses),
        )
        g = replace(
            self.g,
            levels=np.r_[levels, shares @ levels],
            slopes=np.vstack([self.slopes, shares @ self.slopes]),
            variances=np.r_[variances, 0.0],
        )
        problem = replace(self.problem, g=g)
        expansion = Objective(problem.subset(self.kept), loss).expand(self.beta, self.free)
        return problem, Solution(expansion, converged and expansion.loss < np.inf)
