"""Find the rows that lie far out in X, before y has any say.

Bad leverage points can make the wrong fit look best by any measure of residuals, so the start is
searched without these rows. They return if the fit explains them (see `modal/search.py`).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import median
from modalnls.core.problem import Problem
from modalnls.functions.base import take_columns

_CUTOFF = 3.0
# Rows beyond this in one column would swamp the covariance that the directions come from.
_GROSS_CUTOFF = 10.0
# With fewer rows for each parameter, principal components are noise.
_ROWS_FOR_DIRECTIONS = 5
# The search keeps two rows for each parameter, and this many more.
_FEWEST_DF = 3
_MOST_HELD_OUT, _CHANCE_SHARE = 0.4, 0.15
# Keeping a normal sample within each cutoff leaves this share of its standard deviation. The
# first cutoff is tight, to shed a cluster that has widened the shortest half.
_REWEIGHTINGS = ((2.0, 0.8796), (2.5, 0.9546), (2.5, 0.9546))
_SKEWED_DIRECTIONS = 2


class Suspects(NamedTuple):
    """The rows held out of the start, and the tight, separate groups among them."""

    rows: Mask
    clumps: list[Indices]


def screen(
    problem: Problem, parameters: int, search_rows: int, levels: Sequence[Indices]
) -> Suspects:
    """Flag rows by robust z-scores along each column and a few telling directions.

    `levels` lists the rows of each factor level, which keeps its rows if most of them are flagged.
    """
    n = len(problem)
    spare = int(min(_MOST_HELD_OUT * n, n - 2 * parameters - _FEWEST_DF))
    nothing = Suspects(np.zeros(n, dtype=bool), [])
    if spare < 1:
        return nothing
    X = problem.thinned(search_rows).rows.columns()
    # A column that spreads over orders of magnitude has a long tail of good rows.
    if (logged := X.min(axis=0) > 0).any():
        low, middle, high = np.sort(X, axis=0)[np.array([1, 5, 7]) * len(X) // 10]
        logged &= (middle > 2 * low) & (high - middle > middle - low)
    X = _logs(X, logged)
    centre, deviation = locate(X)
    continuous = deviation > 0
    for j in np.flatnonzero(~continuous):
        # Half its values are tied, so the others' distance from the tie is the unit.
        apart = np.abs(X[:, j] - centre[j])[~np.isclose(X[:, j], centre[j], 1e-12, 0)]
        deviation[j] = median(apart) if len(apart) else 0.0
    columns = np.flatnonzero(deviation > 0)
    if not len(columns):
        return nothing
    centre, deviation, continuous = centre[columns], deviation[columns], continuous[columns]
    directions, offset = np.zeros((len(columns), 0)), np.zeros(0)
    if n >= _ROWS_FOR_DIRECTIONS * max(parameters, continuous.sum(), 6) and continuous.sum() > 1:
        found, offset = _directions(((X[:, columns] - centre) / deviation)[:, continuous])
        directions = np.zeros((len(columns), len(offset)))
        directions[continuous] = found
    # With many columns, every row is far out in one of them by chance.
    cutoff = max(_CUTOFF, -special.ndtri(_CHANCE_SHARE / 2 / max(continuous.sum(), 1)))
    # In a small sample the centres and deviations are themselves uncertain.
    cutoff = -special.stdtrit(n / 2, special.ndtr(-cutoff))
    distance, far = np.zeros(n), []
    for span, block in problem.rows.blocks():
        z = take_columns(_logs(block, logged), columns) - centre
        z /= deviation
        for first, scores in ((0, z), (len(columns), z @ directions - offset)):
            row, along = np.divmod(np.flatnonzero(np.abs(scores) > cutoff), scores.shape[1] or 1)
            values = scores[row, along]
            far.append((row + span.start, 2 * (first + along) + (values > 0), np.abs(values)))
    row, side, size = map(np.concatenate, zip(*far, strict=True))
    np.maximum.at(distance, row, size)
    clumps = _clumps(row, side, size, n)
    # A tight clump narrows every column's deviation, so that good rows would crowd it off the list.
    for clump in clumps:
        distance[clump] += _GROSS_CUTOFF
    rank = n - 1 - spare
    rows = distance > max(cutoff, np.partition(distance, rank)[rank]) * (1 + 1e-9)
    for level in levels:
        if 2 * rows[level].sum() > len(level):
            rows[level] = False
    return Suspects(rows, [clump[rows[clump]] for clump in clumps if rows[clump].any()])


def _logs(X: Floats, logged: Mask) -> Floats:
    if logged.any():
        X = X.copy()
        X[:, logged] = np.log(np.maximum(X[:, logged], 1e-300))
    return X


def locate(X: Floats) -> tuple[Floats, Floats]:
    """Each column's centre and deviation from its shortest half; 0 where half are tied."""
    ordered = np.sort(X.T, axis=1)
    n, every = len(X), np.arange(X.shape[1])
    half = n // 2
    widths = ordered[:, half:] - ordered[:, : n - half]
    # Rounding must not decide between equally short halves, or units would matter.
    first = (widths <= widths.min(axis=1, keepdims=True) * (1 + 1e-9)).argmax(axis=1)
    centre = (ordered[every, first] + ordered[every, first + half]) / 2
    deviation = widths[every, first] / 1.349
    for cutoff, shrinkage in _REWEIGHTINGS:
        offset = ordered - centre[:, None]
        inside = np.abs(offset) <= cutoff * deviation[:, None]
        offset *= inside
        count = np.maximum(inside.sum(axis=1), 1)
        shift = offset.sum(axis=1) / count
        variance = np.einsum("ij,ij->i", offset, offset) / count - shift**2
        centre, deviation = centre + shift, np.sqrt(np.maximum(variance, 0)) / shrinkage
    return centre, deviation


