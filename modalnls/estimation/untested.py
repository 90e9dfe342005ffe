"""The terms that selection has no evidence on. They stay in the model."""

import numpy as np

from modalnls._typing import Indices
from modalnls.estimation.forward import too_wide
from modalnls.estimation.methods import Tuned
from modalnls.estimation.terms import Support, Terms
from modalnls.exceptions import IdentificationError, listing
from modalnls.inference.dependence import Autocorrelation, Clusters
from modalnls.inference.sandwich import CovarianceType, Linearization

# With fewer degrees of freedom, a term would need a t-value above 4.5 to be kept.
_FEWEST_DF = 7


def untested(pilot: Tuned, terms: Terms, dependence: Clusters | Autocorrelation | None) -> Support:
    """Return the terms that are too wide for the pilot, or that the covariance cannot judge."""
    n, held = len(pilot.sample), terms.within(pilot.free)
    found = too_wide(n, terms) if len(held) < len(terms) else Support()
    if dependence is not None:
        wide = frozenset(np.flatnonzero(terms.widths >= max(dependence.df, 2)).tolist())
        found |= held if dependence.df < _FEWEST_DF else wide & held
        if isinstance(dependence, Clusters):
            blind = Linearization(pilot, pilot.free).blind(CovarianceType("cluster", dependence))
            found |= terms.within(pilot.free[blind.marks(np.eye(len(pilot.free)))])
            if len(held) < len(terms):
                found |= _nested(pilot, terms, dependence.codes)
    found = terms.closed(found) if found else found
    return found if len(terms.free(found)) < n - 1 else found & held


def refuse_too_wide(rows: int, terms: Terms) -> None:
    """Refuse factors that can be neither judged nor kept."""
    wide = too_wide(rows, terms)
    if wide and (size := len(terms.free(terms.closed(wide)))) >= rows - 1:
        raise IdentificationError(
            f"Too few rows: {rows} are left, and {listing(terms.names[t] for t in sorted(wide))} "
            f"would need {size} parameters. Remove the term, or merge its levels."
        )


def _nested(pilot: Tuned, terms: Terms, groupings: tuple[Indices, ...]) -> Support:
    """Return the terms with a column that lies within one cluster."""
    found = Support()
    for codes in groupings:
        low, high = np.full(terms.size, len(codes)), np.full(terms.size, -1)
        for span, jacobian in pilot.sample.jacobians(pilot.beta, np.arange(terms.size)):
            low = np.minimum(
                low, np.where(jacobian != 0, codes[span, None], len(codes)).min(axis=0)
            )
            high = np.maximum(high, np.where(jacobian != 0, codes[span, None], -1).max(axis=0))
        found |= terms.within(np.flatnonzero(low == high))
    return found
