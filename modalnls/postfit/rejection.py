"""Who was rejected or given little weight, and what the estimate would be with them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import marked
from modalnls.core.fit import Fit
from modalnls.estimators.base import REJECTED, ROUGH
from modalnls.estimators.modal.choice import robust_fit
from modalnls.estimators.modal.covariates import ORDINARY, Covariates
from modalnls.estimators.outlyingness import central_rows
from modalnls.estimators.quantiles.estimator import CompositeQuantiles
from modalnls.exceptions import (
    LeverageWarning,
    ModalNLSWarning,
    RejectedGroupWarning,
    RejectionWarning,
    listing,
)
from modalnls.postfit.comparison import least_squares_fit
from modalnls.postfit.record import Record
from modalnls.postfit.reported import Reported
from modalnls.selection.criterion import dispersion
from modalnls.selection.scores import PartialScores

# Rejected rows are many from this share, if it is clearly above that of ordinary gross errors.
_MANY, _ORDINARY = 0.2, 0.12
# A group describes the rejected rows if it holds this share of them, this share of it is rejected,
# and scattered outliers would do that with less than this probability.
_TELLING, _LEVEL = 0.2, 0.005
# It matters if its rows would move an estimate by this many standard errors.
_MATERIAL = 2.0
# On many rows any move is significant, so far rows must also move an estimate by this share of it.
_SHARE = 0.2
# Ranges are looked for on this many rows, between this many quantiles of the rejected ones.
_SCANNED_ROWS, _ENDS = 4000, 12
# A level with a parameter of its own always keeps a row or two, wherever they happen to lie.
_WHOLLY = 0.8
# A row with this prediction variance, in error variances, would have a leverage of 3/4.
_DECISIVE = 3.0
# Smaller clusters are often all outliers by chance.
_SMALLEST_CLUSTER = 5


class Group(NamedTuple):
    """Some rows by name, with the chance that scattered outliers would gather in any such group."""

    chance: float
    name: str
    rows: Mask


def rejection_findings(record: Record) -> Iterator[ModalNLSWarning]:
    """Name the rejected rows if they are many, or form a group."""
    fit, n = record.fit, len(record.outliers)
    rejected = (~fit.kept | record.outliers) & record.estimator.rejects
    count = int(rejected.sum())
    if lost := _lost_groups(record):
        rows = np.any([group.rows for group in lost], axis=0)
        yield RejectedGroupWarning(
            f"The group with {listing(group.name for group in lost)} is rejected: all or nearly "
            "all of its rows are outliers, so the fit says little about it. "
            f"{_with_rows(record, rows)}"
        )
    elif count > 2 and (group := _describing_group(record, rejected)):
        inside = rejected & group.rows
        yield RejectionWarning(
            f"The fit rejects {inside.sum()} of the {group.rows.sum()} rows with {group.name}, and "
            f"{count - inside.sum()} of the other {n - group.rows.sum()}. They may be a part of "
            f"the data that the model misses, and no errors. {_with_rows(record, inside)}"
        )
    elif count > _MANY * n and special.bdtrc(count - 1, n, _ORDINARY) < 0.05:
        yield RejectionWarning(
            f"The fit rejects {count} of the {n} rows, so it describes only the others. "
            f"{_with_rows(record, rejected)}"
        )


def _weighed_down(fit: Fit) -> Mask:
    """Mark the rows that are far out in the columns, and have little say in a modal fit."""
    far = fit.weights < 0.5
    if far.any():
        far &= (fit.prediction_variance() > _DECISIVE) | (fit.leverage_weights < 0.5)
    return far


def leverage_note(record: Record) -> Iterator[str]:
    """Name the rows that a modal fit weighs down, if they would matter."""
    if not record.estimator.rejects:
        return
    far = _weighed_down(record.fit)
    if far.any() and not (found := _moves(record, far))[1].max() < _MATERIAL:
        yield (
            f"The fit gives little or no weight to {record.data.rows.listed(np.flatnonzero(far))}, "
            f"far out in the columns. With those rows in, {_changes(record, *found)}."
        )


def leverage_findings(record: Record) -> Iterator[ModalNLSWarning]:
    """Refit a quantile regression without the far rows that a modal fit would resist."""
    fit, start, estimator = record.fit, record.procedure.start, record.estimator
    if not isinstance(estimator, CompositeQuantiles) or estimator.is_exact(fit):
        return
    columns = Covariates(fit.problem, start).in_model(fit.problem, fit.free)
    if (near := central_rows(fit.problem.rows.columns()[:, columns], ORDINARY)).all():
        return
    modal = robust_fit(fit.problem.with_spread(None), start, fit.free, "constant")
    if (near := near | modal.kept & ~_weighed_down(modal)).all():
        return
    other = estimator.retune(replace(fit, kept=near), start, modal.beta, fit.free, ROUGH)
    other = estimator.polish(other)
    reported, values = Reported.of(record), record.parameters.values(other.beta)
    gaps = np.abs(values - reported.params)
    errors = np.fmin(reported.errors, Reported.of(record.with_fit(other)).errors)
    moves = np.nan_to_num(gaps / errors) * (gaps > _SHARE * np.abs(reported.params))
    if other.solution.converged and (moves[~record.layout.intercepts] > _MATERIAL).any():
        yield LeverageWarning(
            f"The fit rests on {record.data.rows.listed(np.flatnonzero(~near), 4)}, far out in the "
            f"columns. Without those rows, {_changes(record, values, moves)}. If they are "
            "errors, use PenalizedModalNLS, which resists them."
        )


def _lost_groups(record: Record) -> list[Group]:
    """List the levels and clusters that have no say."""
    if not record.estimator.rejects:
        return []
    rejected, kind = (record.fit.weights < REJECTED) | record.outliers, record.options.cov_type
    lost = [
        Group(0.0, name, marked(rows, len(rejected)))
        for name, rows in record.data.levels.items()
        if rejected[rows].mean() >= _WHOLLY
    ]
    for way, codes in enumerate(kind.groupings):
        gone = (np.bincount(codes, ~rejected) == 0) & (np.bincount(codes) >= _SMALLEST_CLUSTER)
        lost += [
            Group(0.0, kind.describe(way, c), codes == c) for c in np.flatnonzero(gone).tolist()
        ]
    return lost


def _describing_group(record: Record, rejected: Mask) -> Group | None:
    groups = [*_best_level(record, rejected), *_best_range(record, rejected)]
    best = min(groups, key=lambda group: group.chance, default=None)
    if best is None or best.chance > _LEVEL:
        return None
    return best if not _moves(record, rejected & best.rows)[1].max() < _MATERIAL else None


def _concentration(inside: Floats, sizes: Floats, count: int, n: int) -> Floats:
    """Kulldorff's likelihood ratio for groups of these sizes; 0 unless a group is telling."""
    telling = (inside >= _TELLING * np.maximum(sizes, count)) & (
        inside / sizes > 3 * (count - inside) / (n - sizes)
    )
    ratios, inside, sizes = np.zeros(telling.shape), inside[telling], sizes[telling]
    if len(sizes):
        cells = (inside, sizes), (count - inside, n - sizes)
        found = [special.xlogy(k, k / m) + special.xlogy(m - k, 1 - k / m) for k, m in cells]
        ratios[telling] = (
            sum(found) - special.xlogy(count, count / n) - special.xlogy(n - count, 1 - count / n)
        )
    return ratios


