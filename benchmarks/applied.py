"""Surveys, quantile regression and quasi-likelihood."""

import time
import warnings
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.designs import sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, expmodel
from tests.reference import load

WAGES = "np.log(wage) ~ education + experience + I(experience**2) + ethnicity + smsa"


@cache
def population() -> tuple[pd.DataFrame, float]:
    """The CPS of 1988, and the modal coefficient of experience in all of it."""
    table = load("AER/CPS1988")
    return table, PenalizedModalNLS.from_formula(WAGES, table).fit().params["experience"]


def stratified(rng: Generator) -> pd.DataFrame:
    """All the part-timers, and 5% of the rest."""
    table = population()[0]
    chance = np.where(table.parttime == "yes", 1, 0.05)
    return table.assign(w=1 / chance)[rng.random(len(table)) < chance]


def _sampled(argument: str, rng: Generator) -> dict[str, float]:
    result = PenalizedModalNLS.from_formula(WAGES, stratified(rng), **{argument: "w"}).fit()
    (low, high), truth = result.conf_int().loc["experience"], population()[1]
    return {"ratio": result.params["experience"] / truth, "coverage": low <= truth <= high}


def _precisions(rng: Generator) -> dict[str, float]:
    X, weights = with_constant(rng.normal(size=(400, 3))), rng.lognormal(0, 1, 400)
    y = X.sum(axis=1) + rng.normal(size=400) / weights**0.5
    fits = [model(y, X, weights=weights).fit(None) for model in (PenalizedModalNLS, PenalizedNLS)]
    ours, wls = (((fit.params - 1) ** 2).sum() for fit in fits)
    return {"ours": ours, "WLS": wls}


def weights(runner: Runner) -> list[Row]:
    """300 stratified samples of the CPS, and 300 draws with true precision weights."""
    rows = []
    for argument in ("sampling_weights", "weights"):
        results = runner.run("CPS", partial(_sampled, argument), 300)
        rows.append(
            {
                "case": f"CPS, {argument}=: estimate over the full data's",
                "result": mean(results["ratio"]),
            }
        )
        rows.append({"case": f"CPS, {argument}=: coverage", "result": share(results["coverage"])})
    results = runner.run("precisions", _precisions, 300)
    efficiency = results["WLS"].sum() / results["ours"].sum()
    rows.append({"case": "true precisions: efficiency against WLS", "result": f"{efficiency:.3f}"})
    return rows


class Design(NamedTuple):
    """A real table, whose units are cut into strata by their mean of a column."""

    table: str
    formula: str
    unit: str
    stratifier: str
    #: The units drawn from each stratum.
    drawn: tuple[int, ...]


CHEMISTRY = "score ~ gcsescore + gender + age"
DESIGNS = [
    Design("mlmRev/Chem97", CHEMISTRY, "school", "gcsescore", (10, 10, 15, 20, 25)),
    Design("mlmRev/Chem97", CHEMISTRY, "school", "gcsescore", (2,) * 30),
    Design("mlmRev/Hsb82", "mAch ~ ses + minrty + sx + sector", "school", "ses", (20, 40)),
    Design("wagepan", "lwage ~ educ + exper + union + black", "nr", "lwage", (15, 20, 25, 40)),
]


@cache
def _frame(design: Design) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
    """Return the table with its design, each unit's stratum, and the modal fit to every row."""
    table = load(design.table)
    ranks = table.groupby(design.unit)[design.stratifier].mean().rank(method="first")
    strata = pd.qcut(ranks, len(design.drawn), labels=False)
    table["stratum"] = table[design.unit].map(strata)
    table["units"] = table.stratum.map(strata.value_counts())
    table["w"] = table.units / np.array(design.drawn)[table.stratum]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return table, strata, PenalizedModalNLS.from_formula(design.formula, table).fit(None).params


def _surveyed(design: Design, rng: Generator) -> dict[str, float]:
    table, strata, truth = _frame(design)
    units = [
        rng.choice(strata.index[strata == h], count, replace=False)
        for h, count in enumerate(design.drawn)
    ]
    sample = table[table[design.unit].isin(np.concatenate(units))]
    result = PenalizedModalNLS.from_formula(design.formula, sample, sampling_weights="w").fit(
        None,
        cov_type="survey",
        cov_kwds={"strata": "stratum", "groups": design.unit, "fpc": "units"},
    )
    low, high = result.conf_int().T.to_numpy()
    return dict((low <= truth) & (truth <= high))


def surveys(runner: Runner) -> list[Row]:
    """Coverage of the whole table's modal coefficients, in 500 stratified samples of units."""
    rows = []
    for design in DESIGNS:
        results = runner.run(str(design), partial(_surveyed, design), 500)
        coverage = results.drop(columns="failed").fillna(0).mean()
        rows.append(
            {
                "table": design.table,
                "strata": str(len(design.drawn)),
                "units drawn": f"{sum(design.drawn)} of {len(_frame(design)[1])}",
                "mean coverage": f"{coverage.mean():.3f}",
                "range": f"{coverage.min():.3f} to {coverage.max():.3f}",
                "failed": failures(results),
            }
        )
    return rows


