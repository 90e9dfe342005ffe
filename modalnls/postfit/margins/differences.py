"""The slopes and steps of a function of one variable, found from its values alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices, Mask

#: Given some rows and a value of the variable for each: a matrix whose first column is the fit.
Along = Callable[[Indices, Any], Floats]

#: With more steps than this, a table of them would say nothing.
MAX_STEPS = 50
# Rows that need more sets of thresholds than this have no steps in common to report.
_MAX_PATTERNS = 6
# Relative to the variable's spread; it balances rounding against truncation in a difference.
_STEP = 2e-5
# Fitted values this close, relative to their size, differ by rounding alone.
_ROUNDING = 1e-12
# The search cuts a cell into this many parts, this many times, which leaves 1e-12 of its width.
_PARTS, _ROUNDS = 16, 10
# The smallest jump that is looked for, as a share of the function's range.
_LEAST_JUMP = 1e-6


def differs(first: Floats, second: Floats) -> Mask:
    """Mark the values that are not equal up to rounding."""
    return ~(np.abs(first - second) <= _ROUNDING * (np.abs(first) + np.abs(second)))


def _step_sizes(values: Floats, observed: Floats) -> Floats:
    spread = observed.std()
    if observed.min() < 0:
        return np.full(len(values), _STEP * spread)
    # A positive variable may be inside a logarithm, which bends on the scale of its value.
    sizes = np.where(values > 0, values, observed[observed > 0].min())
    return _STEP * np.clip(sizes, 1e-3 * spread, spread)


def is_flat(along: Along, values: Floats) -> bool:
    """Say whether the fit is level beside every row's value, so that only steps can move it."""
    step = _step_sizes(values, values)
    step = np.where(values + 3 * step > values.max(), -step, step)
    near, middle, far = (along(np.arange(len(values)), values + k * step)[:, 0] for k in (1, 2, 3))
    # A jump may lie in one of the two gaps, but only a slope changes both.
    return not (differs(near, middle) & differs(middle, far)).any()


def classes(along: Along, distinct: Any, codes: Indices, fitted: Floats) -> Indices | None:
    """Number the `distinct` values so that those which give every row the same fit share a number.

    Row i has the value `distinct[codes[i]]`. Numbers rise in order of first appearance. None means
    that there are too many, as when each row has a threshold of its own.
    """
    labels = np.zeros(len(distinct), dtype=np.intp)
    for _ in range(_MAX_PATTERNS + 1):
        first = np.unique(labels, return_index=True)[1]
        if len(first) > MAX_STEPS + 1:
            break
        wrong = differs(along(np.arange(len(codes)), distinct[first[labels[codes]]])[:, 0], fitted)
        if not wrong.any():
            return np.argsort(np.argsort(first))[labels]
        # A row whose own value is not yet told apart shows where else to cut.
        fits = along(np.full(len(distinct), wrong.argmax()), distinct)[:, 0]
        order = np.lexsort((fits, labels))
        cuts = differs(fits[order][1:], fits[order][:-1]) | (np.diff(labels[order]) > 0)
        labels[order] = np.r_[0, np.cumsum(cuts)]
    return None


