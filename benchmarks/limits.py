"""Where the default fit stops working, and how often it then says so."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks import robustness, single_index
from benchmarks.designs import sparse, with_constant
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, share
from modalnls import PenalizedModalNLS, expmodel

#: A fit, and whether it is wrong.
Outcome = tuple[Any, bool]


def _misses(result: Any, truth: Any, errors: float = 3.0) -> bool:
    """A kept estimate lies so many standard errors from the truth, or a true term is dropped."""
    gaps = np.abs(result.params - truth)
    return bool((gaps > errors * np.nan_to_num(result.bse)).any())


def leverage(rng: Generator, part: float, n: int = 400, p: int = 12) -> Outcome:
    draw = robustness.leverage(rng, part, n, p)
    result = draw.fit()
    return result, np.abs(result.params - draw.truth).max() > 0.25 and _misses(result, draw.truth)


def few_rows(rng: Generator) -> Outcome:
    X = with_constant(rng.normal(size=(30, 3)))
    y = X @ sparse(4, 0, 1, 1) + rng.normal(size=30)
    y[:6] += 6
    result = PenalizedModalNLS(y, X).fit(None)
    return result, result.outliers[:6].sum() < 3


def wrong_curve(rng: Generator) -> Outcome:
    x = rng.uniform(0, 3, 300)
    return PenalizedModalNLS(np.exp(x) + rng.normal(size=300), with_constant(x)).fit(), True


def censored(rng: Generator) -> Outcome:
    x = rng.normal(size=300)
    y = np.maximum(1 + x + rng.normal(size=300), 0)
    return PenalizedModalNLS(y, with_constant(x)).fit(), True


def skewed(rng: Generator) -> Outcome:
    X = with_constant(rng.normal(size=(500, 2)))
    y = np.exp(X @ [1, 0.5, 0.5] + 1.5 * rng.normal(size=500))
    return PenalizedModalNLS(y, X, expmodel).fit(), True


def direction(rng: Generator) -> Outcome:
    draw = single_index.draw(rng, 100, "gross")
    result = draw.fit()
    return result, single_index.angle(result.params, draw.beta) > 15


CASES: dict[str, Callable[[Generator], Outcome]] = {
    "a leverage cluster of 40%": partial(leverage, part=0.4),
    "a leverage cluster of 45%": partial(leverage, part=0.45),
    "10% leverage at n = 60, p = 9": partial(leverage, part=0.1, n=60, p=9),
    "6 of 30 rows, 6 standard deviations up": few_rows,
    "a line through an exponential": wrong_curve,
    "a quarter censored": censored,
    "lognormal errors, sigma = 1.5": skewed,
    "single index, n = 100, gross errors": direction,
}


def _named(case: Callable[[Generator], Outcome], rng: Generator) -> dict[str, float]:
    result, wrong = case(rng)
    notes = " ".join(result.summary().notes)
    said = any(word in notes for word in ("Warning", "RESET rejects", "skewed"))
    return {"wrong": wrong, "said": said}


def named(runner: Runner) -> list[Row]:
    """In 200 draws: the share that is wrong, and wrong with no warning or note on the cause."""
    rows = []
    for name, case in CASES.items():
        results = runner.run(name, partial(_named, case), 200)
        rows.append(
            {
                "case": name,
                "wrong": share(results["wrong"]),
                "wrong and silent": share(results["wrong"] * (1 - results["said"])),
                "failed": failures(results),
            }
        )
    return rows


TABLES = [named]
