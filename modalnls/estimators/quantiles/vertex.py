"""The exact minimum of the check loss, by linear programs from a start that is already close.

Near the solution few residuals can change sign. The others add only a linear term, so each program
stays small however many rows there are (Portnoy and Koenker's idea). A nonlinear g is linearized
afresh within a trust region.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize

from modalnls._typing import Floats, Indices
from modalnls.core.mstep import Shrinkage
from modalnls.core.problem import Problem

# The solution is optimal when no step promises to lower the objective by this share.
_TOLERANCE = 1e-11
_MOST_PROGRAMS = 200
# A vertex is reached in a few programs. A curved g can have its minimum on an edge instead, which
# they only creep along; there it is enough that the slope is this many standard errors.
_VERTEX_PROGRAMS, _EDGE_TOLERANCE = 40, 1e-3
_HIGHS = {
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "presolve": False,
}


class _Kinks(NamedTuple):
    """The sum of max(low * e, high * e), with e = gaps - slopes @ step; less pull @ step."""

    gaps: Floats
    slopes: Floats
    low: Floats
    high: Floats
    pull: Floats

    def fall(self, step: Floats) -> float:
        moved = self.gaps - self.slopes @ step
        before, after = (np.maximum(self.low * e, self.high * e) for e in (self.gaps, moved))
        return float((before - after).sum() + self.pull @ step)


@dataclass(frozen=True)
class CheckProblem:
    """The weighted check loss, plus the penalty, with `shares @ offsets` held at zero."""

    problem: Problem
    free: Indices
    quantiles: Floats
    weights: Floats
    shares: Floats
    scale: float
    shrinkage: Shrinkage | None

    @cached_property
    def _weights(self) -> Floats:
        """The weight of each row at each level."""
        counts = self.problem.loss_weights
        return np.outer(np.ones(len(self.problem)) if counts is None else counts, self.weights)

    def _loss(self, gaps: Floats) -> Floats:
        return gaps * (self.quantiles - (gaps < 0)) * self._weights

    def _gaps(self, beta: Floats, offsets: Floats) -> Floats:
        return self.problem.residuals(beta)[:, None] - offsets

    def _penalty(self, beta: Floats) -> float:
        return 0.0 if self.shrinkage is None else self.shrinkage.value(beta[self.free])

    def solve(self, beta: Floats, offsets: Floats) -> tuple[Floats, Floats, bool]:
        """Return the parameters, the offsets, and whether they are optimal."""
        k, gaps = len(self.free), self._gaps(beta, offsets)
        radius, count = 1.0, int(8 * (k + len(offsets)) + np.sqrt(gaps.size * (k + 1)))
        rounding = 1e-3 * len(gaps) * self.weights.sum() * self.problem.rows.resolution
        for attempt in range(_MOST_PROGRAMS):
            jacobian = self.problem.jacobian(beta, self.free)
            sizes = np.sqrt((jacobian**2).mean(axis=0))
            units = self.scale / np.where(sizes > 0, sizes, 1.0)
            jacobian *= units / self.scale
            kinks = self._kinks(gaps / self.scale, jacobian, count)
            kinks = self._with_penalty(kinks, beta[self.free], units)
            step = self._program(kinks, *self._box(beta[self.free], units, radius))
            if step is None:
                break
            # Measured against the scale too, since one gross outlier can swell the objective.
            level = np.minimum(self._loss(gaps), 100 * self.weights * self.scale).sum()
            promised = kinks.fall(step) * self.scale
            slack = _TOLERANCE * level + rounding
            if attempt > _VERTEX_PROGRAMS:
                slack += _EDGE_TOLERANCE * np.sqrt(len(gaps)) * self.scale**2 * np.abs(step).max()
            if promised <= slack:
                return beta, offsets, True
            moved = self._moved(beta, step[:k], units), offsets + self.scale * step[k:]
            after = self._gaps(*moved)
            loss_fall = (self._loss(gaps) - self._loss(after)).sum()
            fall = loss_fall + self._penalty(beta) - self._penalty(moved[0])
            flat = gaps - self.scale * ((jacobian @ step[:k])[:, None] + step[k:])
            crossed = ((flat < 0) != (gaps < 0)).sum()
            if fall > 0.1 * promised:
                (beta, offsets), gaps = moved, after
                radius *= 2 if fall > 0.75 * promised and np.abs(step).max() > 0.99 * radius else 1
            elif crossed > count / 2 and count < gaps.size:
                count, radius = 2 * count, np.abs(step).max() / 2
            else:
                radius = np.abs(step).max() / 4
        return beta, offsets, False

    def _moved(self, beta: Floats, step: Floats, units: Floats) -> Floats:
        moved = beta.copy()
        moved[self.free] += step * units
        # A step that lands on zero or on a bound must do so exactly.
        targets = [limit[self.free] for limit in self.problem.bounds or ()]
        if self.shrinkage is not None:
            targets.insert(0, np.where(self.shrinkage.members.any(axis=0), 0.0, np.inf))
        for target in targets:
            there = np.abs(moved[self.free] - target) < 1e-9 * units
            moved[self.free[there]] = target[there]
        return self.problem.clip(moved)

    def _kinks(self, gaps: Floats, jacobian: Floats, count: int) -> _Kinks:
        """Keep the `count` residuals that are nearest to changing sign; the rest pull steadily."""
        nearness = np.abs(gaps) / np.sqrt(1 + np.einsum("ij,ij->i", jacobian, jacobian))[:, None]
        chosen = np.argpartition(nearness.ravel(), min(count, gaps.size) - 1)[:count]
        row, level = np.divmod(chosen, len(self.quantiles))
        signs = (self.quantiles - (gaps < 0)) * self._weights
        signs[row, level] = 0.0
        high = self.quantiles[level] * self._weights[row, level]
        return _Kinks(
            gaps[row, level],
            np.hstack([jacobian[row], np.eye(len(self.quantiles))[level]]),
            high - self._weights[row, level],
            high,
            np.r_[signs.sum(axis=1) @ jacobian, signs.sum(axis=0)],
        )

    def _with_penalty(self, kinks: _Kinks, values: Floats, units: Floats) -> _Kinks:
        """Add the penalty's tangent: a kink for a lone parameter, and a pull for a group."""
        if (shrinkage := self.shrinkage) is None:
            return kinks
        sizes = shrinkage.sizes(values)
        slope = shrinkage.weight * shrinkage.penalty.derivative(sizes, shrinkage.alphas)
        slope = np.minimum(slope, 1e100) @ shrinkage.members * units / self.scale
        alone = np.flatnonzero((shrinkage.members.sum(axis=1) == 1) @ shrinkage.members)
        radial = shrinkage.metric @ values / np.maximum(sizes @ shrinkage.members, 1e-300)
        radial[alone] = 0.0
        # No score can exceed this, so a steeper penalty acts the same.
        steepest = 10 * len(self.problem) * self.weights.sum()
        strength = np.minimum(slope * np.sqrt(shrinkage.metric.diagonal()), steepest)[alone]
        return _Kinks(
            np.r_[kinks.gaps, (values / units)[alone]],
            np.vstack([kinks.slopes, -np.eye(len(kinks.pull))[alone]]),
            np.r_[kinks.low, -strength],
            np.r_[kinks.high, strength],
            kinks.pull - np.r_[slope * radial, np.zeros(len(self.quantiles))],
        )

    def _box(self, values: Floats, units: Floats, radius: float) -> tuple[Floats, Floats]:
        lower, upper = np.full((2, len(values) + len(self.quantiles)), [[-radius], [radius]])
        own = slice(len(values))
        if self.problem.bounds is not None:
            low, high = ((limit[self.free] - values) / units for limit in self.problem.bounds)
            lower[own], upper[own] = np.maximum(lower[own], low), np.minimum(upper[own], high)
        if self.shrinkage is not None:
            # A group at zero has no tangent; the smoothed problem has decided that it stays there.
            members = self.shrinkage.members
            gone = ((members.sum(axis=1) > 1) & (self.shrinkage.sizes(values) == 0)) @ members > 0
            lower[own][gone] = upper[own][gone] = 0.0
        return lower, upper

    def _program(self, kinks: _Kinks, lower: Floats, upper: Floats) -> Floats | None:
        """Solve the dual, which has one constraint for each parameter; its prices are the step."""
        size, norm = len(lower), self.weights.mean()
        identity, tie = np.eye(size), np.r_[np.zeros(len(self.free)), self.shares]
        width = float(max(upper.max(), -lower.min()))
        costs = np.r_[-np.clip(kinks.gaps / width, -1e9, 1e9), upper / width, -lower / width, 0.0]
        low = np.r_[kinks.low / norm, np.zeros(2 * size), -np.inf]
        high = np.r_[kinks.high / norm, np.full(2 * size + 1, np.inf)]
        matrix = np.column_stack([kinks.slopes.T, -identity, identity, tie])
        if not all(np.isfinite(part).all() for part in (matrix, costs, kinks.pull)):
            return None
        result = optimize.linprog(
            costs,
            A_eq=matrix,
            b_eq=-kinks.pull / norm,
            bounds=np.column_stack([low, high]),
            method="highs-ds",
            options=_HIGHS,
        )
        return np.clip(-result.eqlin.marginals * width, lower, upper) if result.success else None
