"""The modal fit at the narrowest bandwidth, its scale and spread, and how such fits compare."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import finite
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.rows import MANY_ROWS
from modalnls.core.solver import Solution, solve
from modalnls.estimators.modal.bandwidth import NARROWEST
from modalnls.estimators.modal.spread import Spread
from modalnls.estimators.scale import OUTLIER_CUTOFF, informative, mad_scale, robust_scale

#: The multiples of the MAD from which a tight and a loose scale are sought, and how exactly a
#: search needs them.
TIGHT, LOOSE, ROUGHLY = 0.5, 3.0, 0.1
# Beyond this prediction variance, in error variances, a linear forecast of g means nothing.
_LARGEST_VARIANCE = 50.0
# An outlier is taken as uniform over this many standard deviations of the looser fit.
_OUTLIER_RANGE = 6.0
# In a small sample, some half of the rows always lies close to a curve. Under normal errors the
# gain from that seldom passes this many times parameters * rows rejected / degrees of freedom left.
_OVERFIT = 2.0
_MOST_ROUNDS = 60


class Studentized(NamedTuple):
    """Each row's leave-one-out error over `inflation`, which gives it its error's variance.

    `df` is 1 less the row's leverage, or 0 if the row says nothing about the scale.
    """

    residuals: Floats
    inflation: Floats | float
    df: Floats


def studentize(residuals: Floats, weight: Floats, variance: Floats | float) -> Studentized:
    """Allow for the prediction `variance` of each row, whether it is fitted or rejected."""
    left = np.maximum(1 - weight * variance, 1e-6)
    total = left + np.minimum(variance, _LARGEST_VARIANCE)
    return Studentized(residuals / np.sqrt(left * total), np.sqrt(total / left), left)


@dataclass(frozen=True, eq=False)
class Anchor:
    """A fit of the parameters at `free`. `problem` has the `spread` of a recent fit."""

    problem: Problem
    free: Indices
    beta: Floats
    fitted: Floats
    scale: float
    spread: Spread | None = None
    solution: Solution | None = None
    #: An anchor whose studentized residuals serve as long as the fit and the rows are the same.
    earlier: "Anchor | None" = None

    @classmethod
    def at(
        cls,
        problem: Problem,
        beta: Floats,
        free: Indices,
        spread: Spread | None = None,
        multiple: float = 1.0,
    ) -> "Anchor":
        """Start from `beta`, with the scale that lies nearest to a `multiple` of the MAD."""
        anchor = cls(problem, free, beta, problem.fitted(beta), 1.0).with_spread(spread)
        residuals = anchor.problem.around(anchor.fitted)
        start = multiple * mad_scale(problem.rows, residuals, len(free))
        return replace(anchor, scale=robust_scale(problem.rows, residuals, len(free), start, 0.05))

    def on(self, problem: Problem) -> "Anchor":
        """Take this fit and its spread to other rows."""
        return replace(self, problem=problem, fitted=problem.fitted(self.beta)).with_spread(
            self.spread
        )

    def subset(self, kept: Mask) -> "Anchor":
        """Keep these rows."""
        return replace(self, problem=self.problem.subset(kept), fitted=self.fitted[kept])

    def with_spread(self, spread: Spread | None, scale: float | None = None) -> "Anchor":
        """Give each row its spread at this fit."""
        problem = self.problem.with_spread(
            None if spread is None else spread.on(self.problem.rows, self.fitted)
        )
        return Anchor(
            problem, self.free, self.beta, self.fitted, scale or self.scale, spread, self.solution
        )

    @cached_property
    def studentized(self) -> Studentized:
        """The residuals, times the precision."""
        problem, n, k, earlier = self.problem, len(self.problem), len(self.free), self.earlier
        if earlier is not None and earlier.problem is problem and earlier.fitted is self.fitted:
            return earlier.studentized
        residuals, variance = problem.around(self.fitted), np.asarray(k / n)
        weight = Modal(NARROWEST * self.scale).at(residuals).weight
        weight = weight if problem.rows.counts is None else weight * problem.rows.counts
        if n <= max(MANY_ROWS, 50 * k):
            variance = problem.own_variance(self.beta, self.free, weight)
        found, df = studentize(residuals, weight, variance), np.zeros(n)
        chosen = informative(problem.rows)
        df[chosen] = found.df[chosen]
        return Studentized(
            *found[:2], df if problem.rows.counts is None else df * problem.rows.effective
        )

    @property
    def undivided(self) -> Floats:
        """The studentized residuals, not divided by the spread."""
        spread = self.problem.spread
        return np.asarray(self.studentized.residuals * (1.0 if spread is None else spread))

    def settled(self, tolerance: float) -> "Anchor":
        """Alternate the fit with its scale and spread, to a limit that is free of the way there.

        Under strong skew a group's fit can sink, narrow its own spread, and so sink further. The
        spread is therefore frozen as soon as its changes stop shrinking.
        """
        anchor, moved, precision, changes = self, 1.0, np.inf, [np.inf, np.inf]
        for iteration in range(_MOST_ROUNDS):
            before, accuracy = anchor, 0.1 * max(tolerance, 0.01 * min(moved, 1.0))
            rows, (residuals, _, df), change = anchor.problem.rows, anchor.studentized, 0.0
            if anchor.spread is not None and not changes[-1] > 0.7 * changes[-3:][0]:
                raw = anchor.spread.raw_of(rows, anchor.fitted)
                found = anchor.spread.estimated(raw, anchor.undivided, df, anchor.scale, accuracy)
                anchor = anchor.with_spread(found[0], max(found[1], rows.resolution))
                change = float(
                    np.abs(np.log(anchor.problem.precision / before.problem.precision)).mean()
                )
                changes.append(change if iteration else np.inf)
            else:
                scale = robust_scale(rows, residuals, len(self.free), anchor.scale, accuracy, df)
                anchor = replace(anchor, scale=scale)
            moved = abs(np.log(anchor.scale / before.scale)) + change if iteration else 1.0
            if moved < tolerance and precision <= tolerance:
                return replace(anchor, earlier=before)
            # An error of e standard errors in the fit moves the scale by less than e / sqrt(n).
            precision = max(tolerance, 0.01 * min(moved, 1.0))
            solution = solve(
                Objective(anchor.problem, Modal(NARROWEST * anchor.scale)),
                anchor.beta,
                self.free,
                tolerance=0.3 * min(precision, 0.03) * len(rows) ** 0.5,
                max_iterations=100,
                warm=anchor.solution is not None,
                after=anchor.solution,
            )
            anchor = Anchor(
                anchor.problem,
                self.free,
                solution.beta,
                solution.fitted,
                anchor.scale,
                anchor.spread,
                solution,
            )
        return anchor

    @property
    def counts(self) -> Floats:
        """How much each row counts, or 0 if its residual says nothing about the errors."""
        effective = self.problem.rows.effective
        return np.where(self.studentized.df > 0.01 * effective, effective, 0.0)

    @property
    def errors(self) -> "Errors":
        """The leave-one-out errors."""
        residuals, inflation, _ = self.studentized
        return Errors(residuals / self.scale, self.scale * inflation / self.problem.precision)


class Errors(NamedTuple):
    """An account of each row's error: its z-score, and its standard deviation."""

    z: Floats
    deviations: Floats

    def log_likelihood(self, looser: Floats, counts: Floats) -> float:
        """Take each row as normal, or else an outlier at the scale `looser`, at the best odds."""
        odds = np.exp(-0.5 * np.minimum(self.z**2, 1e3)) * (looser / self.deviations)
        odds, share = finite(odds * (_OUTLIER_RANGE / np.sqrt(2 * np.pi))), 0.1
        parts = counts / counts.sum()
        for _ in range(6):
            share = max(float(parts.dot(1.0 / (1.0 + (1 / share - 1) * odds))), 0.01)
        return float(counts @ np.log(share + (1 - share) * odds))

    def overfit(self, parameters: int) -> float:
        """What the likelihood gains by chance when a fit may choose the rows that it rejects."""
        rejected = int((np.abs(self.z) > OUTLIER_CUTOFF).sum())
        return _OVERFIT * parameters * rejected / max(len(self.z) - rejected - parameters, 1)


def evidence(first: Errors, second: Errors, counts: Floats, parameters: int) -> float:
    """Return the log-likelihood ratio of two accounts, each charged for the rows it rejects."""
    looser = np.maximum(first.deviations, second.deviations)
    scores = [e.log_likelihood(looser, counts) - e.overfit(parameters) for e in (first, second)]
    return scores[0] - scores[1]
