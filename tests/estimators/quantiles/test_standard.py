"""PenalizedCQR is the standard estimator. The numbers in rq.json are from R's quantreg 5.94."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks import designs
from modalnls import LeverageWarning, PenalizedCQR, PenalizedNLS, expmodel, shifted_expmodel
from tests.reference import load
from tests.seeds import assert_rate

RQ = json.loads(Path(__file__).with_name("rq.json").read_text("utf-8"))
quiet = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")


@quiet
@pytest.mark.parametrize("name", RQ)
def test_one_quantile_is_rq(name):
    model = PenalizedCQR.from_formula(RQ[name]["formula"], load(name))
    for level in (0.5, 0.9):
        assert_allclose(model.fit(None, quantiles=level).params, RQ[name][str(level)], rtol=1e-7)


@quiet
def test_weights_multiply_the_loss():
    table = load("ceosal2").eval("w = 1 + comten // 10")
    result = PenalizedCQR.from_formula("salary ~ sales", table, weights="w").fit(
        None, quantiles=0.3
    )
    repeated = PenalizedCQR.from_formula("salary ~ sales", table.loc[table.index.repeat(table.w)])
    assert_allclose(result.params, repeated.fit(None, quantiles=0.3).params)


@pytest.mark.parametrize("quantiles", [0.5, 0.75, 9])
def test_the_warning_refits_with_the_same_loss(rng, quantiles):
    draw = designs.contaminate(rng, designs.moderate(rng, p=3), 0.05, -20, [20, 0, 0])
    X = designs.with_constant(draw.X)
    with pytest.warns(LeverageWarning, match="rests on row 0, .* and 16 more") as caught:
        PenalizedCQR(draw.y, X).fit(None, quantiles=quantiles)
    without = PenalizedCQR(draw.y[20:], X[20:]).fit(None, quantiles=quantiles)
    shown = re.search(r"x1 is (\S+), not", str(caught[0].message))[1]
    assert_allclose(float(shown), without.params[1], rtol=1e-3)


@quiet
def test_good_rows_far_out_give_no_warning():
    def trial(rng):
        X = designs.with_constant(rng.lognormal(size=(300, 2)))
        return not PenalizedCQR(X.sum(axis=1) + rng.normal(size=300), X).fit().findings

    assert_rate(trial)


@pytest.mark.parametrize("law", [stats.norm(), stats.expon(-1)], ids=["normal", "skewed"])
def test_errors_count_the_intercepts_under_uneven_spread(rng, law):
    """One group of rows has four times the spread of the other."""
    n, levels = 40_000, np.arange(1, 10) / 10
    x = np.arange(n) % 4 == 0
    spreads, shares = np.array([1.0, 4.0]), np.array([0.75, 0.25])
    y = spreads[1 * x] * law.rvs(n, random_state=rng)
    result = PenalizedCQR(y, designs.with_constant(1.0 * x)).fit(None)
    # The sandwich of the nine intercepts and the slope, from the true law.
    slope, intercepts = result.params[1], np.asarray(result.intercepts)
    bread, meat = np.zeros((2, 10, 10))
    for group in (0, 1):
        z = (intercepts + group * slope) / spreads[group]
        design, below = np.column_stack([np.eye(9), np.full(9, group)]), law.cdf(z)
        gaps = levels - below
        products = np.minimum.outer(below, below) - np.outer(below, below) + np.outer(gaps, gaps)
        bread += shares[group] * design.T * law.pdf(z) / spreads[group] @ design
        meat += shares[group] * design.T @ products @ design
    inverse = np.linalg.inv(bread)[-1]
    assert_allclose(result.bse[1], np.sqrt(inverse @ meat @ inverse / n), rtol=0.06)


@quiet
@pytest.mark.parametrize(
    ("model", "g"),
    [(PenalizedCQR, expmodel), (PenalizedCQR, shifted_expmodel), (PenalizedNLS, shifted_expmodel)],
)
def test_a_subset_of_the_terms_is_nested(model, g):
    larger, smaller, other = (
        model.from_formula(f"wage ~ educ + {terms}", load("wage1"), g).fit(None)
        for terms in ("exper + tenure + female", "exper", "numdep")
    )
    test = larger.compare_restricted(smaller)
    assert test.df_num == 2
    assert test.pvalue < 1e-6
    with pytest.raises(ValueError, match="not nested"):
        larger.compare_restricted(other)
