"""Which rows take part: bringing back those that the start wrongly left out or rejected."""

from collections.abc import Sequence

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.losses import Modal, SmoothAbsolute, Squared
from modalnls.estimation.sample import Sample
from modalnls.estimation.screen import Suspects
from modalnls.estimation.solver import LOOSE, solve

# Distances are in standard deviations of the prediction error, so that a good row is not blamed
# for the fit's own uncertainty far out in X.
_RETURN_CUTOFF = 4.0
_CLUMP_CUTOFF = 2.0
_PULL_CUTOFF = 3.0
# Beyond this variance ratio a linear forecast of g means nothing.
_MOST_REACH = 50.0
_REJECTED = 2.5
# Each factor has one reference level; more than a few lost levels without a parameter are not that.
_MOST_SHARED = 3


def prediction_errors(
    sample: Sample, kept: Mask, beta: Floats, scale: float, free: Indices
) -> tuple[Floats, Floats, Floats]:
    """Return the residuals in scales, the same allowing for the fit's variance, and the weights."""
    residuals = sample.residuals(beta) / scale
    weight = Modal(2.0).terms(residuals).weight * kept
    reach, doubtful = np.zeros(len(weight)), np.abs(residuals) > _CLUMP_CUTOFF
    if doubtful.any():
        reach[doubtful] = np.minimum(sample.reach(beta, free, weight, doubtful), _MOST_REACH)
    return residuals, residuals / np.sqrt(1 + (1 - weight) * reach), weight


def readmit(
    sample: Sample, kept: Mask, suspects: Suspects, beta: Floats, scale: float, free: Indices
) -> tuple[Mask, Floats]:
    """Return the rows that the fit explains, and a start from which they will not be rejected.

    A suspect row is judged alone, unless it is in a clump that is off the fit as a whole: the
    clump's nearest rows would otherwise draw the fit to the rest.
    """
    residuals, errors, weight = prediction_errors(sample, kept, beta, scale, free)
    welcome = ~suspects.rows | (np.abs(errors) < _RETURN_CUTOFF)
    for clump in suspects.clumps:
        if np.median(np.abs(errors[clump])) > _CLUMP_CUTOFF:
            welcome[clump] = False
    # The loss ignores a distant row, even if only the fit's uncertainty puts it there.
    stranded = welcome & (np.abs(errors) < _PULL_CUTOFF) & (np.abs(residuals) > _RETURN_CUTOFF)
    if stranded.any():
        weight[stranded] = 1.0
        pulled = sample.reweighted(np.sqrt(weight)).subset(weight > 1e-6)
        beta = solve(pulled, Squared(), beta, free, tolerance=0.3, max_iterations=10).beta
    return welcome, beta


def rescue_levels(
    sample: Sample, levels: Sequence[Indices], kept: Mask, beta: Floats, scale: float, free: Indices
) -> Floats:
    """Refit where most rows of a factor level are rejected, so that a rare effect is not lost."""
    if not levels:
        return beta
    rejected = np.abs(sample.residuals(beta)) > _REJECTED * scale
    lost = [
        rows for level in levels if 2 * rejected[rows := level[kept[level]]].sum() >= len(rows) > 0
    ]
    if not lost:
        return beta
    used = sample.subset(kept)
    informed = _rows_informing(used, beta, free)
    shared = []
    for rows in lost:
        level = sample.subset(rows)
        # A level's own parameter may have drifted anywhere, so it starts afresh.
        fresh = np.where(np.isin(np.arange(len(beta)), free[informed == 0]), 0.0, beta)
        inside = _rows_informing(level, fresh, free)
        own = free[(inside > 0) & (inside >= informed)]
        if len(own):
            beta = _refit_level(level, beta, scale, own)
        else:
            shared.append(rows)
    for rows in shared[:_MOST_SHARED]:
        beta = _refit_with_others(sample, rows, kept, beta, scale, free)
    return beta


def _rows_informing(sample: Sample, beta: Floats, free: Indices) -> Indices:
    return np.sum([(J != 0).sum(axis=0) for _, J in sample.jacobians(beta, free)], axis=0)


def _refit_level(level: Sample, beta: Floats, scale: float, own: Indices) -> Floats:
    """Move the parameters that no other row depends on to the level's median, if that is better."""
    loss, fresh = Modal(2 * scale), beta.copy()
    fresh[own] = 0.0
    fresh = solve(level, SmoothAbsolute(scale), fresh, own, tolerance=0.3, max_iterations=40).beta
    trial = solve(level, loss, fresh, own, tolerance=0.1, max_iterations=20)
    return trial.beta if trial.loss < loss.total(level.residuals(beta)) else beta


def _refit_with_others(
    sample: Sample, level: Indices, kept: Mask, beta: Floats, scale: float, free: Indices
) -> Floats:
    """Refit for a reference level, which has no parameter of its own.

    The new fit stands only if the other rows fit as well as before.
    """
    loss, residuals = Modal(2 * scale), sample.residuals(beta)
    others = kept & (np.abs(residuals) <= _REJECTED * scale)
    others[level] = False
    rows = others.copy()
    rows[level] = True
    trial = solve(
        sample.subset(rows), SmoothAbsolute(scale), beta, free, tolerance=LOOSE, max_iterations=60
    )
    moved = solve(
        sample.subset(kept), loss, trial.beta, free, tolerance=0.3, max_iterations=20
    ).beta
    rise = loss.terms(sample.residuals(moved)).rho - loss.terms(residuals).rho
    harmless = rise[others].sum() < (len(free) + 5) * scale**2
    return moved if rise[kept].sum() < 0 and harmless else beta