def _best_level(record: Record, rejected: Mask) -> Iterator[Group]:
    levels, n, count = record.data.levels, len(rejected), int(rejected.sum())
    counts = np.array([(rejected[rows].sum(), len(rows)) for rows in levels.values()], dtype=float)
    if len(levels) and (ratios := _concentration(counts[:, 0], counts[:, 1], count, n)).max() > 0:
        (inside, size), name = counts[ratios.argmax()], list(levels)[ratios.argmax()]
        chance = stats.hypergeom.sf(inside - 1, n, count, size) * len(levels)
        yield Group(chance, name, marked(levels[name], n))


def _best_range(record: Record, rejected: Mask) -> Iterator[Group]:
    """Scan each column for the range, between two rejected rows, in which they gather most."""
    data, few = record.data, record.fit.problem.rows
    chosen = few.spaced(_SCANNED_ROWS) if len(few) > _SCANNED_ROWS else slice(None)
    X, bad = data.X[chosen], rejected[chosen]
    n, count = len(X), int(bad.sum())
    if count < 3:
        return
    ends = np.sort(X[bad], axis=0)[np.unique(np.linspace(0, count - 1, _ENDS).astype(int))]
    # By the range's first end, its last end, and the column.
    sizes, inside = (_counts_between(part, ends) for part in (X, X[bad]))
    ratios = _concentration(inside.astype(float), sizes.astype(float), count, n)
    first, last, j = best = np.unravel_index(ratios.argmax(), ratios.shape)
    # A lower ratio is to be expected in one of so many ranges.
    if ratios[best] > np.log(X.shape[1] * 2 * len(ends)):
        low, high, column = ends[first, j], ends[last, j], data.X[:, j]
        at_an_end = low <= X[:, j].min() or high >= X[:, j].max()
        ranges = X.shape[1] * (2 * len(ends) if at_an_end else max(n, len(ends) ** 2))
        name = f"from {low:.6g} to {high:.6g}" if low < high else f"= {low:.6g}"
        chance = stats.hypergeom.sf(inside[best] - 1, n, count, sizes[best]) * ranges
        yield Group(chance, f"{data.columns[j]} {name}", (low <= column) & (column <= high))


