"""Instruments by control function, beside 2SLS."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import modalnls
from benchmarks.applied import instrumented
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, WeakInstrumentWarning, expmodel
from tests.reference import load
from tests.seeds import assert_rate

FORMULA = "y ~ x + noise + [d ~ z]"


def two_stage(y, X, Z):
    """2SLS with its HC0 errors."""
    fitted = Z @ np.linalg.lstsq(Z, X, rcond=None)[0]
    inverse = np.linalg.inv(fitted.T @ X)
    params = inverse @ fitted.T @ y
    return params, np.linalg.norm(fitted @ inverse * (y - X @ params)[:, None], axis=0)


@pytest.mark.parametrize(
    ("name", "controls", "endogenous", "instruments"),
    [
        ("card", "exper + expersq + black + smsa + south", "educ", "nearc4"),
        ("card", "black + smsa", "educ + exper", "nearc4 + age"),
        ("mroz", "exper + expersq", "educ", "fatheduc"),
        ("mroz", "exper + expersq", "educ", "fatheduc + motheduc"),
    ],
)
def test_least_squares_is_2sls(name, controls, endogenous, instruments):
    table = load(f"wooldridge/{name}")
    model = PenalizedNLS.from_formula(f"lwage ~ {controls} + [{endogenous} ~ {instruments}]", table)
    result = model.fit(None, cov_type="HC0")
    main, first = (
        smf.ols(f"lwage ~ {controls} + {terms}", table) for terms in (endogenous, instruments)
    )
    params, errors = two_stage(main.endog, main.exog, first.exog)
    assert_allclose(result.params, params, rtol=1e-7)
    assert_allclose(result.resid, main.endog - main.exog @ params, atol=1e-7)
    assert_allclose(result.bse, errors, rtol=1e-7 if first.exog.shape == main.exog.shape else 0.02)


def test_cards_return_to_schooling_is_linearmodels():
    formula = "lwage ~ exper + expersq + black + smsa + south + [educ ~ nearc4]"
    result = PenalizedNLS.from_formula(formula, load("wooldridge/card")).fit(None, cov_type="HC0")
    assert_allclose([result.params["educ"], result.bse["educ"]], [0.132289, 0.048521], atol=1e-6)


def test_the_first_stage_and_exogeneity_tests(rng):
    table = instrumented(rng, n=3000)
    result = PenalizedNLS.from_formula(FORMULA, table).fit(None)
    first = smf.ols("d ~ x + noise + z", table).fit(cov_type="HC3")
    assert_allclose(result.instrument_tests.first_stage_f["d"], first.tvalues["z"] ** 2)
    assert result.instrument_tests.exogeneity_pvalue < 0.001
    assert "First-stage F" in str(result.summary())
    assert_allclose(result.bootstrap(100, progress=False).bse, result.bse, rtol=0.3)


@pytest.mark.parametrize(
    ("curved", "gross"), [(False, "y"), (False, "d"), (False, "z"), (True, "")]
)
def test_outliers_do_not_decide(curved, gross):
    def trial(rng):
        table = instrumented(rng, curved, gross, 3000)
        result = PenalizedModalNLS.from_formula(FORMULA, table, expmodel if curved else None).fit()
        return abs(result.params["d"] - 0.5) < 3 * result.bse["d"] < 0.35

    assert_rate(trial)


def test_a_control_that_either_stage_needs_stays_in_both(rng):
    table = instrumented(rng, n=2000).assign(
        first=rng.normal(size=2000), second=rng.normal(size=2000)
    )
    table = table.eval("d = d + first").eval("y = y + 0.5 * first + second")
    formula = "y ~ x + first + second + [d ~ z]"
    result = PenalizedNLS.from_formula(formula, table).fit()
    assert_allclose(result.params, PenalizedNLS.from_formula(formula, table).fit(None).params)


@pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])
def test_with_absorbed_effects_and_saved(rng, model, tmp_path):
    table = (
        instrumented(rng, n=1500)
        .assign(unit=np.arange(1500) // 50)
        .eval("y = y + unit")
        .eval("z = z + unit")
    )
    result = model.from_formula(f"{FORMULA} | unit", table).fit()
    dense = PenalizedNLS.from_formula("y ~ C(unit) + x + [d ~ z]", table).fit(None)
    assert_allclose(result.params["d"], dense.params["d"], atol=0.04)
    for each in (result, result.refit()):
        each.save(tmp_path / "fit")
        loaded = modalnls.load(tmp_path / "fit")
        assert str(loaded.summary()) == str(each.summary())
        assert_allclose(loaded.get_robustcov_results("HC3").bse["d"], result.bse["d"], rtol=1e-3)
        assert_allclose(loaded.predict(table.drop(columns="z")), result.fittedvalues, atol=1e-3)


def test_a_dummy_takes_a_linear_first_stage(rng):
    table = instrumented(rng, n=4000).eval("t = 1.0 * (d > 0)").eval("y = y - 0.5 * d + t")
    result = PenalizedModalNLS.from_formula("y ~ x + [t ~ z]", table).fit()
    assert abs(result.params["t"] - 1) < 4 * result.bse["t"] < 1


def test_weak_instruments_are_named(rng):
    table = instrumented(rng).assign(e=lambda t: t.d + rng.normal(size=500))
    for formula in ("y ~ x + [d ~ noise]", "y ~ x + [d + e ~ z + noise]"):
        with pytest.warns(WeakInstrumentWarning, match=r"weak for d \(F"):
            PenalizedNLS.from_formula(formula, table).fit()


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (PenalizedNLS, "y ~ [d + x ~ z]", "Too few instruments"),
        (PenalizedNLS, "y ~ x + [d ~ x]", "collinear"),
        (PenalizedNLS, "y ~ d:x + [d ~ z]", "depends on an endogenous"),
        (PenalizedNLS, "y ~ [d ~ z] + [x ~ noise]", "once"),
        (PenalizedCQR, FORMULA, "Instruments work in"),
    ],
)
def test_refusals(rng, model, formula, message):
    with pytest.raises(ValueError, match=message):
        model.from_formula(formula, instrumented(rng))


def test_a_named_link_and_the_models_own_predictions(rng, tmp_path):
    table = instrumented(rng, curved=True)
    result = PenalizedModalNLS.from_formula("y ~ expmodel(x + [d ~ z])", table).fit()
    expected = np.exp(np.column_stack([np.ones(500), table.x, table.d]) @ result.params)
    result.save(tmp_path / "fit")
    found = result.model.predict(result.params), modalnls.load(tmp_path / "fit").predict(table)
    assert_allclose(found, [expected] * 2)
