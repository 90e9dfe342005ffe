"""The allowance for selection, beside its formula and the full model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import modalnls
from benchmarks import intervals
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC
from tests.samples import projection
from tests.seeds import generator

FORMULA = "y ~ x + other + control + noise"


@pytest.fixture(scope="module")
def data():
    """`control` is correlated 0.85 with x, and its t-value is near 1.5 whatever the seed."""
    x, other, rest, noise, errors = generator(0).normal(size=(5, 400))
    table = pd.DataFrame(
        {"x": x, "other": other, "control": 0.85 * x + 0.53 * rest, "noise": noise}
    )
    errors -= projection(errors, table.to_numpy())
    return table.assign(y=1 + x + other + 0.14 * table.control + errors)


def test_it_is_the_omitted_variable_formula(data):
    result = PenalizedNLS.from_formula(FORMULA, data).fit(cov_type="nonrobust")
    small, full = smf.ols("y ~ x + other", data).fit(), smf.ols(FORMULA, data).fit()
    moved = (small.params["x"] - full.params["x"]) ** 2
    variance = full.normalized_cov_params.loc["x", "x"] * small.scale
    assert list(result.selected) == [True, True, True, False, False]
    assert_allclose(result.bse["x"] ** 2, variance + moved)
    assert_allclose(result.bse[["Intercept", "other"]], small.bse[["Intercept", "other"]])


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS, PenalizedCQR])
def test_everything_uses_it(data, model, tmp_path):
    built = model.from_formula(FORMULA, data)
    result, plain, kept = built.fit(), built.fit(allowance=False), ["Intercept", "x", "other"]
    assert_array_equal(result.params, plain.params)
    assert_array_equal([result.xi, result.omega], [plain.xi, plain.omega])
    assert not plain.allowance.to_numpy().any()
    assert_allclose(
        result.cov_params().loc[kept, kept], plain.cov_params().loc[kept, kept] + result.allowance
    )
    error = result.bse["x"]
    assert error > 1.5 * plain.bse["x"]
    result.save(tmp_path / "fit")
    new = {"x": [2.0], "other": [0], "control": [0], "noise": [0]}
    assert_allclose(result.get_prediction(new).se_mean, result.t_test("Intercept + 2 * x").sd[0])
    errors = [
        result.t_test("x").sd.item(),
        result.delta("x").sd.item(),
        result.get_margeff().summary_frame().loc["x", "Std. Err."],
        result.refit().bse["x"],
        result.refit().get_robustcov_results("HC3").bse["x"],
        result.get_robustcov_results("HC3").bse["x"],
        modalnls.load(tmp_path / "fit").bse["x"],
    ]
    assert_allclose(errors, error, rtol=1e-5)
    text = " ".join(str(result.summary()).split())
    assert "x (widened)" in text
    assert "other (widened)" not in text
    assert (
        f"dropping control. Taking the selected model as given, they are: x {plain.bse['x']:.4f}"
        in text
    )
    assert "take the selected model as given" in str(plain.summary())


def test_a_nested_test_uses_it(data):
    smaller = PenalizedNLS.from_formula("I(y - x) ~ other", data).fit(None)
    built = PenalizedNLS.from_formula("I(y - x) ~ x + other + control", data, unpenalized=["x"])
    wide, plain = (
        built.fit(allowance=a).refit().compare_restricted(smaller) for a in (True, False)
    )
    assert wide.statistic < 0.5 * plain.statistic


@pytest.mark.parametrize("column", ["x", "control"])
def test_a_columns_origin_and_units_do_not_widen_the_bands(data, column):
    moved = data.assign(**{column: 1e4 * (data[column] + 30)})
    first, second = (PenalizedNLS.from_formula(FORMULA, table).fit() for table in (data, moved))
    assert_allclose(first.get_prediction().se_mean, second.get_prediction().se_mean, rtol=0.1)


def test_a_multiplier_is_a_constant_too(data):
    table = data.assign(y=np.exp(0.05 * data.y))
    fits = [
        PenalizedNLS.from_formula(
            "y ~ a * exp(b * x + c * other + d * control)",
            table.assign(control=table.control + shift),
            start={"a": 1, "b": 0, "c": 0, "d": 0},
            penalized=["d"],
        ).fit()
        for shift in (0, 10)
    ]
    assert fits[0].allowance.loc["b", "b"] > 0
    assert_allclose(fits[0].bse, fits[1].bse, rtol=1e-5)


def test_dropped_frame_is_each_term_put_back(data):
    table = PenalizedNLS.from_formula(FORMULA, data).fit().dropped_frame()
    assert list(table.index) == ["control", "noise"]
    for name, row in table.iterrows():
        wider = smf.ols(f"y ~ x + other + {name}", data).fit(cov_type="HC3", use_t=True)
        expected = [wider.params[name], wider.bse[name], *wider.conf_int().loc[name]]
        assert_allclose(row[["coef", "std_err", "ci_lower", "ci_upper"]], expected)
    assert PenalizedNLS.from_formula(FORMULA, data).fit(None).dropped_frame().empty


def test_a_single_index(data):
    table = data.assign(y=3 * np.sin(0.5 * (data.x + data.other)) + data.y - data.x - data.other)
    built = PenalizedSIVC.from_formula("y ~ 1", table, index="x + other + control")
    result, plain = built.fit(), built.fit(allowance=False)
    assert result.bse["x"] > 1.2 * plain.bse["x"]
    assert abs(result.dropped_frame().loc["control", "t"]) < 3.5
    assert result.allowance.shape == (2, 2)


@pytest.mark.parametrize("name", ["30 weak confounders, n = 500", "200 x 300"])
def test_intervals_hold_beside_confounders(name):
    covered = np.zeros(3)
    for seed in range(8):
        draw = intervals.OTHER_DESIGNS[name](generator(seed))
        fits = draw.fit(), draw.fit(focus=True), draw.fit(allowance=False)
        covered += [low <= 0.5 <= high for low, high in (fit.conf_int()[0] for fit in fits)]
    assert min(covered[:2]) >= 6
    assert covered[2] < covered[0]
