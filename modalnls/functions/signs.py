"""Bounds that keep a callable's parameters to the signs of its start, `g.signs`.

A function may be undefined for the other sign, or, like an ODE with a negative rate, never return.
"""

import numpy as np

from modalnls._typing import Bounds, Floats
from modalnls.functions.base import MeanFunction

# The factors by which a search may leave the size of a callable's start, and of a slow one's.
_REACH, _SLOW_REACH = 1e12, 10.0
# A step that would change a sign stops at this share of the parameter's value.
_SHORT = 0.1


def signed_bounds(
    g: MeanFunction, bounds: Bounds, low: Floats, high: Floats | float = np.inf
) -> Bounds:
    """Add limits on the sizes of the parameters that keep their signs, unless `low` is NaN."""
    if g.signs is None:
        return bounds
    signs, (lower, upper) = g.signs * ~np.isnan(low), bounds or (-np.inf, np.inf)
    lower = np.where(signs > 0, low, np.where(signs < 0, -high, lower))
    return lower, np.where(signs > 0, high, np.where(signs < 0, 0.0 - low, upper))


def _sizes(g: MeanFunction, beta: Floats) -> Floats:
    """Return |beta|, with NaN where it has no sign to keep, or has already changed it."""
    return np.where(beta * (0.0 if g.signs is None else g.signs) > 0, np.abs(beta), np.nan)


def step_bounds(g: MeanFunction, bounds: Bounds, beta: Floats) -> Bounds:
    """Return the bounds that stop a step from `beta` short of zero."""
    return signed_bounds(g, bounds, _SHORT * _sizes(g, beta))


def search_bounds(g: MeanFunction, bounds: Bounds, beta: Floats) -> Bounds:
    """Return the bounds of a search, after a descent from the start has reached `beta`.

    A slow g is held near the sizes of both, since large rates can make an ODE stiff.
    """
    if g.signs is None:
        return bounds
    sizes, reach = (
        np.array([np.abs(g.signs), _sizes(g, beta)]),
        _SLOW_REACH if g.is_slow else _REACH,
    )
    return signed_bounds(g, bounds, sizes.min(axis=0) / reach, sizes.max(axis=0) * reach)
