"""Inputs on which other tools fail."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from modalnls import (
    BoundaryWarning,
    ExactFitWarning,
    IdentificationWarning,
    MassPointWarning,
    PenalizedModalNLS,
    PenalizedNLS,
    expmodel,
)
from tests.reference import load

CES = "log(Y) ~ a - v/rho*log(d*K**-rho + (1-d)*L**-rho)"
both_models = pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])


def growth(X, b):
    return b[0] * np.exp(b[1] * X[:, 0])


def models(data, start, **arguments):
    """a*exp(b*x) as a formula, as a callable, and as one that needs differences."""
    yield PenalizedNLS.from_formula("y ~ a*exp(b*x)", data, start=start, **arguments)
    yield PenalizedNLS(data.y, data.x, growth, start=start, **arguments)
    yield PenalizedNLS(data.y, data.x, lambda X, b: growth(X, b.real), start=start, **arguments)


def assert_is_the_known_fit(model, unit=1.0):
    result = model.fit(cov_type="nonrobust")
    assert_allclose(result.params * [1, unit], [2.0404, 0.19515], rtol=3e-5)
    assert_allclose(result.bse * [1, unit], [0.0921, 0.00944], rtol=6e-4)


def equipment():
    data = load("Equipment")
    return pd.DataFrame({"Y": data.valueadded, "K": data.capital, "L": data.labor}).div(
        data.firms, axis=0
    )


@pytest.mark.parametrize("shift", [0, 100])
def test_the_intercept_is_never_shrunk(small, shift):
    data = small.assign(x=small.x - 3.5, y=small.y + shift)
    result = PenalizedNLS.from_formula("y ~ x", data).fit(alpha=1e6)
    assert_allclose(result.params, [small.y.mean() + shift, 0])


def test_float32(small):
    for model in models(small.astype({"x": "float32"}), {"a": 1, "b": 0.1}):
        assert_is_the_known_fit(model)


@pytest.mark.parametrize("unit", [1e9, 1e-9])
def test_extreme_units(small, unit):
    for model in models(small.assign(x=small.x * unit), {"a": 2, "b": 0}):
        assert_is_the_known_fit(model, unit)


def test_bounds_match_by_name(small):
    for model in models(small, {"a": 3, "b": 0.6}, bounds={"b": (0, None), "a": (0.5, None)}):
        assert_is_the_known_fit(model)


@both_models
def test_parameters_that_cannot_be_told_apart(small, model):
    with pytest.warns(IdentificationWarning, match="a, c are not separately identified"):
        result = model.from_formula(
            "y ~ a*exp(b*x + c)", small, start={"a": 1, "b": 0.1, "c": 0}
        ).fit()
    assert result.bse.isna().tolist() == [True, False, True]
    assert "a (not identified)" in str(result.summary())
    assert_allclose(result.params["b"], 0.195, atol=2e-3)


@both_models
def test_an_unused_parameter(small, model):
    start = {"a": 1, "b": 0.1, "idle": 1}
    with pytest.raises(ValueError, match="'idle'"):
        model.from_formula("y ~ a*exp(b*x)", small, start=start)
    with pytest.raises(ValueError, match="'idle'"):
        model(small.y, small.x, growth, start=start).fit()


def test_covariance_types_differ(small):
    model = next(models(small, {"a": 1, "b": 0.1}))
    hc0, hc1, hc3 = (model.fit(cov_type=kind).bse["b"] for kind in ("HC0", "HC1", "HC3"))
    result = model.fit()
    scores = np.linalg.pinv(
        result.fittedvalues.to_numpy()[:, None] * small.x.to_numpy()[:, None] ** [0, 1]
    )[1]
    assert_allclose(hc0, np.linalg.norm(scores * result.resid))
    assert_allclose(hc1, hc0 * np.sqrt(6 / 4))
    assert hc3 > 1.1 * hc1


def test_exact_for_most_rows():
    with pytest.warns(MassPointWarning), pytest.warns(ExactFitWarning, match="5 of 6"):
        result = PenalizedModalNLS([4, 4, 4, 4, 4, 50], np.ones(6)).fit()
    assert_allclose(result.params, [4])
    assert result.outliers.tolist() == [False] * 5 + [True]


@both_models
def test_exact_data(small, model):
    data = small.assign(y=3 * np.exp(0.2 * small.x))
    with pytest.warns(ExactFitWarning):
        result = model.from_formula("y ~ a*exp(b*x)", data, start={"a": 1, "b": 0.1}).fit()
    assert_allclose(result.params, [3, 0.2], rtol=1e-10)
    assert "b (exact)" in str(result.summary())


def test_errors_stop_changing_as_an_outlier_grows():
    results = []
    for rate in (60, 6000):
        data = load("Puromycin_treated")
        data.loc[11, "rate"] = rate
        start = {"Vm": 200, "K": 0.1}
        results.append(
            PenalizedModalNLS.from_formula("rate ~ Vm*conc/(K+conc)", data, start=start).fit()
        )
    without = PenalizedModalNLS.from_formula("rate ~ Vm*conc/(K+conc)", data[:11], start=start)
    assert (abs(results[0].params - without.fit().params) < 0.1 * results[0].bse).all()
    assert_allclose(results[0].bse, results[1].bse, rtol=1e-2)


def test_a_mass_point_is_named():
    model = PenalizedModalNLS.from_formula("area ~ temp + RH + wind + rain", load("forestfires"))
    with pytest.warns(MassPointWarning, match="48%"):
        result = model.fit()
    assert result.scale > 1
    assert "mass point" in str(result.summary())


def test_gravity_with_zero_flows():
    formula = "flow ~ log(distw) + log(gdp_o) + log(gdp_d)"
    with pytest.warns(MassPointWarning, match="5% of its values equal 0"):
        result = PenalizedModalNLS.from_formula(formula, load("gravity80"), g=expmodel).fit()
    assert result.converged
    assert -1.4 < result.params["log(distw)"] < -0.7


@pytest.mark.parametrize("rho", [0, 0.5])
def test_ces_formula(rho):
    model = PenalizedNLS.from_formula(
        CES, equipment(), start={"a": 1, "v": 1, "rho": rho, "d": 0.5}
    )
    result = model.fit(cov_type="nonrobust")
    assert_allclose([result.params["rho"], result.bse["rho"]], [1.340, 1.412], atol=6e-4)


def test_an_estimate_on_its_bound_has_no_test():
    start = {"a": 1, "v": 1, "rho": 3, "d": 0.5}
    model = PenalizedNLS.from_formula(CES, equipment(), start=start, bounds={"rho": (2, None)})
    with pytest.warns(BoundaryWarning, match="rho"):
        result = model.fit()
    assert result.params["rho"] == 2
    assert result.pvalues.isna().tolist() == [False, False, True, False]
    assert "rho (at bound)" in str(result.summary())


@pytest.mark.parametrize("text", ["n/a", "2,5"])
def test_numbers_read_as_text(survey, text):
    data = survey.assign(year=survey.year.astype(str))
    data.loc[3:9, "year"] = text
    with pytest.raises(ValueError, match=f"'year'.*row 3.*'{text}'"):
        PenalizedNLS.from_formula("y ~ year", data)
    assert len(PenalizedNLS.from_formula("y ~ C(year)", data).fit(None).params) == 11
