"""Rows that a robust fit has kept, though they may be outliers that hide each other."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import invert, marked, median
from modalnls.estimators.base import REJECTED, ROUGH
from modalnls.estimators.descent import search_rows
from modalnls.estimators.modal.anchor import studentize
from modalnls.estimators.scale import OUTLIER_CUTOFF
from modalnls.exceptions import EstimationError, LeverageWarning, ModalNLSWarning
from modalnls.inference.equations import Equations
from modalnls.postfit.record import Record
from modalnls.postfit.rejection import changes, moves_to

# On more rows than this, the evidence for rejecting such outliers is rarely in doubt.
_FEW_ROWS = 100
# From this many rows to this share of them can hide each other.
_FEWEST, _MOST = 3, 0.3
# Under normal errors, about one sample in a hundred has such rows at this z-value.
_APART = 3.0
# A column falls into two groups if they explain this share of its variance. A uniform one has 3/4.
_SEPARATE = 0.82
# Some sixth of the way between their means must hold less than this share of the rows.
_VALLEY = 0.015
# Each has this share of the rows; they are not told apart among fewer distinct values than this.
_SMALLEST_GROUP, _DISTINCT = 0.2, 40


def masked_rows(record: Record) -> Indices:
    """Delete the furthest rows on one side in turn; return them once they all stand apart."""
    fit = record.fit
    if len(fit.kept) > _FEW_ROWS or fit.problem.g.label_columns or not record.estimator.rejects:
        return np.arange(0)
    rows = np.flatnonzero((fit.weights > REJECTED) & ~record.outliers)
    basis = Equations.of(fit, record.covariance.estimated).basis[rows]
    found = [_stand_apart(basis, side * fit.residuals[rows]) for side in (1, -1)]
    z, chosen = max(found, key=lambda pair: pair[0])
    return rows[chosen & (z > _APART)]


def _stand_apart(basis: Floats, residuals: Floats) -> tuple[float, Mask]:
    (n, k), out = basis.shape, np.zeros(len(basis), dtype=bool)
    best = 0.0, out.copy()
    for count in range(min(int(_MOST * n), n - 2 * k - 2) + 1):
        spread = basis @ invert(basis[~out].T @ basis[~out])
        errors = residuals - spread @ (residuals[~out] @ basis[~out])
        scaled = studentize(errors, 1.0 * ~out, np.einsum("ij,ij->i", spread, basis)).residuals
        if count >= _FEWEST:
            df = n - count - k
            t = scaled[out].min() / np.sqrt(errors[~out] @ errors[~out] / df)
            if (z := -special.ndtri(special.stdtr(df, -t))) > best[0]:
                best = z, out.copy()
        out[np.where(out, -np.inf, scaled).argmax()] = True
    return best


def leverage_findings(record: Record) -> Iterator[ModalNLSWarning]:
    """Find a group so large that the screen of X took it for the bulk, at odds with the rest."""
    fit, procedure = record.fit, record.procedure
    searched = record.estimator.rejects and record.options.start_params is None
    if not searched or len(record.data.typical) or record.estimator.is_exact(fit):
        return
    free = (record.estimate.pilot or fit).free
    few = fit.problem.with_spread(None).thinned(search_rows(len(free)))
    if len(few) < 10 * len(free) or (split := _two_groups(X := few.rows.columns())) is None:
        return
    j, cut = split
    upper = bool(2 * (X[:, j] > cut).sum() < len(X))
    minority = (X[:, j] > cut) == upper
    if 2 * record.outliers[(record.data.X[:, j] > cut) == upper].mean() > 1:
        return
    start = replace(procedure.start, hint=fit.beta, exact=None, factor_levels=(), suspects=None)
    try:
        other = record.estimator.pilot(few.subset(~minority), start, free, ROUGH)
    except EstimationError:
        return
    group = few.subset(minority)
    if other.spread is not None:
        group = group.with_spread(other.spread.relative(X[minority], group.fitted(other.beta)))
    variance = group.prediction_variance(
        other.beta, free, other.used.gram(other.beta, free, other.terms.weight)
    )
    errors = group.residuals(other.beta) / other.scale / np.sqrt(1 + variance)
    if other.solution.converged and abs(median(errors)) > OUTLIER_CUTOFF:
        # That fit has every term, so those that were dropped would seem to have moved most.
        values, moves = moves_to(record, other)
        moves = np.where(marked(fit.free, len(moves)), moves, 0.0)
        yield LeverageWarning(
            f"{minority.mean():.0%} of the rows form a separate group, with "
            f"{record.data.columns[j]} {'above' if upper else 'below'} {cut:.4g}. The fit follows "
            "them, but the other rows' own fit would reject them: they are errors, or g misses the "
            f"shape between the groups. Without them, {changes(record, values, moves)}."
        )


def _two_groups(X: Floats) -> tuple[int, float] | None:
    """Return the continuous column that two means describe best, and where they part."""
    n, ordered = len(X), np.sort(X.T, axis=1)
    centred = ordered - ordered.mean(axis=1, keepdims=True)
    sizes = np.arange(int(_SMALLEST_GROUP * n) + 1, int((1 - _SMALLEST_GROUP) * n))
    between = centred.cumsum(axis=1)[:, sizes - 1] ** 2 * (n / sizes / (n - sizes))
    shares = between.max(axis=1, initial=0.0) / np.einsum("ij,ij->i", centred, centred)
    for j in np.argsort(-shares).tolist():
        if not shares[j] > _SEPARATE:
            break
        size = sizes[between[j].argmax()]
        edges = np.linspace(ordered[j, :size].mean(), ordered[j, size:].mean(), 7)
        valley = np.diff(ordered[j].searchsorted(edges)).min() < _VALLEY * n
        if valley and np.count_nonzero(np.diff(ordered[j])) >= _DISTINCT:
            return j, float(ordered[j, size - 1 : size + 1].mean())
    return None
