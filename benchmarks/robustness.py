"""The default fit on contaminated, heteroskedastic and skewed data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.optimize import least_squares

from benchmarks.designs import (
    ERRORS,
    Draw,
    contaminate,
    correlated,
    moderate,
    paper,
    sparse,
    with_constant,
)
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import PenalizedNLS, expmodel, linear

Design = Callable[[Generator], Draw]
SUCCESS = 0.25


def vertical(rng: Generator, part: float, level: float = 30, n: int = 400, p: int = 12) -> Draw:
    return contaminate(rng, paper(rng, n, p), part, level)


def leverage(rng: Generator, part: float, n: int = 400, p: int = 12) -> Draw:
    return contaminate(rng, paper(rng, n, p), part, 0, sparse(p, 3, 1))


def false_signal(rng: Generator, part: float, n: int = 400, p: int = 12) -> Draw:
    return contaminate(rng, paper(rng, n, p), part, 25, sparse(p, 0, 0, 0, 0, 0, 3))


def _random_direction(rng: Generator, rho: float) -> Draw:
    direction = rng.normal(size=12)
    return contaminate(
        rng, correlated(rng, rho=rho), 0.15, 25, 3.2 * direction / np.linalg.norm(direction)
    )


def _against_correlation(rng: Generator) -> Draw:
    """No single column shows this cluster: each of its values is within 1.5 standard deviations."""
    return contaminate(rng, correlated(rng, rho=0.8), 0.15, 12, (-1.0) ** np.arange(12))


def _wrong_units(rng: Generator) -> Draw:
    draw = paper(rng)
    draw.X[:20, rng.integers(6)] *= 100
    return draw


def _linear_leverage(rng: Generator) -> Draw:
    draw = moderate(rng)
    draw = replace(draw, y=draw.y + 3 * draw.X @ draw.truth, truth=4 * draw.truth)
    return contaminate(rng, draw, 0.2, 0, sparse(12, 4, 2))


CONTAMINATED: dict[str, Design] = {
    "vertical, 40%": partial(vertical, part=0.4),
    "vertical at y = 8, 30%": partial(vertical, part=0.3, level=8),
    "leverage, 10%": partial(leverage, part=0.1),
    "leverage, 20%": partial(leverage, part=0.2),
    "leverage, 30%": partial(leverage, part=0.3),
    "leverage, 40%": partial(leverage, part=0.4),
    "false signal, 30%": partial(false_signal, part=0.3),
    "correlated (0.5), random direction, 15%": partial(_random_direction, rho=0.5),
    "correlated (0.8), against the correlation, 15%": _against_correlation,
    "one column 100 times too large, 5%": _wrong_units,
    "linear, leverage, 20%": _linear_leverage,
    "leverage at n = 100, p = 9, 10%": partial(leverage, part=0.1, n=100, p=9),
    "leverage at n = 60, p = 9, 10%": partial(leverage, part=0.1, n=60, p=9),
}


def _contaminated(design: Design, rng: Generator) -> dict[str, float]:
    draw = design(rng)
    peer = least_squares(
        lambda b: np.clip(draw.g(draw.X, b), -1e100, 1e100) - draw.y, 0 * draw.truth, loss="cauchy"
    )
    return {**draw.score(draw.fit()), "peer": np.abs(peer.x - draw.truth).max()}


def contamination(runner: Runner) -> list[Row]:
    """The share of 200 draws with every coefficient within 0.25 of the truth."""
    rows = []
    for name, design in CONTAMINATED.items():
        results = runner.run(name, partial(_contaminated, design), 200)
        rows.append(
            {
                "contamination": name,
                "success": share(results["worst"] < SUCCESS),
                "exact support": share((results["noise"] == 0) & (results["IC"] == 0)),
                "scipy, Cauchy loss": share(results["peer"] < SUCCESS),
                "failed": failures(results),
            }
        )
    return rows


def _clean(design: Design, rng: Generator) -> dict[str, float]:
    draw = design(rng)
    result = draw.fit(penalty=None)
    squares = draw.score(draw.fit(PenalizedNLS, penalty=None))["squares"]
    return {**draw.score(result), "least squares": squares, "outliers": result.outliers.mean()}


def efficiency(runner: Runner) -> list[Row]:
    """Clean normal errors and no penalty, 1000 draws: least squares' squared error over ours."""
    cases: dict[str, Design] = {
        "expmodel, n = 400, p = 12": paper,
        "linear, n = 400, p = 12": moderate,
        "expmodel, n = 100, p = 9": partial(paper, n=100, p=9),
        "linear, n = 40, p = 3": partial(moderate, n=40, p=3),
        "linear, n = 15, p = 3": partial(moderate, n=15, p=3),
    }
    rows = []
    for name, design in cases.items():
        results = runner.run(name, partial(_clean, design), 1000)
        rows.append(
            {
                "design": name,
                "efficiency": f"{results['least squares'].sum() / results['squares'].sum():.3f}",
                "coverage": mean(results["coverage"]),
                "rows flagged": f"{results['outliers'].mean():.4f}",
                "failed": failures(results),
            }
        )
    return rows


