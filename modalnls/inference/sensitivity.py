"""How the kept coefficients move when a dropped term is put back."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats
from modalnls.estimation.methods import Tuned
from modalnls.estimation.moments import Moments
from modalnls.estimation.solver import solve
from modalnls.estimation.terms import Terms
from modalnls.inference.sandwich import CovarianceType, covariance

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


def shifts(fit: Tuned, terms: Terms, kind: CovarianceType, errors: Floats) -> list[Shift]:
    """List the moves of more than one standard error, the largest first; NaN errors are skipped."""
    support = terms.within(fit.free)
    base = solve(fit.used, fit.loss, fit.beta, fit.free, tolerance=1e-3, warm=True).beta
    moves = Moments.at(fit, terms, fit.free, base).forecast()[1]
    forecast = np.nan_to_num(np.abs(moves) / errors[fit.free, None]).max(axis=0, initial=0.0)
    found = []
    for term in np.argsort(-forecast)[:_MOST_REFITS].tolist():
        free = terms.free(terms.closed(support | {term}))
        if forecast[term] < _WORTH_REFITTING or len(free) >= len(fit.used):
            break
        solution = solve(fit.used, fit.loss, base, free)
        sizes = np.nan_to_num(np.abs(solution.beta - base) / errors)
        if solution.converged and (sizes > 1).any():
            larger = covariance(replace(fit, free=free, solution=solution), kind)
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
