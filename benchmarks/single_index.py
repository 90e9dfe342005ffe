"""The single-index varying-coefficient model, on the design with p = q = 10."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.designs import Array, sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import PenalizedSIVC

GRID = np.linspace(-1, 1, 41)


@dataclass(frozen=True)
class IndexDraw:
    """A data set of one of the cases."""

    y: Array
    X: Array
    Z: Array
    beta: Array
    case: str

    def functions(self, u: Array) -> Array:
        return _functions(u, self.case)

    def fit(self, **options: Any) -> Any:
        return PenalizedSIVC(self.y, self.X, self.Z).fit(**options)


def _functions(u: Array, case: str) -> Array:
    table = np.zeros((len(u), 10))
    table[:, :3] = np.column_stack([1 + 3 * u**2, 2 * np.cos(np.pi * u), 2 * np.sin(np.pi * u)])
    if "even" in case:
        table[:, 2] = 0
    if "fast" in case:
        table[:, :3] = np.column_stack(
            [2 * np.sin(2 * np.pi * u), 2 * np.cos(2 * np.pi * u), 0 * u]
        )
    return table


def draw(rng: Generator, n: int = 400, case: str = "normal") -> IndexDraw:
    beta = (
        sparse(10, 0, 0, 0, 1, 0, 0, -2, 0, 0, 2) / 3 if "even" in case else sparse(10, 1, 2, 2) / 3
    )
    X, lags = rng.uniform(-1, 1, (n, 10)), np.abs(np.subtract.outer(range(9), range(9)))
    Z = with_constant(rng.normal(size=(n, 9)) @ np.linalg.cholesky(0.5**lags).T)
    errors = 0.5 * (rng.standard_t(3, n) if "t(3)" in case else rng.normal(size=n))
    if "heteroskedastic" in case:
        errors *= 0.4 + 1.2 * np.abs(X[:, 0])
    if "gross" in case:
        errors = np.where(rng.random(n) < 0.1, rng.normal(10, 3, n), errors)
    y = (_functions(X @ beta, case) * Z).sum(axis=1) + errors
    if "leverage" in case:
        X[: n // 20] += 5
        Z[n // 20 : n // 10, 1:] += 8
    return IndexDraw(y, X, Z, beta, case)


def angle(estimate: Array, truth: Array) -> float:
    return float(np.degrees(np.arccos(min(abs(estimate @ truth), 1))))


def _accuracy(result: Any, beta: Array, functions: Array) -> tuple[float, float]:
    # A false first variable can flip the index's sign, and with it the functions' argument.
    misses = result.coefficient_functions(GRID * np.sign(result.params @ beta)) - functions
    return angle(result.params, beta), float(np.sqrt((misses**2).sum(axis=1).mean()))


def _recovery(n: int, case: str, rng: Generator) -> dict[str, float]:
    data = draw(rng, n, case)
    functions = data.functions(GRID)
    variables, active = data.beta != 0, functions.any(axis=0)
    result, squares = data.fit(), data.fit(loss="ls")
    oracle = PenalizedSIVC(data.y, data.X[:, variables], data.Z[:, active]).fit(
        penalty=None, start_params=data.beta[variables]
    )
    scores = {"failed": not result.converged, "warned": bool(result.findings)}
    for label, fit in (("", result), ("ls ", squares)):
        scores[f"{label}beta"] = (fit.selected == variables).all()
        scores[f"{label}g"] = (fit.selected_functions == active).all()
    scores["angle"], scores["RASE"] = _accuracy(result, data.beta, functions)
    scores["oracle angle"], scores["oracle RASE"] = _accuracy(
        oracle, data.beta[variables], functions[:, active]
    )
    return scores


def recovery(runner: Runner) -> list[Row]:
    """Default settings, 200 draws: exact supports, and medians beside the oracle's."""
    cases = [
        (200, "normal"),
        (200, "t(3)"),
        (200, "gross"),
        (400, "gross"),
        (200, "even, gross"),
        (200, "leverage"),
        (100, "gross"),
    ]
    rows = []
    for n, case in cases:
        results = runner.run(f"index {n} {case}", partial(_recovery, n, case), 200)
        middle = results.median()
        rows.append(
            {
                "n, case": f"{n}, {case}",
                "support: index / g": f"{share(results['beta'])} / {share(results['g'])}",
                "least squares": f"{share(results['ls beta'])} / {share(results['ls g'])}",
                "angle / oracle's": f"{middle['angle']:.2f} / {middle['oracle angle']:.2f}",
                "RASE / oracle's": f"{middle['RASE']:.3f} / {middle['oracle RASE']:.3f}",
                "warned": share(results["warned"]),
                "failed": failures(results),
            }
        )
    return rows


def _coverage(n: int, case: str, rng: Generator) -> dict[str, float]:
    data = draw(rng, n, case)
    result = data.fit()
    sign, u = (
        np.sign(result.params @ data.beta),
        np.quantile(data.X @ data.beta, np.linspace(0.05, 0.95, 19)),
    )
    (low, high), (lower, upper) = result.conf_int().T, result.function_bands(sign * u)
    functions, found = data.functions(u), angle(result.params, data.beta) < 5
    return {
        "failed": not result.converged,
        "beta": ((low <= sign * data.beta) & (sign * data.beta <= high))[data.beta != 0].mean(),
        "bands": ((lower <= functions) & (functions <= upper))[:, functions.any(axis=0)].mean(),
        "found": found,
        "silent": not found and not result.findings,
    }


def coverage(runner: Runner) -> list[Row]:
    """200 draws. Bands are pointwise, over the central 90% of the index."""
    rows = []
    for n, case in [
        (400, "normal"),
        (400, "gross"),
        (400, "heteroskedastic"),
        (400, "fast"),
        (200, "fast"),
    ]:
        results = runner.run(f"bands {n} {case}", partial(_coverage, n, case), 200)
        rows.append(
            {
                "n, case": f"{n}, {case}",
                "index coverage": mean(results["beta"]),
                "band coverage": mean(results["bands"]),
                "within 5 degrees": share(results["found"]),
                "wrong, no warning": share(results["silent"]),
                "failed": failures(results),
            }
        )
    return rows


TABLES = [recovery, coverage]
