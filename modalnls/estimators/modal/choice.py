"""The one discrete choice: whether rows that a gap separates from the rest are set aside.

The system is solved on all rows, from least absolute error. That fit stands unless it hides a group
of rows that the reweighted S-estimate rejects, a gap separates that group from the other rows, and
the system fits those others far better without it.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import median, order_statistic
from modalnls.core.losses import SmoothAbsolute
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import Solution, solve
from modalnls.estimators.base import PILOT, ROUGH, Start
from modalnls.estimators.descent import subsample
from modalnls.estimators.modal.covariates import DECILE, Covariates
from modalnls.estimators.modal.system import ModalFit, first_fit, solve_system
from modalnls.estimators.scale import EDGE, HUGE, OUTLIER_CUTOFF, mad_scale, truncated_deviation
from modalnls.estimators.start import FAINT, absolute_start, least_absolute, s_estimate

# In residuals, a gap is this many times as wide as the group beyond it; in X, as wide.
_RESIDUAL_GAP = 1.4
# A prediction's own error widens the edge by at most this factor.
_WIDEST = 3.0
# The other rows must prefer the rival at this level. It is also the share of them beyond X's edge.
_LEVEL = 0.01
# Few rows can fit closely by chance, so their variance is pooled with so many of the other fit's.
_PRIOR_ROWS = 2
# A larger group that lies apart in X is a part of the design.
_MOST_APART = 0.4


def robust_fit(problem: Problem, start: Start, free: Indices, rule: str) -> ModalFit:
    """Return a rough solution of the system, with the rows that take part in it."""
    covariates = Covariates(problem, start)
    problem = problem.weighted(covariates.leverage_weights(problem, free))
    few = subsample(problem, len(free))
    base = absolute_start(few, start, free)
    rival, central = s_estimate(base, free, covariates.in_model(problem, free))
    scale = mad_scale(few, few.around(rival.fitted), free, central)
    rival, scale = _reweighted(rival, scale, few, free, central)
    if few is not problem:
        # The subsample has only proposed the two starts.
        base = least_absolute(problem, base.beta, free, 2)
        rival = least_absolute(base.problem, rival.beta, free[:0], 2)
    whole = solve_system(first_fit(base, free, covariates, rule), ROUGH)
    df = max(len(problem) / 2 - len(free) - problem.g.absorbed_df / 2, 0)
    rival, scale = _reweighted(rival, _pooled(scale, whole.scale, df), problem, free)
    aside = _hidden_group(whole, rival, scale)
    # The rival is solved only if its start already suits the other rows better.
    if not (
        aside.any()
        and _gain(rival.fitted, whole, whole.scale / whole.problem.precision, ~aside) > 0
    ):
        return whole
    found = solve_system(first_fit(rival, free, covariates, rule, ~aside), PILOT)
    return _preferred(found, solve_system(whole, PILOT))


def _reweighted(
    fit: Solution, scale: float, problem: Problem, free: Indices, rows: Mask | bool = True
) -> tuple[Solution, float]:
    """Refit to those of `rows` within the edge. Second comes a new row's standard deviation."""
    sizes, size = np.abs(problem.around(fit.fitted)) / scale, len(free) + problem.g.absorbed_df
    # The scale has few degrees of freedom, so the edge is Student's.
    df = max((rows & (sizes < EDGE)).sum() - size, 1)
    inner = rows & (sizes < special.stdtrit(df, special.ndtr(EDGE)))
    weighted = fit.problem.with_spread(None, problem.multiplier * np.where(inner, 1.0, FAINT))
    fit = solve(
        Objective(weighted, SmoothAbsolute(2 * scale)),
        fit.beta,
        free,
        tolerance=0.5,
        max_iterations=2,
    )
    counts = problem.rows.untied[inner]
    deviation = np.sqrt(problem.around(fit.fitted)[inner] ** 2 @ counts / (counts.sum() + 1e-9))
    deviation *= inner.sum() / max(inner.sum() - size, 1) / truncated_deviation(EDGE)
    return fit, max(deviation, problem.rows.resolution)


