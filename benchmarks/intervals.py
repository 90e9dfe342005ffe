"""Whether default intervals hold: after selection, under skew, and for new rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from benchmarks import designs
from benchmarks.designs import ERRORS, Array, sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import MeanFunction, PenalizedModalNLS, PenalizedNLS, expmodel, linear

EFFECT = 0.5


@dataclass(frozen=True)
class Confounded:
    """A data set whose first column has the coefficient `EFFECT`."""

    y: Array
    X: Array
    g: MeanFunction = linear
    options: dict[str, Any] = field(default_factory=dict)

    def fit(self, focus: bool = False, **options: Any) -> Any:
        model = PenalizedModalNLS(self.y, self.X, self.g, focus=["x1"] if focus else None)
        return model.fit(**self.options, **options)


def _pair(X: Array, correlation: float) -> Array:
    X[:, 1] = correlation * X[:, 0] + (1 - correlation**2) ** 0.5 * X[:, 1]
    return X


def one_control(correlation: float, t: float, rng: Generator) -> Confounded:
    """The control's coefficient is `t` of its own standard errors."""
    X = _pair(rng.normal(size=(400, 12)), correlation)
    beta = sparse(12, EFFECT, t / (400 * (1 - correlation**2)) ** 0.5)
    return Confounded(X @ beta + rng.normal(size=400), X)


def weak_controls(count: int, size: float, n: int, rng: Generator) -> Confounded:
    """Every control has this coefficient, in the response and in the treatment."""
    Z = rng.normal(size=(n, count))
    x = size * Z.sum(axis=1) + rng.normal(size=n)
    return Confounded(EFFECT * x + size * Z.sum(axis=1) + rng.normal(size=n), np.c_[x, Z])


def _lagged(rng: Generator, n: int, p: int, rho: float) -> Array:
    return lfilter([(1 - rho**2) ** 0.5], [1, -rho], rng.normal(size=(n, p + 30)))[:, 30:]


def decaying(rng: Generator) -> Confounded:
    X = _lagged(rng, 400, 30, 0.6)
    return Confounded(X @ (EFFECT / np.arange(1, 31) ** 1.5) + rng.normal(size=400), X)


def wide(rng: Generator) -> Confounded:
    X = _lagged(rng, 200, 300, 0.7)
    return Confounded(X @ sparse(300, EFFECT, 0.2, 0, 0, 0, 0, 1) + rng.normal(size=200), X)


def exponential(rng: Generator) -> Confounded:
    X = 0.5**0.5 * _pair(rng.normal(size=(400, 12)), 0.8)
    y = np.exp(X @ sparse(12, EFFECT, 0.12, 2 / 3)) + rng.normal(size=400)
    return Confounded(y, X, expmodel)


def clustered(rng: Generator) -> Confounded:
    groups = np.arange(600) // 12
    noise = (rng.normal(size=(50, 13))[groups] + rng.normal(size=(600, 13))) / 2**0.5
    X = _pair(noise[:, 1:], 0.8)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    return Confounded(X @ sparse(12, EFFECT, 0.25) + noise[:, 0], X, linear, options)


OTHER_DESIGNS: dict[str, Callable[[Generator], Confounded]] = {
    "20 weak confounders": partial(weak_controls, 20, 0.1, 400),
    "30 weak confounders, n = 500": partial(weak_controls, 30, 0.12, 500),
    "30 decaying coefficients": decaying,
    "200 x 300": wide,
    "expmodel": exponential,
    "50 clusters": clustered,
}


def _covers(design: Callable[[Generator], Confounded], rng: Generator) -> dict[str, float]:
    """Coverage is that of a kept coefficient: a dropped one has no interval."""
    draw = design(rng)
    default, focus = draw.fit(), draw.fit(focus=True)
    half, miss = np.diff(default.conf_int()[0])[0] / 2, abs(default.params[0] - EFFECT)
    narrower = default.reported.plain_errors[0] / default.bse[0]
    found = {"default": miss <= half, "theorem": miss <= half * narrower, "width": 1 / narrower}
    low, high = focus.conf_int()[0]
    return {**(found if default.selected[0] else {}), "focus": low <= EFFECT <= high}


def control(runner: Runner) -> list[Row]:
    """One correlated control among 12 columns: default coverage, and with focus. 500 draws."""
    rows = []
    for correlation in (0.3, 0.5, 0.65, 0.8, 0.95):
        row = {"correlation": str(correlation)}
        for t in range(5):
            trial = partial(_covers, partial(one_control, correlation, t))
            results = runner.run(f"control {correlation} {t}", trial, 500)
            row[f"t = {t}"] = f"{results['default'].mean():.3f}, {share(results['focus'])}"
        rows.append(row)
    return rows


def confounders(runner: Runner) -> list[Row]:
    """Coverage of the first column's coefficient, in 500 draws."""
    rows = []
    for name, design in OTHER_DESIGNS.items():
        results = runner.run(name, partial(_covers, design), 500)
        rows.append(
            {
                "design": name,
                "default": mean(results["default"]),
                "allowance=False": mean(results["theorem"]),
                "width": f"{results['width'].mean():.2f}",
                "focus": share(results["focus"]),
                "failed": failures(results),
            }
        )
    return rows


