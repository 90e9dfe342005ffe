"""Any link applied to a linear index."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from modalnls._typing import Floats
from modalnls.exceptions import thread_warnings
from modalnls.functions.base import regress
from modalnls.functions.expression import FUNCTIONS
from modalnls.functions.index import IndexFunction

# The values of the index at which a link is probed.
_PROBES = np.outer([1, -1], np.geomspace(1.1e-6, 1.1e9, 301)).ravel()


class LinkModel(IndexFunction):
    """g = link(X @ beta), for a link that the user gives.

    Unlike a callable `g`, it needs no start, and a Jacobian costs one evaluation, not one for
    each parameter.

    Parameters
    ----------
    link : callable or statsmodels link
        Maps an array of index values to means. Of a statsmodels link, the inverse is used.
    derivative : callable, optional
        The link's derivative. By default it is taken by a complex step, or by differences.
    """

    def __init__(self, link: Any, derivative: Callable[[Floats], Any] | None = None) -> None:
        self.name = getattr(link, "__name__", type(link).__name__).replace("<lambda>", "link")
        if hasattr(link, "inverse_deriv"):
            link, derivative = link.inverse, link.inverse_deriv
        if not callable(link) or not (derivative is None or callable(derivative)):
            raise TypeError("link and derivative must be callables.")
        self._link, self._derivative, self._analytic = link, derivative, False
        with np.errstate(all="ignore"), thread_warnings("ignore"):
            if np.shape(link(_PROBES)) != _PROBES.shape:
                raise ValueError("link must return one value for each value of the index.")
            if derivative is not None and not self._agrees(derivative):
                raise ValueError("derivative disagrees with the numerical derivative of link.")
            with suppress(TypeError, ValueError):
                self._analytic = self._agrees(self._complex_step)

    def link(self, index: Floats) -> Floats:
        return np.asarray(self._link(index), dtype=float)

    def slope(self, index: Floats, value: Floats) -> Floats:
        if self._derivative is not None:
            return np.asarray(self._derivative(index)) + np.zeros(len(index))
        if self.name in FUNCTIONS and FUNCTIONS[self.name].apply is self._link:
            return np.asarray(FUNCTIONS[self.name].partials[0](index, value))
        return self._complex_step(index) if self._analytic else self._difference(index, 6e-6)

    def inverse(self, y: Floats) -> Floats:
        sizes = np.geomspace(1e-6, 1e9, 3000)
        grid = np.r_[sizes, -sizes]
        values = self.link(grid)
        # Where the link is not monotone, the branch of positive indexes is taken.
        useful = (np.abs(self.slope(grid, values)) > 1e-12) & np.isfinite(values)
        useful &= (grid > 0) | ~(
            (values >= np.nanmin(values[: len(sizes)]))
            & (values <= np.nanmax(values[: len(sizes)]))
        )
        order = np.argsort(values[useful])
        return np.asarray(np.interp(y, values[useful][order], grid[useful][order], np.nan, np.nan))

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        miss = np.nan_to_num(np.abs(self.link(_PROBES) - np.median(y)), nan=np.inf)
        # Where the link is flat the solver could not move, so the smallest good index is taken.
        good = miss <= miss.min() + 0.1 * np.median(np.abs(y - np.median(y)))
        level = _PROBES[good][np.abs(_PROBES[good]).argmin()]
        return [regress(X, np.full(len(y), level)), np.zeros(X.shape[1])]

    def _complex_step(self, index: Floats) -> Floats:
        return np.imag(self._link(index + 1e-100j)) * 1e100

    def _difference(self, index: Floats, relative: float) -> Floats:
        step = relative * np.maximum(np.abs(index), 0.01)
        return (self.link(index + step) - self.link(index - step)) / (2 * step)

    def _agrees(self, derivative: Callable[[Floats], Any]) -> bool:
        fine, coarse = self._difference(_PROBES, 1e-6), self._difference(_PROBES, 1e-5)
        # Differences prove something only where they agree with each other.
        trusted = (np.abs(fine - coarse) < 1e-6 * np.abs(fine)) & (np.abs(_PROBES) < 30)
        return bool(np.isclose(derivative(_PROBES), fine, rtol=1e-3, atol=1e-12)[trusted].all())
