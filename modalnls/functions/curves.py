"""Curves in one variable that start themselves."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

from modalnls._typing import Floats
from modalnls.functions.base import Parameter
from modalnls.functions.expression import Expression, Program
from modalnls.functions.index import regress

Grid = Callable[[Floats], Iterable[tuple[float, ...]]]


class Curve(Expression):
    """An expression in x whose first parameters enter linearly.

    A start is found by trying a grid of the other parameters, with the linear ones solved for.
    """

    takes_intercept = False

    def __init__(
        self, name: str, source: str, linear: list[str], others: list[str], grid: Grid
    ) -> None:
        names = [*linear, *others]
        positions = {parameter: j for j, parameter in enumerate(names)}
        super().__init__(Program(source), [*map(Parameter, names)], {"x": 0}, positions, {})
        self.name, self._linear, self._grid = name, np.arange(len(linear)), grid

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        if len(columns) != 1:
            raise ValueError(f"{self.name} takes one column, but got {len(columns)}.")
        return super().parameters(columns)

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        tried = []
        for point in self._grid(X[:, 0]):
            beta = np.r_[np.zeros(len(self._linear)), point]
            basis = self.linearize(X, beta, self._linear)[1]
            if np.abs(basis).max() < 1e100:
                miss = np.abs(y - basis @ regress(basis, y))
                # A second pass without the worst rows keeps outliers from choosing the point.
                close = miss <= 3 * np.median(miss)
                beta[self._linear] = regress(basis[close], y[close])
                tried.append((np.sqrt(np.abs(y - basis @ beta[self._linear])).sum(), beta))
        return [beta for _, beta in sorted(tried, key=lambda pair: pair[0])[:2]]


def _half_saturations(x: Floats) -> Iterable[tuple[float, ...]]:
    sizes = np.abs(x[x != 0]) if x.any() else np.ones(1)
    return zip(np.geomspace(sizes.min() / 2, sizes.max() * 4, 12))


def _span(x: Floats) -> float:
    return float(np.ptp(np.quantile(x, [0.05, 0.95]))) or 1.0


def _midpoints(x: Floats) -> Floats:
    return np.quantile(x, np.linspace(0.05, 0.95, 7))


def _midpoints_and_widths(x: Floats) -> Iterable[tuple[float, ...]]:
    return product(_midpoints(x), _span(x) * np.geomspace(0.01, 0.5, 5))


def _midpoints_and_rates(x: Floats) -> Iterable[tuple[float, ...]]:
    return product(_midpoints(x), np.array([-20, -7, -2, 2, 7, 20]) / _span(x))


def _rates(x: Floats) -> Iterable[tuple[float, ...]]:
    return zip(np.r_[np.geomspace(0.2, 100, 10), -0.5, -3] / _span(x))


michaelis_menten = Curve("michaelis_menten", "Vm * x / (K + x)", ["Vm"], ["K"], _half_saturations)
logistic4 = Curve(
    "logistic4",
    "left + (right - left) * expit((x - midpoint) / width)",
    ["left", "right"],
    ["midpoint", "width"],
    _midpoints_and_widths,
)
gompertz = Curve(
    "gompertz",
    "asymptote * exp(-exp(-rate * (x - inflection)))",
    ["asymptote"],
    ["inflection", "rate"],
    _midpoints_and_rates,
)
exp_decay = Curve(
    "exp_decay",
    "asymptote + (initial - asymptote) * exp(-rate * x)",
    ["asymptote", "initial"],
    ["rate"],
    _rates,
)
