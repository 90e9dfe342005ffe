"""Intervals under skew, and for new rows."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from benchmarks import intervals
from benchmarks.designs import with_constant
from modalnls import MassPointWarning, PenalizedCQR, PenalizedModalNLS, PenalizedNLS
from tests.seeds import generator


def test_the_intercepts_error_counts_the_scale():
    """Over many draws its standard deviation is 0.08, and Theorem 2 at a known h gives 0.047."""
    fits = [intervals.skewed_fit("lognormal", False, 400, generator(seed)) for seed in range(15)]
    assert_allclose(np.mean([fit.bse[0] for fit in fits]), 0.08, rtol=0.2)
    known = [fit.model.fit(bandwidth=fit.bandwidth).bse[0] for fit in fits]
    assert_allclose(np.mean(known), 0.047, rtol=0.2)


def test_the_stacked_error_is_the_jackknifes(rng):
    X = with_constant(rng.normal(size=3000))
    y, parts = X[:, 1] + rng.lognormal(size=3000), np.arange(3000) % 30
    left = [PenalizedModalNLS(y[parts != k], X[parts != k]).fit(None).params for k in range(30)]
    result = PenalizedModalNLS(y, X).fit(None, cov_type="CR1", cov_kwds={"groups": parts})
    assert_allclose(result.bse, np.std(left, axis=0) * 29**0.5, rtol=0.1)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (model, name)
        for model in (PenalizedModalNLS, PenalizedNLS, PenalizedCQR)
        for name in ("t(3)", "lognormal, times expmodel", "groups")
        # Errors that multiply the mean give no parallel quantiles, which PenalizedCQR assumes.
        if not (model is PenalizedCQR and "times" in name)
    ],
)
def test_new_rows_miss_on_each_side_alike(rng, model, name):
    result = model(*intervals.new_rows(name, 4000, rng)).fit()
    y, X, _ = intervals.new_rows(name, 40_000, rng)
    low, high = result.get_prediction(X).conf_int(obs=True).T
    for rows in (X[:, 2] == 0, X[:, 2] == 1):
        assert_allclose([np.mean((y < low)[rows]), np.mean((y > high)[rows])], 0.025, atol=0.015)
    assert "lognormal" not in name or np.mean(low > 0) > 0.99


def test_gross_outliers_do_not_widen_the_interval(rng):
    X = with_constant(rng.normal(size=2000))
    y = X[:, 1] + rng.normal(size=2000) + 30 * (np.arange(2000) < 200)
    limits = PenalizedModalNLS(y, X).fit().get_prediction([[1, 0]]).conf_int(obs=True)
    assert_allclose(limits, [[-1.96, 1.96]], atol=0.25)


def test_classical_least_squares_keeps_its_interval(rng):
    X, y = with_constant(rng.normal(size=200)), rng.lognormal(size=200)
    found = PenalizedNLS(y, X).fit(None, cov_type="nonrobust").get_prediction()
    assert_allclose(found.summary_frame(), sm.OLS(y, X).fit().get_prediction().summary_frame())


@pytest.mark.parametrize("quantiles", [0.5, 9])
def test_quantiles_of_a_discrete_response_are_named(rng, quantiles):
    X = with_constant(np.arange(400) % 2)
    y = 0.4 * X[:, 1] + 2 * rng.normal(size=400)
    with pytest.warns(MassPointWarning, match="y is discrete"):
        PenalizedCQR(y.round(), X).fit(None, quantiles=quantiles)
    assert not PenalizedCQR(y.round(2), X).fit(None, quantiles=quantiles).findings