def _hidden_group(whole: ModalFit, rival: Solution, scale: float) -> Mask:
    """Mark the rows beyond a gap that the rival rejects, and the fit to all rows half hides."""
    problem = rival.problem
    z = np.fmin(np.abs(problem.around(rival.fitted)) / scale, HUGE)
    own, rejected = np.abs(problem.around(whole.fitted)), z > OUTLIER_CUTOFF
    # A row is far out in X, in the direction that matters, as far as the two fits differ there.
    moves = np.fmin(np.abs(whole.fitted - rival.fitted) * problem.precision / scale, HUGE) + 1e-9
    moves /= order_statistic(
        inner := moves[z <= max(z.min(), EDGE)], int((1 - _LEVEL) * (len(inner) - 1))
    )
    aside = _beyond_gap(moves, rejected & (own / scale < z / 2), 1.0)
    aside &= aside.mean() < _MOST_APART
    hidden = own / whole.scale < z / 2
    for sizes in (z, z * whole.problem.precision / problem.precision):
        aside |= hidden & _beyond_gap(sizes / EDGE, hidden & rejected, _RESIDUAL_GAP)
    # Rows that both fits reject go with them, if the gap is before those too.
    aside |= (aside & (apart := _beyond_gap(z / EDGE, rejected, _RESIDUAL_GAP))).any() & apart
    return np.asarray(aside & (aside.mean() < 0.5))


def _beyond_gap(sizes: Floats, group: Mask, ratio: float) -> Mask:
    """Mark the rows past the gap, if any, between the size 1 and the sizes of a group.

    In logarithms, the gap runs to the group's lower decile, and must be `ratio` times the distance
    between its deciles. A small group needs a margin. Among four or more, the least size does not
    count if it is under half their median.
    """
    if not group.any():
        return group
    logs = np.sort(np.log(sizes[group]))
    stray = len(logs) >= 4 and logs[0] < median(logs) - np.log(2)
    low, high = np.quantile(logs[int(stray) :], [DECILE, 1 - DECILE])
    return np.asarray(
        (sizes > np.exp(low / 3)) & (low - 0.5 / len(logs) ** 0.5 > ratio * (high - low))
    )


def _pooled(own: float, other: float, df: float) -> float:
    """Pool a standard deviation that has `df` degrees of freedom with the other fit's."""
    return float(np.sqrt((df * own**2 + _PRIOR_ROWS * other**2) / (df + _PRIOR_ROWS)))


def _gain(fitted: Floats, whole: ModalFit, deviations: Floats, kept: Mask) -> float:
    """Return the fall in the kept rows' truncated squares, from `whole` to these values."""
    rows = whole.problem.rows
    squares = np.fmin(np.abs(rows.y - [whole.fitted, fitted]) / deviations, OUTLIER_CUTOFF) ** 2
    return float((squares[0] - squares[1]) @ (kept * rows.effective))


def _preferred(rival: ModalFit, whole: ModalFit) -> ModalFit:
    """Take the rival if it still rejects the group, and its own rows clearly prefer it."""
    kept, z = rival.kept, np.abs(rival.residuals) / rival.scale
    df = max(kept.sum() - len(rival.free) - rival.problem.g.absorbed_df, 0)
    # A row keeps half of its other variance, or a noisy group's quietest rows would decide.
    precision = np.minimum(rival.problem.precision, 2**0.5 * whole.problem.precision)
    statistic = _gain(rival.fitted, whole, _pooled(rival.scale, whole.scale, df) / precision, kept)
    clear = statistic > special.chdtri(min(len(rival.free), (~kept).sum()) + 1, _LEVEL)
    if not (clear and median(z[~kept]) > OUTLIER_CUTOFF):
        return whole
    # A row that the rival could have predicted comes back, such as a good one far out in X.
    kept = kept | (z < EDGE * np.fmin(np.sqrt(1 + rival.prediction_variance()), _WIDEST))
    return replace(rival, kept=kept).solved(rival.beta, rival.free, tolerance=ROUGH)
