import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import robustness
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
from tests.reference import load


def test_one_effect_for_a_variable_and_its_square(small):
    result = PenalizedNLS.from_formula("y ~ x + I(x**2)", small, g=expmodel).fit(None)
    table = result.get_margeff().summary_frame()
    assert list(table.index) == ["x"]
    assert_allclose(table["dy/dx"], 0.8297, atol=5e-5)


@pytest.fixture
def result(survey):
    formula = "y ~ C(region, Treatment('north')) + x1 * union + log(w)"
    return PenalizedModalNLS.from_formula(formula, survey, g=expmodel).fit(None)


def effects(result, **options):
    margins = result.get_margeff(**options)
    return pd.DataFrame([margins.margeff, margins.margeff_se], columns=margins.names)


def assert_effect(actual, result, function):
    expected = result.delta(function)
    assert_allclose(actual, [expected.effect[0], expected.sd[0]], rtol=1e-6)


def test_average_effects_written_out(result, survey):
    def mean(b, **changes):
        return result.model.predict(b, survey.assign(**changes))

    table = effects(result, dummy=True)
    assert list(table) == ["region[T.east]", "region[T.west]", "x1", "union", "w"]
    assert_effect(
        table["x1"], result, lambda b: (mean(b) * (b["x1"] + b["x1:union"] * survey.union)).mean()
    )
    assert_effect(table["w"], result, lambda b: (mean(b) * b["log(w)"] / survey.w).mean())
    assert_effect(table["union"], result, lambda b: (mean(b, union=1) - mean(b, union=0)).mean())
    assert_effect(
        table["region[T.west]"],
        result,
        lambda b: (mean(b, region="west") - mean(b, region="north")).mean(),
    )
    assert_effect(
        effects(result, at={"union": 1})["x1"],
        result,
        lambda b: mean(b, union=1).mean() * (b["x1"] + b["x1:union"]),
    )


def test_elasticities(result):
    assert_effect(effects(result, method="eyex")["w"], result, "log(w)")
    assert_effect(effects(result, method="eydx", atexog={"union": 0})["x1"], result, "x1")


def test_at_the_means(survey):
    result = PenalizedNLS.from_formula("y ~ region + x1", survey, g=expmodel).fit(None)
    centre = result.model.exog.mean(axis=0)
    assert_effect(effects(result, at="mean")["x1"], result, lambda b: np.exp(centre @ b) * b["x1"])


def test_arrays_and_bad_leverage():
    draw = robustness.leverage(np.random.default_rng(0), 0.1)
    result = draw.fit()
    margins = result.get_margeff()
    assert_allclose(margins.margeff, result.fittedvalues[40:].mean() * result.params, atol=1e-8)
    assert (np.isnan(margins.margeff_se) == ~result.selected).all()
    assert "40 outliers" in str(margins.summary())


def test_a_term_that_depends_on_other_rows_is_refused(survey):
    result = PenalizedNLS.from_formula("y ~ I(x1 - x1.mean())", survey).fit()
    for use in (result.get_margeff, lambda: result.predict(survey[:3])):
        with pytest.raises(ValueError, match=r"center\(\)"):
            use()


def test_prediction_intervals_follow_the_spread():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.uniform(0, 3, 8000)})
    data["y"] = np.exp(data.x) * (1 + 0.1 * rng.normal(size=8000))
    train, new = data[:4000].copy(), data[4000:]
    train.loc[:199, "y"] = 1000
    bands = (
        PenalizedModalNLS.from_formula("y ~ x", train, g=expmodel)
        .fit()
        .get_prediction(new)
        .summary_frame()
    )
    inside = new.y.between(bands.obs_ci_lower, bands.obs_ci_upper)
    assert_allclose(inside.groupby(new.x > 1.5).mean(), 0.95, atol=0.02)


def test_an_incomplete_row_has_no_band(result, survey):
    new = survey[:3].assign(x1=[0, np.nan, 1]).set_axis([7, 7, 7])
    bands = result.get_prediction(new).summary_frame()
    assert bands.isna().all(axis=1).tolist() == [False, True, False]
    assert_allclose(bands["mean"], result.predict(new))


def test_bands_stop_changing_as_an_outlier_grows():
    bands = []
    for rate in (60, 6000):
        data = load("Puromycin_treated")
        data.loc[11, "rate"] = rate
        result = PenalizedModalNLS.from_formula("rate ~ michaelis_menten(conc)", data).fit()
        bands.append(result.get_prediction({"conc": [0.05, 1]}).summary_frame())
    assert_allclose(*bands, rtol=1e-2)
