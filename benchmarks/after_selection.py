"""Errors and intervals after selection on real data, beside those of the fit with every term."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks import designs
from benchmarks.populations import DEVELOPMENT, HELD_OUT, Population
from benchmarks.runner import Runner
from benchmarks.table import Row
from modalnls import PenalizedModalNLS, PenalizedNLS
from tests.reference import load


def lagged(table: pd.DataFrame, count: int, **series: pd.Series) -> pd.DataFrame:
    """Add each series with its lags, as name0, name1 and so on."""
    lags = {f"{name}{k}": s.shift(k) for name, s in series.items() for k in range(count + 1)}
    return table.assign(**lags)


def translog() -> pd.DataFrame:
    """Cost, output, and the prices of labour and capital, in logs and relative to fuel's price."""
    raw = load("AER/Electricity1970")
    relative = raw[["cost", "labor", "capital"]].div(raw.fuel, axis=0).assign(output=raw.output)
    return np.log(relative).set_axis(["c", "w", "r", "q"], axis=1)


def phillips() -> pd.DataFrame:
    """The change in inflation, and unemployment."""
    raw = load("AER/USMacroSW")
    return lagged(raw, 4, d=400 * np.log(raw.cpi).diff().diff(), u=raw.unemp)


def juice() -> pd.DataFrame:
    """The percentage change in the real price of orange juice, and freezing degree days."""
    raw = load("AER/FrozenJuice")
    return lagged(raw, 6, f=raw.fdd).assign(y=100 * np.log(raw.price / raw.ppi).diff())


def _consumption() -> pd.DataFrame:
    raw = load("AER/USMacroG")
    return lagged(raw, 4, c=np.log(raw.consumption), y=np.log(raw.dpi))


def _fertility() -> pd.DataFrame:
    raw = load("wooldridge/fertil3")
    return lagged(raw, 4, p=raw.pe)


TRANSLOG = "c ~ (q + w + r)**2 + I(q**2) + I(w**2) + I(r**2)"
PHILLIPS = "d0 ~ d1 + d2 + d3 + d4 + u1 + u2 + u3 + u4"


class Specification(NamedTuple):
    """A real model, and a sum of its coefficients that has a meaning."""

    name: str
    table: Any
    formula: str
    total: str
    cov_type: str = "HC3"


SPECIFICATIONS = [
    Specification("translog cost", translog, TRANSLOG, "w + r"),
    Specification("Phillips curve", phillips, PHILLIPS, "u1 + u2 + u3 + u4", "HAC"),
    Specification(
        "juice prices",
        juice,
        "y ~ f0 + f1 + f2 + f3 + f4 + f5 + f6",
        "f0 + f1 + f2 + f3 + f4 + f5 + f6",
        "HAC",
    ),
    Specification(
        "consumption",
        _consumption,
        "c0 ~ c1 + c2 + c3 + y0 + y1 + y2 + y3",
        "y0 + y1 + y2 + y3",
        "HAC",
    ),
    Specification(
        "fertility",
        _fertility,
        "gfr ~ p0 + p1 + p2 + ww2 + pill + t + I(t**2)",
        "p0 + p1 + p2",
        "HAC",
    ),
    Specification(
        "wages",
        partial(load, "wooldridge/wage1"),
        "lwage ~ female * (educ + married) + exper + I(exper**2) + tenure + I(tenure**2)",
        "educ + female:educ",
    ),
    Specification(
        "house prices",
        partial(load, "wooldridge/hprice2"),
        "lprice ~ lnox * dist + rooms + I(rooms**2) + stratio + I(stratio**2) + crime",
        "rooms + 12 * I(rooms ** 2)",
    ),
    Specification(
        "attendance",
        partial(load, "wooldridge/attend"),
        "stndfnl ~ atndrte * priGPA + I(priGPA**2) + ACT + I(ACT**2)",
        "atndrte + 2.59 * atndrte:priGPA",
    ),
    Specification(
        "test scores",
        partial(load, "AER/CASchools"),
        "read ~ expenditure * english + lunch + income + I(income**2) + I(income**3)",
        "income + 30 * I(income ** 2) + 675 * I(income ** 3)",
    ),
    Specification(
        "birth weight",
        partial(load, "wooldridge/bwght2"),
        "lbwght ~ npvis + I(npvis**2) + mage + I(mage**2) + cigs * male + drink",
        "cigs + cigs:male",
    ),
]