def _multiplicative(rng: Generator) -> Draw:
    X, beta = with_constant(rng.normal(scale=0.7, size=(1000, 8))), sparse(9, 1, 0.5, 0.35, 0.25)
    return Draw(np.exp(X @ beta + 0.5 * rng.normal(size=1000)), X, expmodel, beta, fixed=1)


def _heteroskedastic(rng: Generator) -> Draw:
    draw = paper(rng)
    level = np.exp(draw.X @ draw.truth)
    spread = 0.5 * np.sqrt(level) * (1 + 0.5 * np.abs(draw.X[:, 0]))
    return replace(draw, y=level + spread * rng.normal(size=400))


def _either_sign(rng: Generator) -> Draw:
    X, beta = with_constant(rng.normal(size=(400, 8))), sparse(9, -0.5, 1, 1, 0.5)
    return Draw(X @ beta + np.exp(0.4 * X @ beta) * rng.normal(size=400), X, linear, beta, fixed=1)


def _spread(design: Design, rng: Generator) -> dict[str, float]:
    draw = design(rng)
    result = draw.fit()
    return {**draw.score(result), "range": np.divide(*np.quantile(result.row_scale, [0.9, 0.1]))}


def spread(runner: Runner) -> list[Row]:
    """Default settings, 500 draws: the median ratio of row_scale's deciles, and the slopes."""
    cases: dict[str, Design] = {
        "multiplicative lognormal": _multiplicative,
        "grows with the fit and a column": _heteroskedastic,
        "grows with a fit of either sign": _either_sign,
        **{f"constant, {law}": partial(paper, errors=law) for law in ERRORS},
    }
    rows = []
    for name, design in cases.items():
        results = runner.run(name, partial(_spread, design), 500)
        rows.append(
            {
                "spread": name,
                "fitted range": f"{results['range'].median():.2f}",
                "relative bias": mean(results["bias"]),
                "coverage": mean(results["coverage"]),
                "noise kept": share(results["noise"]),
                "failed": failures(results),
            }
        )
    return rows


def _dummy(rows: int, effect: float, spread: float, rng: Generator) -> dict[str, float]:
    draw, member = moderate(rng), np.arange(400) < rows
    noise = (draw.y - draw.X @ draw.truth) * np.where(member, spread, 1)
    y, X = 2 * draw.X @ draw.truth + effect * member + noise, with_constant(draw.X)
    result = Draw(y, np.column_stack([X, member]), linear, draw.truth).fit()
    return {"failed": not result.converged, "kept": result.selected[-1]}


def dummies(runner: Runner) -> list[Row]:
    """How often a group's dummy is kept, in 500 draws of a linear model with 400 rows."""
    rows = []
    for size, effect, ratio in [
        (200, 0, 3),
        (80, 0, 3),
        (20, 0, 3),
        (4, 0, 1),
        (4, 10, 1),
        (20, 10, 1),
    ]:
        results = runner.run(f"dummy {size} {effect}", partial(_dummy, size, effect, ratio), 500)
        rows.append(
            {
                "rows in the group": str(size),
                "its effect": str(effect),
                "its spread": str(ratio),
                "kept": share(results["kept"]),
                "failed": failures(results),
            }
        )
    return rows


def _skewed(bandwidth: str, rng: Generator) -> dict[str, float]:
    x = rng.random(5000)
    errors = np.where(rng.random(5000) < 0.5, rng.normal(-1, 2.5, 5000), rng.normal(1, 0.5, 5000))
    draw = Draw(1 + 3 * x + (1 + 2 * x) * errors, with_constant(x), linear, np.array([2.0, 5.0]))
    result = draw.fit(bandwidth=bandwidth)
    return {**draw.score(result), "intercept": result.params[0], "slope": result.params[1]}


def mode(runner: Runner) -> list[Row]:
    """Skewed errors, n = 5000, 200 draws. The mean is 1 + 3x and the mode about 2 + 5x."""
    rows = []
    for bandwidth in ("auto", "mode"):
        results = runner.run("skewed", partial(_skewed, bandwidth), 200)
        estimates = {name: mean(results[name]) for name in ("intercept", "slope")}
        rows.append({"bandwidth": bandwidth, **estimates, "failed": failures(results)})
    return rows


TABLES = [contamination, efficiency, spread, dummies, mode]