def _directions(z: Floats) -> tuple[Floats, Floats]:
    """Return directions and offsets such that `z @ directions - offsets` are robust z-scores.

    The leading principal components show a cluster that is far away. One that merely breaks the
    columns' correlation shows as skewness once the columns are whitened.
    """
    bulk = z[np.abs(z).max(axis=1) < _GROSS_CUTOFF]
    if len(bulk) <= z.shape[1]:
        return np.zeros((z.shape[1], 0)), np.zeros(0)
    bulk = bulk - bulk.mean(axis=0)
    variances, axes = np.linalg.eigh(bulk.T @ bulk / len(bulk))
    real = variances > 1e-10 * variances[-1]
    variances, axes = variances[real], axes[:, real]
    whiten = axes / np.sqrt(variances)
    directions = np.hstack([axes[:, -2:], whiten @ _skewed(bulk @ whiten)])
    projections = z @ directions
    signs = np.where((projections**2 * projections).sum(axis=0) < 0, -1.0, 1.0)
    centre, deviation = locate(projections * signs)
    real = deviation > 1e-8
    return (directions * signs)[:, real] / deviation[real], centre[real] / deviation[real]


def _skewed(white: Floats) -> Floats:
    """Climb to the most skewed directions from each axis, and keep the best distinct ones."""
    directions = np.eye(white.shape[1])
    for _ in range(8):
        directions = white.T.dot(white.dot(directions) ** 2)
        directions /= np.sqrt(np.einsum("ij,ij->j", directions, directions)) + 1e-300
    projections = white @ directions
    skewness = np.abs(np.einsum("ij,ij->j", projections**2, projections))
    chosen = []
    for _ in range(_SKEWED_DIRECTIONS):
        chosen.append(directions[:, skewness.argmax()])
        skewness[np.abs(chosen[-1] @ directions) > 0.8] = 0
    return np.column_stack(chosen)


def _clumps(rows: Indices, sides: Indices, distances: Floats, n: int) -> list[Indices]:
    """A tail thins out from the cutoff onwards; a clump sits beyond it, with a gap between."""
    clumps = []
    for side in np.flatnonzero(np.bincount(sides) >= max(3, 0.01 * n)):
        members, distance = rows[sides == side], distances[sides == side]
        quartiles = np.array([0.25, 0.5, 0.75]) * (len(distance) - 1)
        low, middle, high = np.interp(quartiles, np.arange(len(distance)), np.sort(distance))
        if middle - _CUTOFF > 1.2 * (high - low):
            clumps.append(members[np.abs(distance - middle) <= 3 * (high - low) + 0.1])
    return clumps
