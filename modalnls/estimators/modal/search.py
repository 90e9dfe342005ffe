"""Finding the fit from nothing, and the rows that take part in it. Rejection must be earned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import median
from modalnls.core.losses import Modal, Squared
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import solve
from modalnls.estimators.base import Start
from modalnls.estimators.descent import search_rows
from modalnls.estimators.modal.anchor import (
    LOOSE,
    ROUGHLY,
    TIGHT,
    Anchor,
    Errors,
    evidence,
    studentize,
)
from modalnls.estimators.modal.bandwidth import NARROWEST
from modalnls.estimators.modal.spread_choice import power_price
from modalnls.estimators.scale import OUTLIER_CUTOFF
from modalnls.estimators.screen import Suspects, screen
from modalnls.estimators.start import robust_start, rough_start

# A tight fit to part of the rows must beat the loose one by this much log-likelihood.
_EARNED = 1.5
# It is the same fit if it has this share of the scale, and lies this many scales away on average.
_SAME_SCALE, _SAME_FIT = 0.85, 0.4
# Holding out no more than this share of the rows needs no second opinion.
_FEW_ROWS = 0.03
# Rows that return with this many times the others' errors had no say in the curve's shape.
_WORSE = 1.5
# Such a curve has rejected nothing, so it stands unless another is better by this log-likelihood.
_CLEARLY = 5.0
# A suspect row returns within this many standard deviations of its prediction error.
_RETURN_CUTOFF = 4.0
# It may confirm the fit, but not move it by more than this many standard errors.
_LARGEST_MOVE = 2.0
# A prediction variance this large, in error variances, means that no other row informs the fit.
_UNINFORMED = 1e5
_MOST_ROUNDS = 12
# A fit to this many times the search's rows saves several passes over all of them.
_STEP_UP, _FEWEST_FOR_GRAM = 6, 10


@dataclass(frozen=True, eq=False)
class Search:
    """The rows of a problem, of which the `suspects` lie far out in X."""

    problem: Problem
    start: Start
    suspects: Suspects

    @classmethod
    def of(cls, problem: Problem, start: Start, parameters: int) -> "Search":
        """Screen the columns, unless that was done or the start is exact."""
        suspects = start.suspects or Suspects(np.zeros(len(problem), dtype=bool), [])
        if start.suspects is None and start.exact is None:
            suspects = screen(problem, parameters, search_rows(parameters), start.factor_levels)
        return cls(problem, start, suspects)

    def run(
        self, free: Indices, with_spread: Callable[[Anchor], Anchor]
    ) -> tuple["Search", Mask, Anchor]:
        """Return the search with its remaining suspects, the rows that take part, and their fit."""
        problem, start, trusted = self.problem, self.start, ~self.suspects.rows
        if start.exact is not None:
            return self, trusted, Anchor.at(problem, start.exact, free)
        screened = problem.subset(trusted)
        inner = screened.thinned(search_rows(len(free)))
        base = rough_start(inner, start.guesses(inner, free), free)
        # Under one scale, a search would favour the rows with the least spread and fit them alone.
        loose = with_spread(Anchor.at(inner, base, free, None, LOOSE)).settled(ROUGHLY)
        beta = robust_start(loose.problem, base if loose.spread is None else loose.beta, free)
        tight, anchor = Anchor.at(loose.problem, beta, free, loose.spread, TIGHT), loose
        if not _is_alike(tight, loose):
            tight = tight.settled(ROUGHLY)
            anchor = tight if _advantage(tight, loose) > _EARNED else loose
        if len(problem) > 2 * _STEP_UP * len(inner):
            anchor = _stepped_up(anchor.on(screened.thinned(_STEP_UP * len(inner))))
        kept, anchor = self.gather(trusted, anchor)
        many = (~kept).mean() > _FEW_ROWS
        if len(problem) <= search_rows(len(free)) and (many or self._misses(kept, anchor)):
            # The suspects may only be the far end of a curve, or of its spread.
            base = rough_start(problem, [anchor.beta, *start.guesses(problem, free)], free)
            whole = with_spread(Anchor.at(problem, base, free, None, LOOSE)).settled(ROUGHLY)
            needed = _EARNED if many else -_CLEARLY
            if not _advantage(anchor.settled(ROUGHLY), whole, kept) > needed:
                nobody = np.zeros_like(kept)
                return replace(self, suspects=Suspects(nobody, [])), ~nobody, whole
        return self, kept, anchor

    def _misses(self, kept: Mask, anchor: Anchor) -> bool:
        """Say whether the suspects came back to a curve that fits them badly."""
        returned = self.suspects.rows[kept]
        if not self.problem.g.has_local_optima or returned.mean() <= _FEW_ROWS:
            return False
        sizes = np.abs(anchor.problem.around(anchor.fitted))
        return median(sizes[returned]) > _WORSE * median(sizes[~returned])

    def gather(self, kept: Mask, anchor: Anchor) -> tuple[Mask, Anchor]:
        """Bring rows back in rounds, so that the fit can work its way out along a long tail."""
        for _ in range(_MOST_ROUNDS * (self.start.exact is None)):
            whole = _with_levels(anchor.on(self.problem), kept, self.start.factor_levels)
            welcome, whole = self._readmit(whole, kept)
            grew, kept, anchor = (welcome & ~kept).any(), welcome, whole.subset(welcome)
            if not grew or kept.all():
                break
            anchor = anchor.settled(ROUGHLY)
        return kept, anchor

    def _readmit(self, anchor: Anchor, kept: Mask) -> tuple[Mask, Anchor]:
        """Return the rows that the fit explains, and a start that will not reject them."""
        residuals, weight = _residuals_and_weights(anchor, kept)
        variance = _prediction_variance(anchor, weight, np.abs(residuals) > _LARGEST_MOVE)
        # The scale is itself uncertain, so these are t-values; Wallace's formula makes them normal.
        df = max(weight.sum() - len(anchor.free), 1.0)
        squares = np.minimum(studentize(residuals, weight, variance).residuals ** 2, 1e100)
        errors = np.sqrt(df * np.log1p(squares / df))
        explained = is_welcome(errors, variance, weight)
        welcome = ~self.suspects.rows | explained
        for clump in self.suspects.clumps:
            # A clump is judged as a whole, or its nearest rows would draw the fit to the rest.
            welcome[clump] &= np.median(errors[clump]) <= _LARGEST_MOVE
        # The loss ignores a distant row, even if only the fit's uncertainty puts it there.
        ignored = welcome & explained & (errors < 3) & (np.abs(residuals) > _RETURN_CUTOFF)
        return welcome, _pulled(anchor, weight, ignored)


def is_welcome(errors: Floats, variance: Floats, weight: Floats) -> Mask:
    """Mark the rows whose studentized errors are ordinary, and would hardly move the fit."""
    harmless = errors**2 * variance / (1 + (1 - weight) * variance) < _LARGEST_MOVE**2
    return harmless & (np.abs(errors) < _RETURN_CUTOFF)


def _stepped_up(anchor: Anchor) -> Anchor:
    """Fit a larger subsample. Its Gram matrix serves all rows unless a column rests on a few."""
    anchor = anchor.settled(ROUGHLY)
    weight = _residuals_and_weights(anchor, np.ones(len(anchor.problem), dtype=bool))[1]
    squares = anchor.problem.jacobian(anchor.beta, anchor.free) ** 2
    rows = (weight @ squares) ** 2 / (weight @ squares**2)
    return anchor if (rows > _FEWEST_FOR_GRAM).all() else replace(anchor, solution=None)


def _is_alike(tight: Anchor, loose: Anchor) -> bool:
    moves = np.abs(tight.fitted - loose.fitted) * loose.problem.precision / loose.scale
    return tight.scale > _SAME_SCALE * loose.scale and np.minimum(moves, 10).mean() < _SAME_FIT


def _advantage(tight: Anchor, loose: Anchor, rows: Mask | None = None) -> float:
    """Return the log-likelihood ratio on the tight fit's rows, which are `rows` of the other's."""
    counts, errors = loose.counts, tight.errors
    if rows is not None:
        # Rows far out in X can make the wrong fit look best, so they have no vote.
        counts, errors = counts * rows, Errors(np.full(len(rows), np.inf), np.ones(len(rows)))
        errors.z[rows], errors.deviations[rows] = tight.errors
    spreads = (loose.spread is not None) - (tight.spread is not None)
    ratio = evidence(errors, loose.errors, counts, len(tight.free))
    return ratio + spreads * power_price(len(counts)) / 2


def _with_levels(anchor: Anchor, kept: Mask, levels: Sequence[Indices]) -> Anchor:
    """Pass the fit through the median row of each mostly rejected level that has a parameter."""
    if not levels:
        return anchor
    residuals, weight = _residuals_and_weights(anchor, kept)
    rejected, middles = np.abs(residuals) > OUTLIER_CUTOFF, np.zeros_like(kept)
    for level in levels:
        if 2 * rejected[rows := level[kept[level]]].sum() > len(rows):
            weight[rows] = 0.0
            middles[rows[np.argsort(residuals[rows])[len(rows) // 2]]] = True
    alone = _prediction_variance(replace(anchor, solution=None), weight, middles) > _UNINFORMED
    return _pulled(anchor, weight, alone)


def _residuals_and_weights(anchor: Anchor, kept: Mask) -> tuple[Floats, Floats]:
    residuals = anchor.problem.around(anchor.fitted) / anchor.scale
    return residuals, Modal(NARROWEST).at(residuals).weight * kept


def _prediction_variance(anchor: Anchor, weight: Floats, where: Mask) -> Floats:
    problem, free, variance = anchor.problem, anchor.free, np.zeros(len(weight))
    if where.any():
        workspace = anchor.solution and anchor.solution.workspace
        unit = workspace.recall(free) if workspace else None
        information = weight @ problem.precision**2
        gram = problem.gram(anchor.beta, free, weight) if unit is None else unit * information
        variance[where] = problem.subset(where).prediction_variance(anchor.beta, free, gram)
    return variance


def _pulled(anchor: Anchor, weight: Floats, rows: Mask) -> Anchor:
    """Refit by weighted least squares, with these `rows` at full weight."""
    if not rows.any():
        return anchor
    objective = Objective(anchor.problem.weighted(np.where(rows, 1.0, weight)), Squared())
    beta = solve(objective, anchor.beta, anchor.free, tolerance=0.3, max_iterations=30).beta
    # The last Gram matrix had no weight on these rows, so it must not be used again.
    return replace(anchor, beta=beta, solution=None).on(anchor.problem)
