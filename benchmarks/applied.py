"""Survey weights and quasi-likelihood."""

import time
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.designs import sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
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


TABLES = [weights, counts, ppml]
