"""Curves in one variable that start themselves."""

from collections.abc import Callable, Sequence

import numpy as np

from modalnls._typing import Floats
from modalnls.exceptions import EstimationError
from modalnls.functions.base import Parameter, regress
from modalnls.functions.expression import Expression, Program

# Limits on rate * x. Below the first, initial - asymptote is too small for the fit to tell the two
# apart; above the second, the square of initial overflows.
_EXPONENTS = (-14.0, 300.0)


class Curve(Expression):
    """An expression in x whose first parameters enter linearly.

    `typical` gives the other parameters their signs and sizes, and the search does the rest.
    """

    takes_intercept = False

    def __init__(
        self, name: str, source: str, names: list[str], typical: Callable[[Floats, Floats], Floats]
    ) -> None:
        positions = {parameter: j for j, parameter in enumerate(names)}
        super().__init__(Program(source), [*map(Parameter, names)], {"x": 0}, positions, {})
        self.name, self._typical = name, typical

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        if len(columns) != 1:
            raise ValueError(f"{self.name} takes one column, but got {len(columns)}.")
        return super().parameters(columns)

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        others = self._typical(X[:, 0], y)
        return [np.r_[np.zeros(len(self.scalars) - len(others)), others]]


def _width(x: Floats) -> float:
    return float(np.std(x)) / 2 or 1.0


def _half_saturation(x: Floats, y: Floats) -> Floats:
    return np.array([np.median(np.abs(x)) or _width(x)])


def _midpoint_and_width(x: Floats, y: Floats) -> Floats:
    return np.array([np.median(x), _width(x)])


def _midpoint_and_rate(x: Floats, y: Floats) -> Floats:
    return np.array([np.median(x), 1 / _width(x)])


def _rate(x: Floats, y: Floats) -> Floats:
    """Suggest a rate, and refuse data whose curve cannot be written by its value at x = 0."""
    origin, span = x[np.abs(x).argmin()], float(np.ptp(x))
    if not 0 < span < abs(origin):
        return np.array([0.5 / _width(x)])

    def misfit(rate: float) -> float:
        basis, roots = np.column_stack([np.ones(len(x)), np.exp(rate * (origin - x))]), y * 0 + 1
        # Reweighting towards absolute error keeps outliers from choosing the rate.
        for _ in range(4):
            miss = np.abs(y - basis @ regress(basis * roots[:, None], y * roots))
            roots = (miss + 0.1 * miss.mean() + 1e-100) ** -0.5
        return float(miss.sum())

    rate = min(np.outer([1, -1], np.geomspace(0.1, 10, 12)).ravel() / span, key=misfit)
    if not _EXPONENTS[0] < rate * origin < _EXPONENTS[1]:
        raise EstimationError(
            f"exp_decay's parameter 'initial' is the curve at x = 0, which is too far from these "
            f"data to be computed. Shift x, as in exp_decay(I(x {'-' if origin > 0 else '+'} "
            f"{abs(origin):.10g})); that leaves the rate and the asymptote as they are."
        )
    return np.array([rate])


michaelis_menten = Curve("michaelis_menten", "Vm * x / (K + x)", ["Vm", "K"], _half_saturation)
logistic4 = Curve(
    "logistic4",
    "left + (right - left) * expit((x - midpoint) / width)",
    ["left", "right", "midpoint", "width"],
    _midpoint_and_width,
)
gompertz = Curve(
    "gompertz",
    "asymptote * exp(-exp(-rate * (x - inflection)))",
    ["asymptote", "inflection", "rate"],
    _midpoint_and_rate,
)
exp_decay = Curve(
    "exp_decay",
    "asymptote + (initial - asymptote) * exp(-rate * x)",
    ["asymptote", "initial", "rate"],
    _rate,
)
