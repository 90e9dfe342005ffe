"""Small samples, uneven spread and miscoded rows: are good rows kept, and do intervals hold?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.designs import ERRORS, Array, sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import PenalizedModalNLS, PenalizedNLS, cobb_douglas
from tests.reference import load


@dataclass(frozen=True)
class Case:
    """A formula with its data and true parameters. The rows in `bad` are gross errors."""

    formula: str
    data: dict[str, Array]
    truth: dict[str, float]
    bad: tuple[int, ...] = ()
    linear: bool = False

    def fit(self, model: Any = PenalizedModalNLS) -> Any:
        start = None if self.linear else {name: 0.8 * value for name, value in self.truth.items()}
        return model.from_formula(self.formula, self.data, start=start).fit(None)


def logistic(rng: Generator, outliers: int = 0) -> Case:
    x, bad = np.arange(22.0), tuple(rng.choice(22, outliers, replace=False))
    y = 400 / (1 + np.exp((16 - x) / 3.5)) * (1 + 0.04 * rng.normal(size=22))
    y[list(bad)] *= 2
    return Case(
        "y ~ a / (1 + exp((b - x) / c))", {"x": x, "y": y}, {"a": 400, "b": 16, "c": 3.5}, bad
    )


def exponential(rng: Generator) -> Case:
    x = np.arange(15.0)
    y = 5 * np.exp(0.4 * x) * (1 + 0.1 * rng.normal(size=15))
    return Case("y ~ a * exp(b * x)", {"x": x, "y": y}, {"a": 5, "b": 0.4})


def power_law(rng: Generator) -> Case:
    x = np.geomspace(1, 1000, 13)
    y = 3 * x**0.75 * (1 + 0.1 * rng.normal(size=13))
    return Case("y ~ a * x**b", {"x": x, "y": y}, {"a": 3, "b": 0.75})


def poisson_peak(rng: Generator) -> Case:
    x = np.linspace(0, 20, 40)
    y = rng.poisson(10 + 400 * np.exp(-(((x - 10) / 2) ** 2) / 2))
    truth = {"c": 10.0, "a": 400.0, "m": 10.0, "s": 2.0}
    return Case("y ~ c + a * exp(-((x - m) / s)**2 / 2)", {"x": x, "y": y}, truth)


def noisy_group(rng: Generator) -> Case:
    x, d = rng.normal(size=400), 1.0 * (np.arange(400) < 40)
    y = 1 + x + rng.normal(size=400) * (1 + 9 * d)
    return Case("y ~ x + d", {"x": x, "d": d, "y": y}, {"x": 1, "d": 0}, linear=True)


def along_a_column(rng: Generator) -> Case:
    x, z = rng.normal(size=400), rng.lognormal(size=400)
    y = 1 + x + z * rng.normal(size=400)
    return Case("y ~ x + z", {"x": x, "z": z, "y": y}, {"x": 1, "z": 0}, linear=True)


def constant(rng: Generator, n: int, curved: bool, errors: str = "normal") -> Case:
    x, z, e = np.linspace(0, 3, n), rng.lognormal(0, 0.5, n), ERRORS[errors](rng, n)
    if curved:
        return Case("y ~ a * exp(b * x)", {"x": x, "y": 5 * np.exp(x) + e}, {"a": 5, "b": 1})
    data = {"x": x, "z": z, "y": 5 + 3 * x + z + e}
    return Case("y ~ x + z", data, {"x": 3, "z": 1}, linear=True)


UNEVEN: dict[str, Callable[[Generator], Case]] = {
    "logistic, 4% noise, n = 22": logistic,
    "the same with two gross outliers": partial(logistic, outliers=2),
    "exponential, 10% noise, n = 15": exponential,
    "power law, 10% noise, n = 13": power_law,
    "Poisson peak, n = 40": poisson_peak,
    "40 of 400 rows with 10 times the spread": noisy_group,
    "proportional to a lognormal column, n = 400": along_a_column,
}
EVEN: dict[str, Callable[[Generator], Case]] = {
    f"constant, {'curve' if curved else 'line'}, {law}, n = {n}": partial(
        constant, n=n, curved=curved, errors=law
    )
    for n, curved, law in [
        (12, True, "normal"),
        (15, False, "normal"),
        (25, True, "mixture"),
        (40, False, "t(3)"),
        (100, True, "t(3)"),
        (100, False, "normal"),
    ]
}


def _score(design: Callable[[Generator], Case], rng: Generator) -> dict[str, float]:
    case = design(rng)
    result, names, truth = case.fit(), list(case.truth), np.array(list(case.truth.values()))
    low, high = result.conf_int().loc[names].to_numpy().T
    return {
        "failed": not result.converged,
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "flagged": np.delete(result.outliers.to_numpy(), case.bad).mean(),
        "warned": any(type(w).__name__ == "RejectionWarning" for w in result.findings),
    }


def spread(runner: Runner) -> list[Row]:
    """No penalty, 500 draws. Under t(3) and mixture errors, some rows really are outliers."""
    rows = []
    for name, design in (UNEVEN | EVEN).items():
        results = runner.run(name, partial(_score, design), 500)
        rows.append(
            {
                "spread": name,
                "rows flagged": share(results["flagged"]),
                "coverage": mean(results["coverage"]),
                "RejectionWarning": share(results["warned"]),
                "failed": failures(results),
            }
        )
    return rows


@cache
def _equipment() -> Array:
    return load("Equipment")[["capital", "labor"]].to_numpy()


def _constant_returns(copies: int, rng: Generator) -> dict[str, float]:
    X = np.tile(_equipment(), (copies, 1))
    y = cobb_douglas(X, [6, 0.25, 0.75]) * rng.lognormal(0, 0.2, len(X))
    fits = {"modal": PenalizedModalNLS, "least squares": PenalizedNLS}
    tests = {
        k: model(y, X, cobb_douglas).fit(None).t_test("x1 + x2 = 1") for k, model in fits.items()
    }
    return {name: test.pvalue < 0.05 for name, test in tests.items()}


def returns_to_scale(runner: Runner) -> list[Row]:
    """How often true constant returns are rejected at 5%, in 500 draws."""
    rows = []
    for copies in (1, 2):
        results = runner.run(f"returns {copies}", partial(_constant_returns, copies), 500)
        rates = {name: share(results[name]) for name in ("modal", "least squares")}
        rows.append({"n": str(25 * copies), **rates, "failed": failures(results)})
    return rows


def miscoded_count(rng: Generator, rows: int = 8) -> bool:
    x = rng.poisson(0.6, 400) * 1.0
    y = x + rng.normal(size=400)
    x[:rows] = 99
    return bool(abs(PenalizedModalNLS(y, with_constant(x)).fit().params[1] - 1) < 0.25)


def miscoded_row(rng: Generator, rows: int = 1) -> bool:
    X = rng.normal(12, 3, (400, 4))
    y = 0.07 * X[:, 0] + rng.normal(size=400)
    X[:rows, 0] = 99
    return bool(PenalizedModalNLS(y, with_constant(X)).fit().selected[1])


def small_cluster(rng: Generator, rows: int = 4) -> bool:
    X = rng.normal(size=(20, 5))
    y = X @ sparse(5, 2, 1) + 0.7 * rng.normal(size=20)
    X[:rows], y[:rows] = rng.normal(sparse(5, 8), 0.2, (rows, 5)), rng.normal(0, 0.2, rows)
    return bool(abs(PenalizedModalNLS(y, with_constant(X)).fit(None).params[1] - 2) < 0.6)


def miscodes(runner: Runner) -> list[Row]:
    """The share of 300 draws that succeed, with the bad rows and without them."""
    cases = {
        "8 of 400 counts coded 99: slope within 0.25": miscoded_count,
        "1 of 400 rows coded 99: a slope with t = 4 is kept": miscoded_row,
        "4 of 20 rows far out, 6 parameters: slope within 0.6": small_cluster,
    }
    rows = []
    for name, trial in cases.items():
        results = runner.run(name, partial(_with_and_without, trial), 300)
        rates = {key: share(results[key]) for key in ("miscoded", "clean")}
        rows.append({"case": name, **rates, "failed": failures(results)})
    return rows


def _with_and_without(trial: Callable[..., bool], rng: Generator) -> dict[str, float]:
    return {"miscoded": trial(rng), "clean": trial(rng, 0)}


TABLES = [spread, returns_to_scale, miscodes]
