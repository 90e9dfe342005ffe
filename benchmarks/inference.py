"""Coverage and size under dependent rows and under confounding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from benchmarks.designs import Array, Draw, sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import MeanFunction, PenalizedModalNLS, expmodel, linear

Noise = Callable[[Generator, int], Array]
GROUPS = np.repeat(np.arange(50), 20)


def _independent(rng: Generator, columns: int) -> Array:
    return rng.normal(size=(1000, columns))


def _clustered(rng: Generator, columns: int) -> Array:
    return (rng.normal(size=(50, columns))[GROUPS] + _independent(rng, columns)) / 2**0.5


def _autocorrelated(rng: Generator, columns: int) -> Array:
    return lfilter([0.75**0.5], [1, -0.5], rng.normal(size=(1050, columns)), axis=0)[50:]


DEPENDENCE: dict[str, tuple[Noise, dict[str, Any]]] = {
    "independent, HC3": (_independent, {}),
    "50 clusters of 20": (_clustered, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
    "AR(1), HAC": (_autocorrelated, {"cov_type": "HAC"}),
}


def _dependent(
    noise: Noise, g: MeanFunction, variance: float, options: dict[str, Any], rng: Generator
) -> dict[str, float]:
    X, beta = (
        with_constant(variance**0.5 * noise(rng, 12)),
        sparse(13, 0.5, 1, 2 / 3, 0.5),
    )
    errors = np.where(rng.random(1000) < 0.1, rng.normal(0, 9, 1000), noise(rng, 1)[:, 0])
    draw = Draw(g(X, beta) + errors, X, g, beta, fixed=1)
    larger, smaller = (PenalizedModalNLS(draw.y, X[:, :k], g).fit(None, **options) for k in (5, 4))
    return {
        **draw.score(draw.fit(**options)),
        "wald": larger.wald_test("x4 = 0").pvalue < 0.05,
        "compare": larger.compare_restricted(smaller).pvalue < 0.05,
    }


def dependence(runner: Runner) -> list[Row]:
    """n = 1000, p = 12, 10% gross errors, 500 draws. The tests are of one true zero, at 5%."""
    rows = []
    for name, (noise, options) in DEPENDENCE.items():
        for g, variance in ((linear, 1.0), (linear, 0.5), (expmodel, 0.5)):
            results = runner.run(
                f"{name} {g} {variance}", partial(_dependent, noise, g, variance, options), 500
            )
            rows.append(
                {
                    "rows": name,
                    "g, var(x)": f"{g.name}, {variance:g}",
                    "coverage": mean(results["coverage"]),
                    "IC": f"{results['IC'].mean():.3f}",
                    "noise kept": share(results["noise"]),
                    "wald_test": share(results["wald"]),
                    "compare_restricted": share(results["compare"]),
                    "failed": failures(results),
                }
            )
    return rows


def _confounded(control: float, reps: int, rng: Generator) -> dict[str, float]:
    X = rng.normal(size=(400, 12))
    X[:, 1] = 0.8 * X[:, 0] + 0.6 * X[:, 1]
    y = X @ sparse(12, 0.5, control) + rng.normal(size=400)
    plain = PenalizedModalNLS(y, X).fit()
    intervals = {"sandwich": plain, "focus": PenalizedModalNLS(y, X, focus=["x1"]).fit()}
    if reps:
        intervals = {"bootstrap": plain.bootstrap(reps, progress=False)}
    limits = {name: result.conf_int()[0] for name, result in intervals.items()}
    return {name: low <= 0.5 <= high for name, (low, high) in limits.items()}


def confounding(runner: Runner) -> list[Row]:
    """Coverage of a treatment's 95% interval: 500 draws, or 100 with 100 bootstrap replicates."""
    rows = []
    for control in (0, 0.1, 0.2, 0.3):
        results = runner.run(f"control {control}", partial(_confounded, control, 0), 500)
        resampled = runner.run(f"control {control}", partial(_confounded, control, 100), 100)
        rows.append(
            {
                "control's coefficient": str(control),
                "sandwich": mean(results["sandwich"]),
                "bootstrap": mean(resampled["bootstrap"]),
                "focus": mean(results["focus"]),
                "failed": failures(results),
            }
        )
    return rows


TABLES = [dependence, confounding]
