"""Coverage and size under dependent rows."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.signal import lfilter
from statsmodels.formula.api import ols

from benchmarks.designs import ERRORS, Array, Draw, sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import MeanFunction, PenalizedModalNLS, PenalizedNLS, expmodel, linear
from tests.reference import load

Noise = Callable[[Generator, int], Array]
MODELS = {"least squares": PenalizedNLS, "modal": PenalizedModalNLS}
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


#: Each row's cluster, and the number of treated clusters.
FEW_CLUSTERS = {
    **{f"{count} treated of 30": (np.arange(600) // 20, count) for count in (2, 3, 10)},
    "10 treated of 30; one holds half the rows": (np.r_[np.arange(290) // 10 + 1, [0] * 290], 10),
    "4 treated of 10": (np.arange(200) // 20, 4),
}


def _treated_clusters(groups: Array, treated: int, rng: Generator) -> dict[str, float]:
    n, count = len(groups), groups.max() + 1
    x, z, shared = 0.5 * rng.normal(size=(3, count))[:, groups]
    X = np.column_stack([groups < treated, x + rng.normal(size=n), z + rng.normal(size=n)])
    X = with_constant(X)
    y = X[:, 2] + shared + ERRORS["mixture"](rng, n)
    result = PenalizedModalNLS(y, X).fit(None, cov_type="cluster", cov_kwds={"groups": groups})
    joint = np.eye(4)[[1, 3]]
    try:
        rejected = result.wald_test(joint).pvalue < 0.05
    except ValueError:
        rejected = False
    stata = result.get_robustcov_results("CR1", groups=groups)
    return {"default": result.pvalues[1] < 0.05, "joint": rejected, "CR1": stata.pvalues[1] < 0.05}


def few_clusters(runner: Runner) -> list[Row]:
    """Rejections of a true null at 5%, in 500 draws. A refused joint test does not reject."""
    rows = []
    for name, design in FEW_CLUSTERS.items():
        results = runner.run(name, partial(_treated_clusters, *design), 500)
        rates = {key: share(results[key]) for key in ("default", "joint", "CR1")}
        rows.append({"clusters": name, **rates, "failed": failures(results)})
    return rows


def _fixed_effects(units: int, rows: int, loading: float, rng: Generator) -> dict[str, float]:
    unit = np.repeat(np.arange(units), rows)
    x, y = loading * rng.normal(size=units)[unit] + rng.normal(size=(2, len(unit)))
    table, rejected = pd.DataFrame({"x": x, "y": y, "unit": unit}), {}
    for name, model in MODELS.items():
        built = model.from_formula("y ~ x + C(unit)", table, focus=["x"])
        rejected[f"{name}, HC3"] = built.fit().pvalues["x"] < 0.05
        clustered = built.fit(cov_type="cluster", cov_kwds={"groups": "unit"})
        rejected[f"{name}, cluster"] = clustered.pvalues["x"] < 0.05
    return rejected


def fixed_effects(runner: Runner) -> list[Row]:
    """Rejections of a true null at 5%, in 300 draws."""
    rows = []
    for (units, size), loading in product([(50, 10), (60, 2)], (1, 0.25)):
        trial = partial(_fixed_effects, units, size, loading)
        results = runner.run(f"{units} x {size}, {loading}", trial, 300)
        rates = {name: share(results[name]) for name in results.columns.drop("failed")}
        design = {"units x rows": f"{units} x {size}", "effects' sd": str(loading)}
        rows.append({**design, **rates, "failed": failures(results)})
    return rows


#: The data, the formula with the term in focus first, the unit and the period.
PANELS = [
    ("causaldata/castle", "l_homicide ~ post", "sid", "year"),
    ("wooldridge/wagepan", "lwage ~ union + married + expersq", "nr", "year"),
    ("AER/Fatalities", "I(1e4 * fatal / pop) ~ beertax + unemp + np.log(income)", "state", "year"),
    (
        "AER/Guns",
        "np.log(violent) ~ I(1.0 * (law == 'yes')) + prisoners + density",
        "state",
        "year",
    ),
    ("wooldridge/crime4", "lcrmrte ~ lprbarr + lprbconv + lavgsen + lpolpc", "county", "year"),
    (
        "plm/Produc",
        "np.log(gsp) ~ np.log(pcap) + np.log(pc) + np.log(emp) + unemp",
        "state",
        "year",
    ),
    ("plm/Cigar", "np.log(sales) ~ np.log(price / cpi) + np.log(ndi / cpi)", "state", "year"),
    ("plm/EmplUK", "np.log(emp) ~ np.log(wage) + np.log(capital) + np.log(output)", "firm", "year"),
]


def real_panels(runner: Runner) -> list[Row]:
    """The effect in focus and its clustered error, beside OLS with both sets of dummies."""
    rows = []
    for name, formula, unit, period in PANELS:
        table, focus = load(name), formula.split(" ~ ")[1].split(" + ")[0]
        formula += f" + C({unit}) + C({period})"
        options = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(table[unit])[0]}}
        fits = {"within": ols(formula, table).fit(**options)}
        for label, model in MODELS.items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                fits[label] = model.from_formula(formula, table, focus=[focus]).fit(**options)
        cells = {k: f"{fit.params[focus]:.4f} ({fit.bse[focus]:.4f})" for k, fit in fits.items()}
        rows.append({"panel": name, **cells})
    return rows


TABLES = [dependence, few_clusters, fixed_effects, real_panels]
