"""The system of equations and its sandwich, against plain versions written from the method page."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

from benchmarks import designs
from modalnls import PenalizedModalNLS, expmodel
from tests.reference import load
from tests.seeds import assert_rate

CENTRE = np.divide(
    *(stats.norm.expect(lambda z, k=k: z**k * np.exp(-((z / 4) ** 4))) for k in (2, 0))
)


def chi(z):
    return (z**2 - CENTRE) * np.exp(-((z / 4) ** 4))


def skewed_line(rng, n=300):
    X = designs.with_constant(rng.uniform(-1, 1, (n, 2)))
    return X @ [1, 2, -1] + rng.lognormal(0, 0.7, n), X


def test_the_fit_solves_the_equations_and_has_their_sandwich(rng):
    y, X = skewed_line(rng)
    result = PenalizedModalNLS(y, X).fit(None, spread="constant", cov_type="HC0")
    multiple = result.bandwidth / result.scale
    left = 1 - (np.linalg.qr(X * np.sqrt(result.weights)[:, None])[0] ** 2).sum(axis=1)

    def scores(theta):
        z = (y - X @ theta[:-1]) / np.exp(theta[-1])
        psi = z * np.exp(-((z / multiple) ** 2) / 2)
        return np.column_stack([X * psi[:, None], left * chi(z / np.sqrt(left))])

    theta = np.append(result.params, np.log(result.scale))
    assert_allclose(scores(theta).mean(axis=0), 0, atol=2e-4)
    inverse = np.linalg.inv(optimize.approx_fprime(theta, lambda t: scores(t).sum(axis=0)))
    errors = np.linalg.norm(scores(theta) @ inverse.T, axis=0)
    assert_allclose(result.bse, errors[:-1], rtol=1e-3)


def test_the_bandwidth_is_the_soft_minimum_of_the_variance(rng):
    X = designs.with_constant(rng.uniform(size=400))
    result = PenalizedModalNLS(rng.standard_t(8, 400), X).fit(None, spread="constant")
    z, multiples = result.resid[:, None] / result.scale, np.geomspace(2, 4, 9)
    weights = np.exp(-((z / multiples) ** 2) / 2)
    variances = ((z * weights) ** 2).mean(0) / ((1 - (z / multiples) ** 2) * weights).mean(0) ** 2
    expected = np.exp(np.average(np.log(multiples), weights=variances ** (-4 * 400**0.5)))
    assert_allclose(result.bandwidth / result.scale, expected, rtol=0.01)


def test_a_row_weighs_one_over_its_spread(rng):
    x = rng.uniform(1, 10, 1000)
    X = designs.with_constant(x)
    result = PenalizedModalNLS(x + x * rng.normal(size=1000), X).fit(None)
    expected = sm.WLS(result.model.endog, X, result.weights / result.row_scale).fit()
    assert np.ptp(np.log(result.row_scale)) > 1
    assert_allclose(result.params, expected.params, rtol=1e-6)


def test_symmetric_errors_give_theorem_two(rng):
    draw = designs.moderate(rng, 5000, 3, "t(3)")
    result = draw.fit(penalty=None, spread="constant")
    assert_allclose(result.bse, draw.fit(penalty=None, bandwidth=result.bandwidth).bse, rtol=0.005)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_a_curves_power_is_found(rng, power):
    X = designs.with_constant(rng.normal(size=3000))
    mean = expmodel(X, [5, 1])
    result = PenalizedModalNLS(mean + 0.1 * mean**power * rng.normal(size=3000), X, expmodel).fit()
    assert_allclose(np.polyfit(np.log(mean), np.log(result.row_scale), 1)[0], power, atol=0.06)


@pytest.mark.parametrize("deviation", [0, 0.03, 0.3])
@pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
def test_a_quiet_group_leaves_the_others_errors_alone(deviation):
    def trial(rng):
        x, errors, quiet = *rng.normal(size=(2, 500)), rng.random(500) < 0.15
        y = np.where(quiet, 40 + deviation * errors, 30 + x + 3 * errors)
        both = PenalizedModalNLS.from_formula("y ~ x * d", {"x": x, "y": y, "d": quiet}).fit(None)
        alone = sm.OLS(y[~quiet], designs.with_constant(x[~quiet])).fit()
        return abs(both.bse["x"] / alone.bse[1] - 1) < 0.2

    assert_rate(trial)


def test_the_classical_covariance_holds_under_a_fitted_spread(rng):
    x = rng.uniform(1, 10, 5000)
    y = x + np.exp(0.3 * x) * rng.normal(size=5000)
    model = PenalizedModalNLS(y, designs.with_constant(x))
    assert_allclose(model.fit(None, cov_type="nonrobust").bse, model.fit(None).bse, rtol=0.1)


@pytest.mark.parametrize("errors", ["normal", "t(3)", "mixture"])
def test_long_tails_leave_no_gap(errors):
    assert_rate(lambda rng: designs.paper(rng, errors=errors).fit().record.fit.kept.all(), 0.99)


@pytest.mark.parametrize("n", [100, 400])
def test_selection_starts_from_the_spread_of_the_fit_with_every_term(rng, n):
    """A curve's largest values have most of the leverage, and would seem the least noisy."""
    draw = designs.paper(rng, n, 9)
    draw = replace(draw, y=draw.y + 0.5 * np.exp(draw.X @ draw.truth) * rng.normal(size=n))
    pilot, full = draw.fit().record.estimate.pilot, draw.fit(penalty=None)
    assert np.abs(np.log(pilot.scale / pilot.problem.precision / full.row_scale)).mean() < 0.015


def test_a_nearly_singular_system_does_not_blow_up_the_errors():
    """On the census, the spread's feedback nearly cancels the bread. R's nls gives 440.8 (35.0)."""
    result = PenalizedModalNLS.from_formula(
        "population ~ a * expit((year - b) / c)",
        load("carData/USPop"),
        start={"a": 400, "b": 1950, "c": 40},
    ).fit()
    assert 35.0 / 3 < result.bse["a"] < 35.0 * 3