SPREADS = {
    "1": np.ones_like,
    "0.2 + x": lambda x: 0.2 + x,
    "exp(0.8 x)": lambda x: np.exp(0.8 * x),
}


def uneven_quantiles(spread: str, n: int, rng: Generator, **options: str) -> dict[str, float]:
    """Fit y = 1 + x + spread N(0, 1), with x uniform on (0, 4), by PenalizedCQR."""
    x = rng.uniform(0, 4, n)
    y = 1 + x + SPREADS[spread](x) * rng.normal(size=n)
    result = PenalizedCQR(y, with_constant(x)).fit(None, **options)
    low, high = result.conf_int()[1]
    return {"coverage": low <= 1 <= high, "square": (result.params[1] - 1) ** 2}


def quantiles(runner: Runner) -> list[Row]:
    """PenalizedCQR's slope under uneven spread, in 500 draws."""
    rows = []
    for spread, n in product(SPREADS, (500, 5000)):
        row = {"spread": spread, "n": str(n)}
        for kind in ("equal", "optimal"):
            trial = partial(uneven_quantiles, spread, n, quantile_weights=kind)
            results = runner.run(f"{spread} {n}", trial, 500)
            row[f"{kind}: coverage"] = share(results["coverage"])
            row[f"{kind}: RMSE"] = f"{results['square'].mean() ** 0.5:.4f}"
        rows.append(row)
    return rows


def _margin(rows: int, rng: Generator) -> dict[str, float]:
    units = np.arange(2000) // rows
    table = pd.DataFrame({"unit": units, "x": rng.normal(size=2000)})
    means = np.exp(1.5 * table.x + rng.normal(-2, 0.5, units[-1] + 1)[units])
    table["y"] = rng.poisson(means)
    found = {}
    for formula in ("y ~ x | unit", "y ~ x + C(unit)"):
        result = PenalizedNLS.from_formula(formula, table, expmodel).fit(None, variance="poisson")
        low, high = result.get_margeff().summary_frame().loc["x"].iloc[-2:]
        found[formula] = low <= 1.5 * means[result.resid.index].mean() <= high
    return found


def margins(runner: Runner) -> list[Row]:
    """Coverage of the average margin of a Poisson fit to 2,000 rows, in 500 draws."""
    rows = []
    for size in (200, 40):
        results = runner.run(f"margin {size}", partial(_margin, size), 500).drop(columns="failed")
        rows.append(
            {"rows in a unit": str(size)} | {f"``{k}``": share(v) for k, v in results.items()}
        )
    return rows


def _counts(shape: float, rng: Generator) -> dict[str, float]:
    X, beta = with_constant(rng.normal(size=(400, 12))), sparse(13, 1, 0.5, 0.3, 0.3)
    y = rng.poisson(np.exp(X @ beta) * rng.gamma(shape, 1 / shape, 400))
    result = PenalizedNLS(y, X, expmodel).fit(variance="poisson")
    low, high = result.conf_int()[1:4].T
    return {
        "noise": result.selected[4:].any(),
        "coverage": np.mean((low <= beta[1:4]) & (beta[1:4] <= high)),
    }


def counts(runner: Runner) -> list[Row]:
    """Negative binomial counts, with 400 rows and 9 noise columns, in 500 draws."""
    rows = []
    for shape in (1000, 2, 1):
        results = runner.run(f"counts {shape}", partial(_counts, shape), 500)
        cells = {"noise kept": share(results["noise"]), "coverage": mean(results["coverage"])}
        rows.append({"variance": f"mean + mean^2 / {shape}", **cells, "failed": failures(results)})
    return rows


def ppml(runner: Runner) -> list[Row]:
    """Trade flows with both countries' effects, beside pyfixest."""
    import pyfixest

    table, formula = (
        load("gravity80"),
        "flow ~ np.log(distw) + rta + contig + comlang_off | iso_o + iso_d",
    )
    tools = {
        "ours": lambda: (
            PenalizedNLS.from_formula(formula, table, expmodel).fit(None, variance="poisson").params
        ),
        "fepois": lambda: pyfixest.fepois(formula, table).coef(),
    }
    rows = []
    for name, tool in tools.items():
        times = []
        for _ in range(5):
            start = time.perf_counter()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                estimates = tool()
            times.append(time.perf_counter() - start)
        cells = {term: f"{value:.6f}" for term, value in estimates.items()}
        rows.append({"tool": name, **cells, "seconds": f"{np.median(times):.3f}"})
    return rows


TABLES = [weights, surveys, quantiles, margins, counts, ppml]
