"""The one discrete choice: whether rows that a gap separates from the rest are set aside.

The system is solved on all rows, from least absolute error. The reweighted S-estimate may reject a
group of rows that this fit hides. The system is then solved without them, and that fit is taken if
a gap separates the group from the other rows, and it fits those others far better.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.losses import SmoothAbsolute
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import Solution, solve
from modalnls.estimators.base import PILOT, ROUGH, Start
from modalnls.estimators.descent import FAINT, subsample
from modalnls.estimators.modal.covariates import Covariates
from modalnls.estimators.modal.system import ModalFit, first_fit, solve_system
from modalnls.estimators.scale import EDGE, HUGE, OUTLIER_CUTOFF, mad_scale, truncated_deviation
from modalnls.estimators.start import absolute_start, least_absolute, s_estimate

# A gap is so many of the group's standard deviations, in logarithms: to be tried, and to count.
_TRIED, _GAP = 3.0, 4.0
# A lone row's logarithm is taken to have this standard deviation.
_LONE_ROW = 0.25
# A prediction's own error widens the edge by at most this factor.
_WIDEST = 3.0
# The other rows must prefer the rival at this level. It is also the share of them beyond X's edge.
_LEVEL = 0.01
# Few rows can fit closely by chance, so their variance is pooled with so many of the other fit's.
_POOLED_ROWS = 2
# A larger group that lies apart in X is a part of the design.
_MOST_APART = 1 / 3
# Below this, a tenth of the rows share a response, which is then a part of its distribution.
_UNTIED = 0.975


def robust_fit(problem: Problem, start: Start, free: Indices, rule: str) -> ModalFit:
    """Return the system's solution to the pilot's tolerance, with the rows that take part in it."""
    covariates = Covariates(problem, start)
    problem = problem.weighted(covariates.leverage_weights(problem, free))
    few = subsample(problem, len(free))
    base = absolute_start(few, start, free)
    # The starts ignore any instruments, so a row far out in an endogenous column could move them.
    endogenous = problem.rows.instruments.endogenous if problem.rows.instruments else free[:0]
    columns = np.append(covariates.in_model(problem, free), endogenous)
    rival, central = s_estimate(base, free, columns)
    scale = mad_scale(few, few.around(rival.fitted), free, central)
    rival, scale = _reweighted(rival, scale, few, free, central)
    if few is not problem:
        # The subsample has only proposed the two starts.
        base = least_absolute(problem, base.beta, free, 2)
        rival = least_absolute(base.problem, rival.beta, free[:0], 2)
    whole = solve_system(first_fit(base, free, covariates, rule), PILOT)
    df = max(len(problem) / 2 - len(free) - problem.g.absorbed_df / 2, 0)
    rival, scale = _reweighted(rival, _pooled(scale, whole.scale, df), problem, free)
    # The rival has no spread of its own yet, so it is tried with a constant one and the other's.
    aside = np.logical_or(
        _hidden_group(whole, rival.fitted, scale / problem.precision, _TRIED),
        _hidden_group(whole, rival.fitted, scale / whole.problem.precision, _TRIED),
    )
    # The rival is solved only if its start already suits the other rows better.
    if not (
        aside.any()
        and _gain(rival.fitted, whole, whole.problem.precision / whole.scale, ~aside) > 0
    ):
        return whole
    return _preferred(solve_system(first_fit(rival, free, covariates, rule, ~aside), PILOT), whole)


def _edge(df: float) -> float:
    """Widen the edge to Student's quantile, for a scale with so many degrees of freedom."""
    return float(special.stdtrit(max(df, 1), special.ndtr(EDGE)))


def _reweighted(
    fit: Solution, scale: float, problem: Problem, free: Indices, rows: Mask | bool = True
) -> tuple[Solution, float]:
    """Refit to those of `rows` within the edge. Second comes a new row's standard deviation."""
    sizes, size = np.abs(problem.around(fit.fitted)) / scale, len(free) + problem.g.absorbed_df
    inner = rows & (sizes < _edge((rows & (sizes < EDGE)).sum() - size))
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


