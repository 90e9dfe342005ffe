"""A pilot fit grown term by term, for when the rows cannot support every parameter at once."""

from dataclasses import replace

import numpy as np

from modalnls._typing import Floats
from modalnls.estimation.methods import ROUGH, Method, Start, Tuned
from modalnls.estimation.moments import Moments
from modalnls.estimation.sample import Sample
from modalnls.estimation.selection import calibration
from modalnls.estimation.solver import LOOSE, solve
from modalnls.estimation.terms import Support, Terms

# A fit of every parameter needs this many rows for each.
_ROWS_PER_PARAMETER = 2.5
# With few parameters there is nothing to gain, and with few rows nothing to be found.
_FEWEST_PARAMETERS, _FEWEST_SPARE_ROWS = 10, 20
# Terms that do not pay are added on credit, up to this many prices: among many real effects, the
# first few are hidden by the rest.
_CREDIT = 1.5


def is_wide(rows: int, terms: Terms) -> bool:
    """Say whether the pilot must be grown."""
    penalized = int(terms.widths.sum())
    spare = rows - (terms.size - penalized)
    crowded = penalized > _room(rows, terms)
    return crowded and penalized >= _FEWEST_PARAMETERS and spare >= _FEWEST_SPARE_ROWS


def _room(rows: int, terms: Terms) -> float:
    """How many penalized parameters a pilot can hold."""
    return (rows - terms.size + int(terms.widths.sum())) / _ROWS_PER_PARAMETER


def too_wide(rows: int, terms: Terms) -> Support:
    """Return the large factors, if the rows can carry them all but a grown pilot cannot.

    If the rows cannot carry them all, return those that are each too large for a pilot.
    """
    large, room = terms.widths >= _FEWEST_PARAMETERS, _room(rows, terms)
    if not room < terms.widths[large].sum() < _ROWS_PER_PARAMETER * room - 1:
        large &= terms.widths > room
    return frozenset(np.flatnonzero(large).tolist())


def grow(
    sample: Sample, fit: Tuned, terms: Terms, start: Start, method: Method, prices: Floats
) -> Tuned:
    """Add the term with the best robust score, retune, and return the last fit that paid."""
    best, debt = fit, 0.0
    support = terms.within(fit.free)
    while True:
        falls = Moments.at(fit, terms, fit.free, fit.beta).forecast()[0]
        term = int(np.argmax(np.nan_to_num(falls / prices)))
        support = terms.closed(support | {term})
        free, factor = terms.free(support), calibration(fit)
        hopeless = debt + prices[term] - 1.5 * factor * falls[term] > _CREDIT * prices.min()
        full = terms.widths[list(support)].sum() > _room(len(sample), terms)
        if hopeless or full or not falls[term] > 0:
            return best
        wider = solve(fit.used, fit.loss, fit.beta, free, tolerance=LOOSE, max_iterations=50)
        gain = 2 * (fit.solution.loss - wider.loss)
        debt += prices[term] - gain * calibration(replace(fit, free=free, solution=wider))
        if debt > _CREDIT * prices.min():
            return best
        fit = method.retune(sample, start, fit, wider.beta, free, ROUGH)
        if debt < 0:
            best, debt = fit, 0.0
