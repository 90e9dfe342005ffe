"""Robust estimates of the residuals' standard deviation."""

import math

import numpy as np
from scipy import special

from modalnls._typing import Floats
from modalnls.core.algebra import order_statistic
from modalnls.core.rows import Rows, representative

#: At this bandwidth, in scales, the modal loss is an S-estimator with 50% breakdown.
S_BANDWIDTH = 3**-0.5
#: Rows further than this many scales from the fit are outliers.
OUTLIER_CUTOFF = 3.5
MAD_TO_SD = 1.4826

# With no outliers about, a residual of this many scales is as likely one as not. The odds on it
# double once they make up this share of the rows.
_EVEN_ODDS, _DOUBLING_SHARE = 3.3, 0.06
#: The share of outliers is estimated as if this many further rows were known to be good. In a small
#: sample, some half of the rows always lies close to a curve.
PRIOR_ROWS = 15
# The squares of standard normal values; their probabilities, also times them; and their odds.
_NORMAL_SQUARES = np.linspace(0.125, 5.875, 24) ** 2
_NORMAL_MOMENTS = np.exp(-0.5 * _NORMAL_SQUARES) * _NORMAL_SQUARES ** np.array([[0], [1]])
_NORMAL_ODDS = np.exp(0.5 * (_NORMAL_SQUARES - _EVEN_ODDS**2))
# A mass point is left out of the scale unless the other rows are so few that they are outliers.
_LEAST_APART = 0.25


def informative(rows: Rows) -> slice | np.ndarray:
    """Pick the rows that say something about the scale."""
    if rows.mass_point is not None:
        apart: np.ndarray = rows.y != rows.mass_point
        if apart.mean() > _LEAST_APART:
            return apart
    return slice(None)


def residual_sizes(rows: Rows, residuals: Floats) -> Floats:
    """Return |r| for the informative rows, as often as they count."""
    chosen = informative(rows)
    sizes = np.minimum(np.abs(residuals[chosen]), 1e100 * rows.resolution)
    return representative(sizes, None if rows.counts is None else rows.counts[chosen])


def _middle(sizes: Floats, parameters: int) -> float:
    """The median of the sizes that a fit cannot make zero."""
    return order_statistic(sizes, min((len(sizes) + parameters) // 2, len(sizes) - 1))


def mad_scale(rows: Rows, residuals: Floats, parameters: int) -> float:
    """The median absolute residual, as a standard deviation."""
    return MAD_TO_SD * _middle(residual_sizes(rows, residuals), parameters)


def m_scale(rows: Rows, residuals: Floats, parameters: int, tolerance: float = 0.02) -> float:
    """The 50% breakdown M-scale, which solves mean(1 - w) = (1 - parameters / n) / 2."""
    sizes = residual_sizes(rows, residuals)
    scale, target = MAD_TO_SD * _middle(sizes, parameters), (len(sizes) + parameters) / 2
    for _ in range(50):
        if scale <= rows.resolution:
            return rows.resolution
        squares = np.minimum((sizes * (1 / (S_BANDWIDTH * scale))) ** 2, 1e3)
        weight = np.exp(-0.5 * squares)
        step = (min(target, len(sizes) - 0.5) - weight.sum()) / max(weight @ squares, 1e-3)
        scale *= math.exp(min(max(step, -0.5), 0.5))
        if abs(step) < tolerance:
            break
    return scale


def scale_scores(squares: Floats, more: float = 0.0) -> tuple[Floats, Floats, Floats]:
    """Take squared residuals, in scales, as a mixture of normal errors and outliers.

    Return each row's probability of being good, its score for the log of the scale, and minus that
    score's derivative. `more` is added to the estimated share of outliers.
    """
    squares = np.minimum(squares, 200.0)
    odds = np.exp(0.5 * (squares - _EVEN_ODDS**2))
    outlying = float(odds.dot(1.0 / (1.0 + odds))) / (len(odds) + PRIOR_ROWS)
    factor = 1 + (more + outlying) / _DOUBLING_SHARE
    share = 1.0 / (1.0 + factor * odds)
    mass, second = _NORMAL_MOMENTS.dot(1.0 / (1.0 + factor * _NORMAL_ODDS)).tolist()
    scores = share * (squares - second / mass)
    return share, scores, squares * (2.0 * share - (1.0 - share) * scores)


def scale_influence(squares: Floats) -> tuple[Floats, Floats]:
    """Return the scores and their slopes, with what each row does through the share of outliers."""
    (_, scores, slopes), squares = scale_scores(squares), np.minimum(squares, 200.0)
    effect = (scale_scores(squares, 1e-4)[1] - scores).sum() / 1e-4 / (len(squares) + PRIOR_ROWS)
    outlying = special.expit(0.5 * (squares - _EVEN_ODDS**2))
    return scores + effect * outlying, slopes + effect * outlying * (1 - outlying) * squares


def robust_scale(
    rows: Rows,
    residuals: Floats,
    parameters: int,
    start: float | None = None,
    tolerance: float = 1e-9,
    df: Floats | float | None = None,
) -> float:
    """The root mean square of the residuals that are not outliers; the root nearest to `start`.

    With `df`, the residuals are studentized, and each counts as that share of a row.
    """
    sizes = residual_sizes(rows, residuals)
    if df is None:
        sizes = sizes / np.sqrt(max(1 - parameters / len(residuals), 0.01))
    counts = df[informative(rows)] if isinstance(df, np.ndarray) else np.ones(len(sizes))
    if rows.counts is not None and isinstance(df, np.ndarray) and counts.any():
        sizes = np.minimum(np.abs(residuals[informative(rows)]), 1e100 * rows.resolution)
        sizes, counts = representative(sizes, counts), np.ones(len(sizes))
    middle = _middle(sizes, parameters)
    # However the rest are spread, half the rows are never outliers.
    floor = max(middle / 2, rows.resolution)
    scale = max(start or MAD_TO_SD * middle, floor)
    for _ in range(100):
        share, scores, slopes = scale_scores((sizes * (1 / scale)) ** 2)
        step = float(counts.dot(scores)) / max(
            float(counts.dot(slopes)), 0.7 * float(counts.dot(share)), 1e-300
        )
        scale *= math.exp(min(max(step, -1.0), 0.3))
        if scale <= floor:
            return floor
        if abs(step) < tolerance:
            break
    return scale
