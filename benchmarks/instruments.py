"""Instruments: bias, coverage and precision for many kinds of endogenous variable."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.designs import Array
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, share
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel, linear

#: The endogenous variable, from the sum of the instrument's part and a normal error.
KINDS: dict[str, Callable[[Generator, Array], Array]] = {
    "normal": lambda rng, latent: latent,
    "lognormal": lambda rng, latent: np.exp(latent / 2),
    "censored": lambda rng, latent: np.maximum(latent + 0.5, 0),
    "count": lambda rng, latent: rng.poisson(np.exp(0.4 * latent)),
    "binary": lambda rng, latent: 1.0 * (latent > 0),
}
ERRORS = ("symmetric", "skewed", "uneven")
MODELS = ("linear", "exp + error", "exp x error")
FORMULA = "y ~ x + noise + [d ~ z]"


@dataclass(frozen=True)
class Design:
    """The error is correlated 0.8 with d's. In the column `gross`, 8% of the values are far off."""

    model: str = "linear"
    kind: str = "normal"
    errors: str = "symmetric"
    gross: str = ""
    n: int = 1000
    strength: float = 1.0
    cluster: int = 1

    @property
    def effect(self) -> float:
        return 1.0 if self.model == "linear" else 0.3

    def draw(self, rng: Generator) -> pd.DataFrame:
        groups = np.arange(self.n) // self.cluster
        shared = rng.normal(size=(5, self.n))[:, groups]
        x, noise, z, v, e = (rng.normal(size=(5, self.n)) + shared) / 2**0.5
        d = KINDS[self.kind](rng, self.strength * z + 0.3 * x + v)
        u = 0.8 * v + 0.6 * e
        if self.errors == "skewed":
            u = (np.exp(0.6 * u) - np.exp(0.18)) / 0.8
        if self.errors == "uneven":
            u *= np.exp(0.3 * x) * (0.5 + 0.5 * np.abs(z))
        index = 1 + self.effect * (d + x)
        y = {"linear": index + u, "exp + error": np.exp(index) + 0.5 * u}
        y["exp x error"] = np.exp(index + 0.3 * u)
        table = pd.DataFrame({"y": y[self.model], "d": d, "x": x, "noise": noise, "z": z})
        if self.gross:
            table[self.gross] += (rng.random(self.n) < 0.08) * rng.normal(0, 15, self.n)
        return table.assign(group=groups)

    def fit(self, table: pd.DataFrame, model: Any = PenalizedModalNLS, **options: Any) -> Any:
        if self.cluster > 1:
            options |= {"cov_type": "cluster", "cov_kwds": {"groups": "group"}}
        g = linear if self.model == "linear" else expmodel
        return model.from_formula(FORMULA, table, g).fit(**options)

    def peer(self, table: pd.DataFrame) -> Any:
        """2SLS, Amemiya's estimator or Mullahy's, which cannot take a negative response."""
        multiplied = self.model == "exp x error"
        table = table.assign(y=table.y.abs()) if multiplied else table
        variance = "gamma" if multiplied else "constant"
        return self.fit(table, PenalizedNLS, penalty=None, variance=variance)


def _trial(design: Design, rng: Generator) -> dict[str, float]:
    table = design.draw(rng)
    result = design.fit(table)
    low, high = result.conf_int().loc["d"]
    found = {
        "error": result.params["d"] - design.effect,
        "bse": result.bse["d"],
        "coverage": low <= design.effect <= high,
        "failed": not result.converged,
    }
    return found | {"peer": design.peer(table).params["d"] - design.effect}


def _run(runner: Runner, design: Design) -> pd.DataFrame:
    return runner.run(str(design), partial(_trial, design), 500)


def _rmse_ratio(results: pd.DataFrame) -> float:
    return float(((results["error"] ** 2).mean() / (results["peer"] ** 2).mean()) ** 0.5)


def kinds(runner: Runner) -> list[Row]:
    """Over five kinds of d: the largest bias in standard errors, and the range of coverage."""
    rows = []
    for model, errors in product(MODELS, ERRORS):
        found = [_run(runner, Design(model, kind, errors)) for kind in KINDS]
        biases = [abs(results["error"].mean()) / results["bse"].mean() for results in found]
        covered = [results["coverage"].mean() for results in found]
        ratios = list(map(_rmse_ratio, found))
        rows.append(
            {
                "model": model,
                "errors": errors,
                "bias / error": f"{max(biases):.2f}",
                "coverage": f"{min(covered):.3f} to {max(covered):.3f}",
                "RMSE / peer's": f"{min(ratios):.2f} to {max(ratios):.2f}",
                "failed": failures(pd.concat(found)),
            }
        )
    return rows


def gross(runner: Runner) -> list[Row]:
    """A normal d, with 8% gross errors in one column. 500 draws."""
    rows = []
    for model, column in product(MODELS, ("", "y", "d", "z")):
        results = _run(runner, Design(model, gross=column))
        rows.append(
            {
                "model": model,
                "gross errors in": column or "nothing",
                "RMSE": f"{(results['error'] ** 2).mean() ** 0.5:.4f}",
                "over the peer's": f"{_rmse_ratio(results):.2f}",
                "coverage": share(results["coverage"]),
                "failed": failures(results),
            }
        )
    return rows


def _weak(design: Design, rng: Generator) -> dict[str, float]:
    result = design.fit(design.draw(rng))
    limits = {method: result.conf_int(method=method).loc["d"] for method in ("auto", "wald")}
    return {method: low <= design.effect <= high for method, (low, high) in limits.items()} | {
        "set": _accepts(result, design.effect),
        "bounded": np.isfinite(limits["auto"]).all(),
        "F": result.instrument_tests.first_stage_f["d"],
        "failed": not result.converged,
    }


def _accepts(result: Any, value: float) -> bool:
    """Say whether the default set holds the value, and not only its outer ends."""
    low, high = result.conf_int().loc["d"]
    return (
        all(test.pvalue(value) > 0.05 for test in result.default_tests.values())
        and low <= value <= high
    )


def weak(runner: Runner) -> list[Row]:
    """Weak instruments at n = 500: coverage of the default interval, its set, and Wald's."""
    rows = []
    for f, (column, cluster) in product((2, 5), (("", 1), ("y", 1), ("", 10), ("y", 10))):
        # Rows within a cluster are correlated 0.5, in z and in the errors.
        strength = ((f - 1) * (1 + 0.25 * (cluster - 1)) / 500) ** 0.5
        design = Design(gross=column, n=500, strength=strength, cluster=cluster)
        results = runner.run(str(design), partial(_weak, design), 400)
        rows.append(
            {
                "mean F": f"{results['F'].mean():.1f}",
                "outliers": "8%" if column else "none",
                "clusters": str(500 // cluster) if cluster > 1 else "none",
                "default": share(results["auto"]),
                "its set": share(results["set"]),
                "Wald": share(results["wald"]),
                "bounded": share(results["bounded"]),
                "failed": failures(results),
            }
        )
    return rows


TABLES = [kinds, gross, weak]
