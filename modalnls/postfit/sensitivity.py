"""What the terms do to the fit, and how kept coefficients move when a dropped one is put back."""

from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats
from modalnls.inference.sandwich import covariance
from modalnls.postfit.record import Record
from modalnls.postfit.reported import Reported
from modalnls.selection.scores import PartialScores

# A term is refitted if the one-step forecast moves a coefficient by this many standard errors.
_WORTH_REFITTING = 0.6
_MOST_REFITS = 20


class Shift(NamedTuple):
    """A parameter's estimate and standard error once `term` is back, and its move in errors."""

    parameter: int
    term: int
    value: float
    error: float
    df: float
    size: float


def standardized_path(record: Record, params: Floats) -> Floats:
    """Express coefficients as their effects on the fit, in the response's units."""
    fit, terms = record.fit, record.procedure.terms
    remaining = PartialScores.at(fit, terms, terms.free(frozenset()), fit.beta).remaining
    return params * np.sqrt(remaining / fit.weights.sum())


def shifts(record: Record) -> list[Shift]:
    """List the moves of more than one standard error, the largest first."""
    fit, terms, kind = record.fit, record.procedure.terms, record.options.cov_type
    # An intercept moves with any variable that is not centred, which says nothing.
    errors = np.where(record.layout.intercepts, np.nan, Reported.of(record).errors)
    errors, support = np.r_[errors, [np.nan] * record.procedure.hidden], terms.within(fit.free)
    base = fit.solved(fit.beta, fit.free, tolerance=1e-3, warm=True, after=fit.solution).beta
    moves = PartialScores.at(fit, terms, fit.free, base).forecast()[1]
    forecast = np.nan_to_num(np.abs(moves) / errors[fit.free, None]).max(axis=0, initial=0.0)
    found = []
    for term in np.argsort(-forecast)[:_MOST_REFITS].tolist():
        free = terms.free(terms.closed(support | {term}))
        if forecast[term] < _WORTH_REFITTING or len(free) >= len(fit.used):
            break
        solution = (wider := fit.solved(base, free)).solution
        sizes = np.nan_to_num(np.abs(solution.beta - base) / errors)
        if solution.converged and (sizes > 1).any():
            larger = covariance(wider, kind)
            found += [
                Shift(
                    j,
                    term,
                    solution.beta[j],
                    float(np.linalg.norm(larger.full_root[j])),
                    larger.df,
                    sizes[j],
                )
                for j in np.flatnonzero((sizes > 1) & ~larger.unidentified).tolist()
            ]
    return sorted(found, key=lambda shift: -shift.size)