def _hidden_group(whole: ModalFit, fitted: Floats, deviations: Floats, gap: float) -> Mask:
    """Mark the rows beyond a gap that these values reject, and the fit to all rows half hides."""
    rows = whole.problem.rows
    z = np.fmin(np.abs(rows.y - fitted) / deviations, HUGE) + 1e-9
    rejected = z > OUTLIER_CUTOFF
    # A row is far out in X, in the direction that matters, as far as the two fits differ there.
    moves = np.fmin(np.abs(whole.fitted - fitted) * rows.root_weights / whole.scale, HUGE) + 1e-9
    moves /= np.quantile(moves[z <= max(z.min(), EDGE)], 1 - _LEVEL, method="lower")
    aside = _beyond_gap(moves, rejected & (np.abs(rows.y - whole.fitted) < deviations * z / 2), gap)
    aside &= aside.mean() < _MOST_APART
    hidden = (np.abs(whole.residuals) < whole.scale * z / 2) & (rows.untied > _UNTIED)
    aside |= hidden & _beyond_gap(z / EDGE, hidden & rejected, gap)
    return np.asarray(aside & (aside.mean() < 0.5))


def _beyond_gap(sizes: Floats, group: Mask, gap: float) -> Mask:
    """Mark the rows past a third of the group's mean log size, if that is `gap` deviations from 0.

    The group's own rows that fall short of that cut are strays, and do not count.
    """
    if not (logs := np.log(sizes[group])).sum() > 0:
        return np.zeros(len(sizes), dtype=bool)
    cut = logs.mean() / 3
    logs = logs[logs > cut]
    deviation = np.sqrt((len(logs) * logs.var() + _LONE_ROW**2) / max(len(logs) - 1, 1))
    return np.asarray((sizes > np.exp(cut)) & (logs.mean() > gap * deviation))


def _pooled(own: float, other: float, df: float) -> float:
    """Pool a standard deviation that has `df` degrees of freedom with the other fit's."""
    return float(np.sqrt((df * own**2 + _POOLED_ROWS * other**2) / (df + _POOLED_ROWS)))


def _gain(fitted: Floats, whole: ModalFit, precision: Floats, kept: Mask) -> float:
    """Return the fall in the kept rows' truncated squares, from `whole` to these values."""
    rows = whole.problem.rows
    squares = np.fmin(np.abs(rows.y - [whole.fitted, fitted]) * precision, OUTLIER_CUTOFF) ** 2
    return float((squares[0] - squares[1]) @ (kept * rows.effective))


def _preferred(rival: ModalFit, whole: ModalFit) -> ModalFit:
    """Take the rival if a gap still separates most of the group, and its own rows prefer it."""
    kept = rival.kept
    df = max(kept.sum() - len(rival.free) - rival.problem.g.absorbed_df, 0)
    aside = _hidden_group(
        whole, rival.fitted, rival.scale * _edge(df) / EDGE / rival.problem.precision, _GAP
    )
    # A row keeps half of its other variance, or a noisy group's quietest rows would decide.
    precision = np.minimum(rival.problem.precision, 2**0.5 * whole.problem.precision)
    gain = _gain(rival.fitted, whole, precision / _pooled(rival.scale, whole.scale, df), kept)
    chance = special.chdtrc(min(len(rival.free), (~kept).sum()) + 1, gain)
    if not (chance < _LEVEL and 2 * aside.sum() > (~kept).sum()):
        return whole
    # A row that the rival could have predicted comes back, such as a good one far out in X.
    edges = EDGE * rival.scale * np.fmin(np.sqrt(1 + rival.prediction_variance()), _WIDEST)
    rival = replace(rival, kept=~aside | (np.abs(rival.residuals) < edges))
    return solve_system(rival.solved(rival.beta, rival.free, tolerance=ROUGH), PILOT)