def _widths(n: int, p: int, errors: str, rng: Generator) -> dict[str, float]:
    draw = designs.paper(rng, n, p, errors)
    default, plain = draw.fit(), draw.fit(allowance=False)
    ratios = (default.bse / plain.bse)[default.selected]
    return {
        "default": draw.score(default)["coverage"],
        "theorem": draw.score(plain)["coverage"],
        "unchanged": np.mean(ratios < 1 + 1e-9),
        "width": ratios.mean(),
    }


def price(runner: Runner) -> list[Row]:
    """The allowance on the paper's design, where nothing is confounded. 500 draws."""
    rows = []
    for n, p in ((400, 12), (100, 9)):
        for law in ERRORS:
            results = runner.run(f"{n} {law}", partial(_widths, n, p, law), 500)
            rows.append(
                {
                    "n, p": f"{n}, {p}",
                    "errors": law,
                    "coverage": mean(results["default"]),
                    "allowance=False": mean(results["theorem"]),
                    "errors unchanged": share(results["unchanged"]),
                    "width": f"{results['width'].mean():.2f}",
                    "failed": failures(results),
                }
            )
    return rows


SKEWED: dict[str, Callable[[Generator, int], Array]] = {
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "exponential": lambda rng, n: rng.exponential(size=n),
    "gamma(4)": lambda rng, n: rng.gamma(4, size=n),
}
_PLACES = with_constant(np.array([-1.0, 0.0, 1.0]))


def skewed_fit(law: str, growing: bool, n: int, rng: Generator) -> Any:
    X, errors = with_constant(rng.normal(size=n)), SKEWED[law](rng, n)
    y = np.exp(X @ [1, 0.5]) * errors if growing else X @ [1, 1] + errors
    return PenalizedModalNLS(y, X, expmodel if growing else linear).fit()


def _covers_limit(design: Callable[..., Any], limit: Array, rng: Generator) -> dict[str, float]:
    result = design(400, rng)
    (low, high), truth = result.conf_int()[0], result.model.predict(limit, _PLACES)
    band = result.get_prediction(_PLACES).conf_int()
    return {
        "intercept": low <= limit[0] <= high,
        "band": np.mean((band[:, 0] <= truth) & (truth <= band[:, 1])),
        "estimate": result.params[0],
        "error": result.bse[0],
    }


def skew(runner: Runner) -> list[Row]:
    """Coverage of the estimator's own limit, taken from 400,000 rows. n = 400, 500 draws."""
    rows = []
    for law, growing in [*((law, False) for law in SKEWED), ("lognormal", True)]:
        design, name = partial(skewed_fit, law, growing), law + ", times expmodel" * growing
        limit = design(400_000, np.random.default_rng(runner.seed)).params
        results = runner.run(name, partial(_covers_limit, design, limit), 500)
        rows.append(
            {
                "errors": name,
                "intercept": share(results["intercept"]),
                "bands": share(results["band"]),
                "its sd": f"{results['estimate'].std():.3f}",
                "mean error": f"{results['error'].mean():.3f}",
                "failed": failures(results),
            }
        )
    return rows


def new_rows(name: str, n: int, rng: Generator) -> tuple[Array, Array, MeanFunction]:
    """The last column marks a fifth of the rows, which are noisier in the design "groups"."""
    X = with_constant(np.column_stack([rng.normal(size=n), np.arange(n) % 5 == 0]))
    if name == "lognormal, times expmodel":
        return np.exp(X @ [1, 0.5, 0.5]) * rng.lognormal(0, 0.7, n), X, expmodel
    errors = (ERRORS | SKEWED).get(name, ERRORS["normal"])(rng, n)
    return X @ [1, 1, 1] + errors * (1 + 2 * X[:, 2] * (name == "groups")), X, linear


def _misses(name: str, model: Any, rng: Generator) -> dict[str, float]:
    result, (y, X, _) = model(*new_rows(name, 400, rng)).fit(), new_rows(name, 1000, rng)
    low, high = result.get_prediction(X).conf_int(obs=True).T
    groups = {"all": X[:, 0] == 1, "quiet": X[:, 2] == 0, "noisy": X[:, 2] == 1}
    sides = {"below": y < low, "above": y > high}
    return {f"{g} {s}": sides[s][rows].mean() for g, rows in groups.items() for s in sides}


def prediction(runner: Runner) -> list[Row]:
    """The shares of new rows below and above a 95% prediction interval. n = 400, 500 draws."""
    rows: dict[str, Row] = {}
    for name in ("normal", "t(3)", "lognormal", "lognormal, times expmodel", "groups"):
        for label, model in (("modal", PenalizedModalNLS), ("least squares", PenalizedNLS)):
            results = runner.run(name, partial(_misses, name, model), 500)
            for group in ("quiet", "noisy") if name == "groups" else ("all",):
                title = name if group == "all" else f"the {group} one of two groups"
                sides = (share(results[f"{group} {side}"]) for side in ("below", "above"))
                rows.setdefault(title, {"errors": title})[label] = ", ".join(sides)
    return list(rows.values())


TABLES = [control, confounders, price, skew, prediction]
