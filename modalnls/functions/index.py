"""Mean functions of a linear index X @ beta."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.functions.base import MeanFunction, Parameter, regress, take_columns

# A start on the log scale is redone without the rows that it misses by this many median errors.
_TRIM = 4.0
# Values of the index, of which the last is nearly the largest that exp can take.
_OUTWARDS = np.array([1.0, 100.0, 700.0])


class IndexFunction(MeanFunction):
    """g = link(X @ beta), with one parameter for each column."""

    has_local_optima = False

    def link(self, index: Floats) -> Floats:
        """Map the index to the mean."""
        return index

    def slope(self, index: Floats, value: Floats) -> Floats | None:
        """Return the link's derivative, or None where it is 1 throughout."""
        return None

    def bend(self, X: Floats, beta: Floats) -> Floats:
        index, step = X @ beta, 5e-4
        low, middle, high = (
            self.slope(at, self.link(at)) for at in (index - step, index, index + step)
        )
        if low is None or middle is None or high is None:
            return np.zeros(len(X))
        return (high - low) / (2 * step * middle) / middle

    def inverse(self, y: Floats) -> Floats:
        """Return the index at which the link gives y, well enough for a start; NaN if none does."""
        return y

    @np.errstate(all="ignore")
    def infinite_at(self, y: Floats) -> Floats:
        """Return -1 or 1 where y is fitted best as the index goes to that infinity, and else 0."""
        signs = np.zeros(len(y))
        for sign in (-1, 1):
            near, far, limit = self.link(sign * _OUTWARDS)
            levels_off = abs(limit - far) < 1e-12 * abs(limit - near)
            signs[levels_off & ((y - limit) * (near - limit) <= 0)] = sign
        return signs

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return [Parameter(name, j) for j, name in enumerate(columns)]

    def linear_blocks(self) -> list[slice]:
        return [slice(None)]

    def split(self) -> tuple["IndexFunction", MeanFunction]:
        return self, linear

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.link(X.dot(beta))

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value, slope, columns = self.factored(X, beta, free)
        return value, columns if slope is None else slope[:, None] * columns

    def factored(
        self, X: Floats, beta: Floats, free: Indices, offset: Floats | float = 0.0
    ) -> tuple[Floats, Any, Floats]:
        index = X.dot(beta) + offset
        value = self.link(index)
        return value, self.slope(index, value), take_columns(X, free)


class Linear(IndexFunction):
    """The linear model, X @ beta."""

    name = "linear"
    additive = True

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        return [regress(X, np.full(len(y), np.median(y)))]


class Exponential(IndexFunction):
    """The exponential mean, exp(X @ beta)."""

    name = "expmodel"

    def link(self, index: Floats) -> Floats:
        return np.exp(index)

    def slope(self, index: Floats, value: Floats) -> Floats:
        return value

    def inverse(self, y: Floats) -> Floats:
        return np.log(np.where(y > 0, y, np.nan))

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        positive = y > 0
        if positive.sum() <= X.shape[1]:
            return [np.zeros(X.shape[1])]
        rows, logs = X[positive], np.log(y[positive])
        miss = np.abs(logs - rows @ regress(rows, logs))
        close = miss <= _TRIM * np.median(miss)
        flat = regress(X, np.full(len(y), np.median(logs)))
        return [regress(rows[close], logs[close]), flat]


class ShiftedExponential(MeanFunction):
    """c + exp(X @ beta), with c first."""

    name = "shifted_expmodel"
    has_local_optima = False

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        constant = "c"
        while constant in columns:
            constant += "_"
        return [Parameter(constant), *expmodel.parameters(columns)]

    def linear_blocks(self) -> list[slice]:
        return [slice(None)]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return beta[0] + np.exp(X @ beta[1:])

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value, jacobian = expmodel.linearize(X, beta[1:], free[free > 0] - 1)
        if len(free) and free[0] == 0:
            jacobian = np.column_stack([np.ones(len(X)), jacobian])
        return beta[0] + value, jacobian

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        low, middle = np.quantile(y, [0.1, 0.5])
        floor = low - 0.5 * (middle - low)
        shifted = np.r_[floor, expmodel.guesses(X, y - floor)[0]]
        # Without an intercept in the index, the curve passes through c + 1 at X = 0.
        return [shifted, np.r_[middle - 1, np.zeros(X.shape[1])]]


linear = Linear()
expmodel = Exponential()
shifted_expmodel = ShiftedExponential()