def jumps(along: Along, rows: Indices, observed: Floats) -> Floats:
    """Return points just below and just above each jump that these rows meet, in shape (k, 2).

    Each cell of a grid is narrowed to its least regular part. There a bend or a kink fades, but a
    jump keeps its size. The search ends early once it has more than `MAX_STEPS`.
    """

    def trace(points: Floats) -> Floats:
        values = along(np.tile(rows, points.size), np.repeat(points, len(rows)))
        return values.reshape(*points.shape, -1)

    grid = np.unique(observed)
    if len(grid) > 2 * MAX_STEPS:
        grid = np.unique(np.quantile(observed, np.linspace(0, 1, 33), method="nearest"))
    heights = np.nan_to_num(trace(grid))
    unit = np.maximum(np.ptp(heights, axis=0), 1e-6 * np.abs(heights).max(axis=0))
    cells, found = np.column_stack([grid[:-1], grid[1:]]), np.zeros((0, 2))
    while len(cells) and len(found) <= MAX_STEPS:
        inner, size = cells, np.zeros(len(cells))
        for _ in range(_ROUNDS):
            points = np.linspace(inner[:, 0], inner[:, 1], _PARTS + 1, axis=1)
            rises = np.diff(trace(points), axis=1)
            # A small rise is an ordinary one, even where most parts hold a jump.
            usual = np.take_along_axis(rises, np.argsort(np.abs(rises), axis=1)[:, 2:3], axis=1)
            excess = np.nan_to_num(np.abs(rises - usual) / unit).max(axis=2)
            (live,) = np.nonzero(excess.max(axis=1) > _LEAST_JUMP)
            part = excess[live].argmax(axis=1)
            cells, inner = cells[live], points[live[:, None], part[:, None] + [0, 1]]
            before, size = size[live], excess[live, part]
            if not len(live):
                break
        cells, inner = cells[size > 0.9 * before], inner[size > 0.9 * before]
        found = np.vstack([found, inner])
        # What is left of a cell on either side of its jump may hold another.
        cells = np.column_stack([cells[:, 0], inner, cells[:, 1]]).reshape(-1, 2)
    return found[np.argsort(found[:, 0])]


def slopes(
    along: Along, values: Floats, fitted: Floats, observed: Floats, gaps: Floats
) -> tuple[Floats, Indices]:
    """Return each row's derivatives, and the rows at which the fit's is not finite.

    No difference reaches across one of the `gaps` from `jumps`, or out of the observed range,
    where a term may not be defined.
    """
    low, high = observed.min(), observed.max()
    ends = [[np.nextafter(low, -np.inf), low], [high, np.nextafter(high, np.inf)]]
    starts, stops = np.vstack([gaps, ends]).T

    def estimate(rows: Indices, step: Floats) -> tuple[Floats, Mask]:
        x = values[rows]
        step = (x + step) - x
        at, reach = x[:, None], 3 * step[:, None]
        above = ((at < stops) & (starts < at + reach)).any(axis=1)
        below = ((at > starts) & (stops > at - reach)).any(axis=1)
        (sided,) = np.nonzero(above | below)
        step = np.where(above & (~below | (x == high)), -step, step)
        # One-sided differences use x + (1, 2, 3) steps, since x itself may sit on a jump.
        first = x + np.where(above | below, step, -step)
        second = x + np.where(above | below, 2 * step, step)
        near = along(rows, first)
        far = along(np.r_[rows, rows[sided]], np.r_[second, (x + 3 * step)[sided]])
        far, farthest = far[: len(x)], far[len(x) :]
        rise = far - near
        points = np.array([near[:, 0], fitted[rows], far[:, 0]])
        points[1:, sided] = far[sided, 0], farthest[:, 0]
        rise[sided] = 5 * rise[sided] - 3 * (farthest - far[sided])
        left, right = np.diff(points, axis=0)
        bent = np.abs(left - right) > 1e-3 * np.abs(left + right) + _ROUNDING * np.abs(points[1])
        # What does not depend on the variable still differs by the order of a product's sums.
        rise[:, (np.abs(rise) <= 1e-14 * np.abs(near).max(axis=0)).all(axis=0)] = 0.0
        rise /= 2 * step[:, None]
        return rise, bent

    step = _step_sizes(values, observed)
    result, bent = estimate(np.arange(len(values)), step)
    (rows,), slack = np.nonzero(bent), 0.01 * np.abs(result[:, 0]).mean()
    # Where the fit bends within a step, a finite slope settles as the step shrinks.
    for shrink in (1e-2, 1e-4):
        if len(rows):
            coarse, (fine, bent) = result[rows], estimate(rows, shrink * step[rows])
            growing = np.abs(fine[:, 0]) > 1.2 * np.abs(coarse[:, 0]) + slack
            # On a kink whose place is estimated, the derivative by that place jumps.
            fine[:, 1:][np.abs(fine[:, 1:]) > 50 * np.abs(coarse[:, 1:])] = 0.0
            result[rows], rows = fine, rows[bent & growing]
    return result, rows
