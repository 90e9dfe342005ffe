import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import robustness
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
from tests.samples import near
from tests.seeds import assert_rate, generator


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
    def trial(rng):
        draw = robustness.leverage(rng, 0.1)
        draw.X[:40, 0] += 2
        result = draw.fit()
        margins = result.get_margeff()
        assert result.outliers[:40].all()
        expected = result.fittedvalues[40:].mean() * result.params
        return (
            near(margins.margeff, expected, 1e-8)
            and (np.isnan(margins.margeff_se) == ~result.selected).all()
            and "40 outliers" in str(margins.summary())
        )

    assert_rate(trial, 0.85)


def test_a_dropped_column_never_has_an_error():
    for seed in range(10):
        result = robustness.leverage(generator(seed), 0.1).fit()
        assert np.isnan(result.get_margeff().margeff_se[~result.selected]).all()


def test_a_term_that_depends_on_other_rows_is_refused(survey):
    result = PenalizedNLS.from_formula("y ~ I(x1 - x1.mean())", survey).fit()
    for use in (result.get_margeff, lambda: result.predict(survey[:3])):
        with pytest.raises(ValueError, match=r"center\(\)"):
            use()


def test_an_incomplete_row_has_no_band(result, survey):
    new = survey[:3].assign(x1=[0, np.nan, 1]).set_axis([7, 7, 7])
    bands = result.get_prediction(new).summary_frame()
    assert bands.isna().all(axis=1).tolist() == [False, True, False]
    assert_allclose(bands["mean"], result.predict(new))


@pytest.mark.parametrize("method", ["dydx", "eyex", "dyex", "eydx"])
@pytest.mark.parametrize("at", ["overall", "mean"])
def test_the_short_way_for_an_index_equals_the_general_one(rng, at, method):
    data = pd.DataFrame(rng.uniform(1, 2, (300, 4)), columns=list("abcd"))
    data["f"] = rng.choice(list("pqr"), 300)
    index = 0.5 * data.a * (data.f == "q") + np.log(data.b) + 0.3 * data.a * data.c
    data["y"] = np.exp(index) + rng.normal(0, 0.05, 300)
    formula = "y ~ a * f + log(b) + a * c + d"
    short, general = (
        PenalizedNLS.from_formula(formula, data, g).fit().get_margeff(at, method)
        for g in (expmodel, lambda X, beta: np.exp(X @ beta))
    )
    assert short.names == general.names
    assert short.margeff[-1] == general.margeff[-1] == 0
    np.testing.assert_allclose(short.margeff, general.margeff, rtol=1e-6)
    np.testing.assert_allclose(short.margeff_cov, general.margeff_cov, rtol=1e-4, atol=1e-12)
