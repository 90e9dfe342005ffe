"""Find the rows that lie far out in X, before y has any say.

Bad leverage points can make the wrong fit look best by any measure of residuals, so the start is
searched without these rows. They return if the fit explains them (see `modal/readmission.py`).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.problem import Problem
from modalnls.functions.base import take_columns

_CUTOFF = 3.0
# Rows beyond this in one column would swamp the covariance that the directions come from.
_GROSS_CUTOFF = 10.0
# With fewer rows for each parameter, principal components are noise; with fewer still, or with
# very few rows, none can be spared.
_ROWS_FOR_DIRECTIONS, _ROWS_TO_KEEP, _FEWEST_ROWS = 8, 3, 24
_MOST_HELD_OUT, _CHANCE_SHARE = 0.4, 0.15
# Keeping a normal sample within each cutoff leaves this share of its standard deviation. The
# first cutoff is tight, to shed a cluster that has widened the shortest half.
_REWEIGHTINGS = ((2.0, 0.8796), (2.5, 0.9546), (2.5, 0.9546))
_SKEWED_DIRECTIONS = 2


class Suspects(NamedTuple):
    """The rows held out of the start, and the tight, separate groups among them."""

    rows: Mask
    clumps: list[Indices]


def screen(problem: Problem, parameters: int, search_rows: int) -> Suspects:
    """Flag rows by robust z-scores along each continuous column and a few telling directions."""
    n = len(problem)
    spare = int(min(_MOST_HELD_OUT * n, n - _ROWS_TO_KEEP * parameters))
    nothing = Suspects(np.zeros(n, dtype=bool), [])
    if n < _FEWEST_ROWS or spare < 1:
        return nothing
    X = problem.thinned(search_rows).rows.columns()
    centre, deviation = locate(X)
    columns = np.flatnonzero(deviation > 0)
    if not len(columns):
        return nothing
    centre, deviation = centre[columns], deviation[columns]
    directions, offset = np.zeros((len(columns), 0)), np.zeros(0)
    if n >= _ROWS_FOR_DIRECTIONS * max(parameters, len(columns)) and len(columns) > 1:
        directions, offset = _directions((X[:, columns] - centre) / deviation)
    # With many columns, every row is far out in one of them by chance.
    cutoff = max(_CUTOFF, -special.ndtri(_CHANCE_SHARE / 2 / len(columns)))
    distance, far = np.empty(n), []
    for span, block in problem.rows.blocks():
        z = (take_columns(block, columns) - centre) / deviation
        z = np.hstack([z, z @ directions - offset])
        sizes = np.abs(z)
        distance[span] = sizes.max(axis=1)
        row, along = np.nonzero(sizes > cutoff)
        far.append((row + span.start, 2 * along + (z[row, along] > 0), sizes[row, along]))
    row, side, size = map(np.concatenate, zip(*far, strict=True))
    clumps = _clumps(row, side, size, n)
    # A tight clump narrows every column's deviation, so that good rows would crowd it off the list.
    for clump in clumps:
        distance[clump] += _GROSS_CUTOFF
    rank = n - 1 - spare
    rows = distance > max(cutoff, np.partition(distance, rank)[rank]) * (1 + 1e-9)
    return Suspects(rows, [clump[rows[clump]] for clump in clumps if rows[clump].any()])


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
    signs = np.where((projections**3).sum(axis=0) < 0, -1.0, 1.0)
    centre, deviation = locate(projections * signs)
    real = deviation > 1e-8
    return (directions * signs)[:, real] / deviation[real], centre[real] / deviation[real]


def _skewed(white: Floats) -> Floats:
    """Climb to the most skewed directions from each axis, and keep the best distinct ones."""
    directions = np.eye(white.shape[1])
    for _ in range(8):
        directions = white.T @ (white @ directions) ** 2
        directions /= np.sqrt((directions**2).sum(axis=0)) + 1e-300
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
    for side in np.flatnonzero(np.bincount(sides) >= max(5, 0.01 * n)):
        members, distance = rows[sides == side], distances[sides == side]
        low, middle, high = np.quantile(distance, [0.25, 0.5, 0.75])
        if middle - _CUTOFF > 1.2 * (high - low):
            clumps.append(members[np.abs(distance - middle) <= 3 * (high - low) + 0.1])
    return clumps
