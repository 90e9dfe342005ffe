"""A mean function that the user wrote."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.exceptions import thread_warnings
from modalnls.functions.base import MeanFunction, Parameter, take_columns
from modalnls.functions.derivatives import central_difference, complex_step, disagreement

# Differences are good to about 1e-9 on smooth functions; a wrong formula misses by far more.
_JAC_TOLERANCE = 1e-4
_COMPLEX_TOLERANCE = 1e-6
_CHECKED_ROWS = 500
_INSIDE_DOMAIN = ContextVar("inside_domain", default=False)


class UserFunction(MeanFunction):
    """Wrap `g(X, beta)` and, if given, `jac(X, beta)`.

    Parameters
    ----------
    g, jac : callable
        Each receives X as a two-dimensional array, often a subset of its rows.
    parameters : list of Parameter
        What `beta` holds.
    """

    def __init__(
        self, g: Callable[..., Any], jac: Callable[..., Any] | None, parameters: list[Parameter]
    ) -> None:
        self.g, self.given_jacobian, self._parameters = g, jac, parameters
        self.name = getattr(g, "__name__", "callable").replace("<lambda>", "callable")
        self.analytic = True

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return self._parameters

    def value(self, X: Floats, beta: Floats) -> Floats:
        try:
            return self._evaluate(X, beta)
        except (ArithmeticError, ValueError):
            if _INSIDE_DOMAIN.get():
                raise
            # The math module raises where numpy gives NaN: the step left g's domain.
            return np.full(len(X), np.nan)

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value = self.value(X, beta)
        if np.isnan(value).all():
            return value, np.zeros((len(X), len(free)))
        if self.given_jacobian is not None:
            return value, take_columns(self._jacobian(self.given_jacobian, X, beta), free)
        jacobian = np.empty((len(X), len(free)), order="F")
        for position, j in enumerate(free):
            if self.analytic:
                jacobian[:, position] = self._complex(X, beta, j)
            else:
                jacobian[:, position] = self._difference(X, beta, j, value)[0]
        return value, jacobian

    def check(self, X: Floats, beta: Floats) -> None:
        """Refuse a g that fails, has the wrong shape, or lets rows depend on each other."""
        advice = "It is called as g(X, beta), with X a two-dimensional numpy array"
        try:
            whole = np.asarray(self.g(_read_only(X), beta.copy()))
        except Exception as error:
            raise ValueError(
                f"g failed at the start with {type(error).__name__}: {error}. {advice} and "
                f"{len(beta)} parameters; `start` sets their number and values."
            ) from error
        if whole.shape not in ((len(X),), (len(X), 1)):
            raise ValueError(f"g must return shape ({len(X)},), but returned {whole.shape}.")
        if whole.dtype.kind not in "fiub":
            raise TypeError(f"g must return real numbers, but returned {whole.dtype}.")
        moved = nudge(X, beta, self._parameters)
        rows = np.arange(len(X))[::-2][:1000]
        expected = self.value(X, moved)[rows]
        try:
            gap = disagreement(self._evaluate(X[rows], moved), expected)
        except Exception:
            gap = np.inf if np.isfinite(expected).any() else 0.0
        if gap > 1e-9:
            raise ValueError(
                "g must compute each row's value from that row of X alone, because it is also "
                "called on subsets of the rows. Put outside arrays, lags and means in exog."
            )

    def verified(self, X: Floats, beta: Floats) -> "UserFunction":
        """Return this function, or one that uses differences if the complex step fails here."""
        if self.given_jacobian is None and not self.analytic:
            return self
        X = X[:: len(X) // _CHECKED_ROWS + 1]
        value = self.value(X, beta)
        numeric = {}
        for j in range(len(beta)):
            derivative, error = self._difference(X, beta, j, value)
            # On a plateau differences are noise, and prove nothing.
            if error < 0.01 * _COMPLEX_TOLERANCE:
                numeric[j] = derivative
        if self.given_jacobian is not None:
            self._check_jacobian(self._jacobian(self.given_jacobian, X, beta), numeric)
            return self
        try:
            with thread_warnings("error"):
                steps = [self._complex(X, beta, j) for j in range(len(beta))]
            if all(disagreement(steps[j], d) < _COMPLEX_TOLERANCE for j, d in numeric.items()):
                return self
        except Exception:  # any failure on complex input only rules the complex step out
            pass
        replacement = copy(self)
        replacement.analytic = False
        return replacement

    def _check_jacobian(self, given: Floats, numeric: dict[int, Floats]) -> None:
        for j, column in numeric.items():
            if not (gap := disagreement(given[:, j], column)) < _JAC_TOLERANCE:
                raise ValueError(
                    f"jac disagrees with the numerical derivative of g for parameter "
                    f"{self._parameters[j].name!r} (column {j}), by {gap:.2g} of its size."
                )

    def _evaluate(self, X: Floats, beta: Floats) -> Floats:
        values = np.asarray(self.g(_read_only(X), beta.copy())).reshape(len(X))
        if values.dtype.kind == "c":
            values = np.where(values.imag == 0, values.real, np.nan)
        return values.astype(float, copy=False)

    def _jacobian(self, jac: Callable[..., Any], X: Floats, beta: Floats) -> Floats:
        jacobian = np.asarray(jac(_read_only(X), beta.copy()), dtype=float)
        if jacobian.ndim == 1:
            jacobian = jacobian[:, None]
        if jacobian.shape != (len(X), len(beta)):
            raise ValueError(
                f"jac must return shape {(len(X), len(beta))}, but returned {jacobian.shape}."
            )
        return jacobian

    def _complex(self, X: Floats, beta: Floats, j: int) -> Floats:
        rows = _read_only(X)
        return complex_step(lambda b: np.asarray(self.g(rows, b)).reshape(len(X)), beta, j)

    def _difference(self, X: Floats, beta: Floats, j: int, value: Floats) -> tuple[Floats, float]:
        return central_difference(lambda b: self.value(X, b), beta, j, value)


def raise_own_error(g: MeanFunction, X: Floats, beta: Floats) -> None:
    """Evaluate g where it is known to be defined, so that any error is the user's to see."""
    token = _INSIDE_DOMAIN.set(True)
    try:
        g.value(X, beta)
    finally:
        _INSIDE_DOMAIN.reset(token)


def nudge(X: Floats, beta: Floats, parameters: Sequence[Parameter]) -> Floats:
    """Move `beta` a little, off the special values (such as 0) at which mistakes stay hidden."""
    sizes = np.abs(beta)
    for j, parameter in enumerate(parameters):
        if sizes[j] == 0:
            columns = X if parameter.column is None else X[:, parameter.column]
            sizes[j] = 1 / (np.abs(columns).max(initial=0.0) or 1.0)
    return beta + 0.01 * sizes * (1 + np.arange(len(beta)) / len(beta))


def _read_only(X: Floats) -> Floats:
    view = X.view()
    view.flags.writeable = False
    return view
