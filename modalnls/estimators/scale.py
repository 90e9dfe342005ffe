"""Robust estimates of the residuals' standard deviation."""

import numpy as np

from modalnls._typing import Floats
from modalnls.core.algebra import median
from modalnls.core.rows import Rows

#: At this bandwidth, in scales, the modal loss is an S-estimator with 50% breakdown.
S_BANDWIDTH = 3**-0.5
#: Rows further than this many scales from the fit are outliers.
OUTLIER_CUTOFF = 3.5
MAD_TO_SD = 1.4826

# The share of a row that counts towards the scale falls from 0.97 at 3 scales to 0.02 at 4.7.
_FADE = 4.2
# Below this many degrees of freedom, discounting rows feeds on itself and the scale collapses.
_FADE_MINIMUM_DF = 15
# A fit near least squares shrinks its residuals as if each parameter had fitted this much of a
# row exactly; an S-estimate, half of one.
_ALLOWANCE = 0.25
# A mass point is left out of the scale unless the other rows are so few that they are outliers.
_LEAST_APART = 0.25


def m_scale(rows: Rows, residuals: Floats, parameters: int, tolerance: float = 0.02) -> float:
    """The 50% breakdown M-scale, which solves mean(1 - w) = (1 - parameters / n) / 2."""
    sizes = residual_sizes(rows, residuals)
    return _solve(sizes, 0.5 * parameters, MAD_TO_SD * median(sizes), rows, False, tolerance)


def robust_scale(
    rows: Rows,
    residuals: Floats,
    parameters: int,
    start: float | None = None,
    tolerance: float = 1e-9,
) -> float:
    """The M-scale of the rows that are not outliers, which would inflate it threefold at 40%."""
    sizes = residual_sizes(rows, residuals)
    start = start or MAD_TO_SD * median(sizes)
    fade = len(sizes) - parameters >= _FADE_MINIMUM_DF
    return _solve(sizes, _ALLOWANCE * parameters, start, rows, fade, tolerance)


def inlier_share(squares: Floats) -> Floats:
    """How far each row counts as no outlier, given its squared residual in scales.

    It is smooth, so that iterations on it have one limit wherever they start.
    """
    relative = np.minimum(squares * _FADE**-2, 4.0)
    cubed = relative * relative * relative
    return np.exp(-cubed * cubed)


def residual_sizes(rows: Rows, residuals: Floats) -> Floats:
    """Return |r| for the rows that say something about the scale."""
    if rows.mass_point is not None:
        apart = rows.y != rows.mass_point
        residuals = residuals[apart] if apart.sum() > _LEAST_APART * len(apart) else residuals
    return np.minimum(np.abs(residuals), 1e100 * rows.resolution)


def _solve(
    sizes: Floats, allowance: float, scale: float, rows: Rows, fade: bool, tolerance: float
) -> float:
    """Newton's method on the log of the scale, with steps kept short."""
    floor, allowance = rows.resolution, min(allowance, (len(sizes) - 1) / 2)
    scale, limit, previous = max(scale, floor), 1.0, 0.0
    for _ in range(200):
        squares = np.minimum((sizes * (1 / scale)) ** 2, 400.0)
        weight = np.exp(squares * (-0.5 / S_BANDWIDTH**2))
        if fade:
            share = inlier_share(squares)
            weight *= share
            # However the rest are spread, half the rows are never outliers.
            count = max(share.sum(), len(sizes) / 2)
        else:
            count = len(sizes)
        excess = count / 2 - weight.sum() + allowance
        slope = weight @ squares / S_BANDWIDTH**2
        step = excess / max(slope, 1e-3)
        if step * previous < 0 and abs(step) > 0.5 * abs(previous):
            limit = abs(previous) / 2
        previous = step = min(max(step, -limit), limit)
        scale *= float(np.exp(step))
        if scale <= floor:
            return floor
        if abs(step) < tolerance:
            break
    return scale