def error_ratios(spec: Specification, model: Any) -> dict[str, Any]:
    """Return the default errors over the unselected fit's. A dropped variable has no margin."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        built = model.from_formula(spec.formula, spec.table())
        fits = built.fit(cov_type=spec.cov_type), built.fit(None, cov_type=spec.cov_type)
    margins = np.divide(*(fit.get_margeff().margeff_se for fit in fits))
    return {
        "margins": margins[np.isfinite(margins)],
        "sums": np.divide(*(fit.t_test(spec.total).sd.ravel() for fit in fits)),
        "bands": np.divide(*(fit.get_prediction().se_mean for fit in fits)),
    }


def errors(runner: Runner) -> list[Row]:
    """Error ratios in ten real models: the median, the worst model's median, and the largest."""
    rows = []
    for model in (PenalizedModalNLS, PenalizedNLS):
        found = pd.DataFrame([error_ratios(spec, model) for spec in SPECIFICATIONS])
        row = {"model": model.__name__}
        for name, ratios in found.items():
            medians = [np.median(each) for each in ratios if len(each)]
            figures = np.median(medians), max(medians), np.concatenate(ratios).max()
            row[str(name)] = ", ".join(f"{figure:.2f}" for figure in figures)
        rows.append(row)
    return rows


def _trial(population: Population, new: pd.DataFrame, rng: Generator) -> dict[str, float]:
    model = PenalizedModalNLS.from_formula(
        population.formula, population.draw(rng, 300), population.g
    )
    found = {}
    for tool, fit in (("ours", model.fit()), ("full", model.fit(None))):
        tables = {
            "slopes": fit.summary_frame().iloc[1:, [0, 4, 5]],
            "margins": fit.get_margeff().summary_frame().iloc[:, [0, 4, 5]],
            "bands": fit.get_prediction(new).summary_frame().iloc[:, [0, 2, 3]],
        }
        for kind, table in tables.items():
            for name, *values in table.itertuples():
                keys = (f"{tool} {part} {kind} {name}" for part in ("estimate", "low", "high"))
                found |= dict(zip(keys, values, strict=True))
    return found


def _measure(runner: Runner, population: Population) -> dict[str, float]:
    new = population.draw(np.random.default_rng(runner.seed), 10)
    results = runner.run(f"selected {population[:2]}", partial(_trial, population, new), 150)
    results, found = results[results["failed"] == 0], {}
    for kind in ("slopes", "margins", "bands"):
        full, ours, low, high = (
            results.filter(regex=f"^{part} {kind} ").to_numpy()
            for part in ("full estimate", "ours estimate", "ours low", "ours high")
        )
        centre, given = np.nanmedian(full, axis=0), np.isfinite(low)
        often = given.mean(axis=0) >= 0.25
        covered = ((low <= centre) & (centre <= high)).sum(axis=0)[often] / given.sum(axis=0)[often]
        found[kind] = covered.mean() if often.any() else np.nan
        squares = (np.nanmean((each - centre) ** 2, axis=0) for each in (ours, full))
        found[f"{kind} cost"] = np.log(np.divide(*squares)).mean() / 2
    return found


def coverage(runner: Runner) -> list[Row]:
    """Real tables as populations, n = 300, 150 draws: coverage as mean and worst, and RMSE."""
    rows = []
    for name, populations in (("development", DEVELOPMENT), ("held out", HELD_OUT)):
        found = pd.DataFrame([_measure(runner, population) for population in populations])
        row = {"tables": f"{len(found)} {name}"}
        for kind in ("slopes", "margins", "bands"):
            row[kind] = f"{found[kind].mean():.3f}, {found[kind].min():.3f}"
        for kind in ("slopes", "bands"):
            row[f"RMSE of {kind}"] = f"{np.exp(found[f'{kind} cost'].mean()):.2f}"
        rows.append(row)
    return rows


def _squares(beta: designs.Array, rng: Generator) -> dict[str, float]:
    X = rng.normal(size=(400, len(beta)))
    model = PenalizedModalNLS(X @ beta + rng.normal(size=400), X)
    fits = {"ours": model.fit(), "full": model.fit(None)}
    return {tool: ((fit.params - beta) ** 2).sum() for tool, fit in fits.items()}


def gain(runner: Runner) -> list[Row]:
    """A linear model with 400 rows and 12 columns: RMSE over the unselected fit's. 500 draws."""
    rows = []
    for count, t in ((3, 10), (3, 4), (12, 10), (12, 4), (12, 2)):
        beta = designs.sparse(12, *[t / 20] * count)
        results = runner.run(f"gain {count} {t}", partial(_squares, beta), 500)
        ratio = (results["ours"].sum() / results["full"].sum()) ** 0.5
        rows.append(
            {"terms that matter": f"{count} of 12", "t-values": str(t), "RMSE": f"{ratio:.2f}"}
        )
    return rows


TABLES = [errors, coverage, gain]