def _counts_between(X: Floats, ends: Floats) -> Indices:
    ordered = list(zip(np.sort(X.T, axis=1), ends.T, strict=True))
    below = np.array([column.searchsorted(own) for column, own in ordered]).T
    return (
        np.array([column.searchsorted(own, "right") for column, own in ordered]).T - below[:, None]
    )


def _moves(record: Record, rows: Mask) -> tuple[Floats, Floats]:
    """Refit with these rows in full, and any term that they need.

    Return the new values, and their distances in this fit's standard errors.
    """
    fit, terms = record.fit, record.procedure.terms_of(record.fit)
    weights = np.where(rows, 1.0, fit.weights) / fit.leverage_weights
    wider = least_squares_fit(fit, fit.problem.weighted(weights).subset(weights > 1e-6))
    if np.isfinite(wider.solution.loss) and len(support := terms.within(fit.free)) < len(terms):
        falls = PartialScores.at(wider, terms, fit.free, wider.beta).forecast()[0] / terms.widths
        if falls.max() > (4 + np.log(len(terms))) * dispersion(wider):
            free = terms.free(terms.closed(support | {int(falls.argmax())}))
            wider = wider.solved(wider.beta, free)
    reported = Reported.of(record)
    if not np.isfinite(wider.solution.loss):
        return np.full(len(reported.params), np.nan), np.full(len(reported.params), np.inf)
    values = record.parameters.values(wider.beta, reported.params)
    moves = np.abs(values - reported.params) / np.where(reported.selected, reported.errors, 1e-300)
    return values, np.nan_to_num(moves)


def _with_rows(record: Record, rows: Mask) -> str:
    return f"With those rows in, {_changes(record, *_moves(record, rows))}."


def _changes(record: Record, values: Floats, moves: Floats) -> str:
    """Say which estimates move most."""
    if np.isnan(values).any():
        return "there is no finite fit"
    names, params = record.layout.names, record.parameters.values(record.fit.beta)
    moves = moves * np.where(record.layout.intercepts, 1e-9, 1.0)
    order = [j for j in np.argsort(-moves)[:3] if moves[j] >= min(1, moves.max())]
    return "; ".join(f"{names[j]} is {values[j]:.4g}, not {params[j]:.4g}" for j in order)
