"""Mean effects by quasi-likelihood, beside statsmodels' GLM and pyfixest."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special

import modalnls
from modalnls import (
    IdentificationWarning,
    LinkModel,
    PenalizedCQR,
    PenalizedModalNLS,
    PenalizedNLS,
    expmodel,
)
from tests.reference import load
from tests.seeds import assert_rate

fit, LOGIT = PenalizedNLS.from_formula, LinkModel(special.expit)
PROBIT = sm.families.links.Probit()


@pytest.mark.parametrize("weights", [None, "city"])
@pytest.mark.parametrize(
    ("response", "variance", "g", "family"),
    [
        ("hours", "poisson", expmodel, sm.families.Poisson()),
        ("faminc", "gamma", expmodel, sm.families.Gamma(sm.families.links.Log())),
        ("inlf", "binomial", LOGIT, sm.families.Binomial()),
        ("inlf", "binomial", LinkModel(PROBIT), sm.families.Binomial(PROBIT)),
        ("I(hours / 5000)", "binomial", LOGIT, sm.families.Binomial()),
    ],
)
def test_against_glm(response, variance, g, family, weights, tmp_path):
    table, formula = (
        load("wooldridge/mroz").eval("city = city + 1"),
        f"{response} ~ educ + age + kidslt6",
    )
    expected = smf.glm(formula, table, family=family, var_weights=weights and table.city)
    expected = expected.fit(cov_type="HC0", tol=1e-13)
    result = fit(formula, table, g, weights=weights).fit(None, variance=variance, cov_type="HC0")
    assert_allclose(result.params, expected.params, rtol=1e-6)
    assert_allclose(result.bse, expected.bse, rtol=1e-5)
    assert_allclose(result.scale**2, expected.pearson_chi2 / expected.df_resid, rtol=1e-6)
    assert result.get_prediction().conf_int(obs=True).min() >= 0
    result.save(tmp_path / "fit")
    loaded = modalnls.load(tmp_path / "fit", g)
    assert str(loaded.summary()) == str(result.summary())
    assert_allclose(loaded.get_robustcov_results("HC0").bse, result.bse)


def test_ppml_is_fepois():
    formula = "flow ~ np.log(distw) + rta + contig + comlang_off | iso_o + iso_d"
    result = fit(formula, load("gravity80"), expmodel).fit(None, variance="poisson")
    assert_allclose(result.params, [-0.825738, 0.398763, 0.382030, 0.234195], atol=1e-6)


def test_absorbed_effects_are_the_dummies():
    table, terms = load("AER/Fatalities"), "fatal ~ beertax + unemp"
    expected = smf.glm(f"{terms} + state + C(year)", table, family=sm.families.Poisson())
    expected = expected.fit(cov_type="HC0", tol=1e-13)
    result = fit(f"{terms} | state + year", table, expmodel).fit(
        None, variance="poisson", cov_type="HC0"
    )
    assert_allclose(
        [result.params, result.bse], [expected.params[-2:], expected.bse[-2:]], rtol=1e-6
    )


def test_overdispersion_lets_no_noise_in():
    def trial(rng):
        X = np.column_stack([np.ones(600), rng.normal(size=(600, 8))])
        y = rng.poisson(np.exp(3 + 0.5 * X[:, 1]) * rng.exponential(size=600))
        return list(
            np.flatnonzero(PenalizedNLS(y, X, expmodel).fit(variance="poisson").selected)
        ) == [0, 1]

    assert_rate(trial)


@pytest.mark.parametrize("effects", ["", " | city"])
def test_separation_is_named(effects):
    table = load("wooldridge/mroz").eval("old = 1.0 * ((hours == 0) & (age > 55))")
    with pytest.warns(IdentificationWarning, match="Separation: old can fit row 435"):
        result = fit(f"hours ~ educ + old{effects}", table, expmodel).fit(None, variance="poisson")
    rest = fit(f"hours ~ educ{effects}", table[table.old == 0], expmodel).fit(
        None, variance="poisson"
    )
    assert np.isnan(result.bse["old"])
    assert_allclose(
        [result.params["educ"], result.bse["educ"]],
        [rest.params["educ"], rest.bse["educ"]],
        rtol=1e-3,
    )


def test_a_response_outside_the_range_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1, but hours is 1610 in row 0"):
        fit("hours ~ educ", load("wooldridge/mroz"), LOGIT).fit(variance="binomial")


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedCQR])
@pytest.mark.parametrize(("response", "variance"), [("inlf", "binomial"), ("kidslt6", "poisson")])
def test_a_response_with_no_useful_mode_is_refused(model, response, variance):
    with pytest.raises(ValueError, match=f'{response} .*variance="{variance}"'):
        model.from_formula(f"{response} ~ educ", load("wooldridge/mroz")).fit()


def test_a_level_that_separates_is_named():
    table = load("wooldridge/mroz").eval("group = (age + 1) // 5")
    table.loc[table.group == 6, "inlf"] = 1
    with pytest.warns(IdentificationWarning, match="always 1, where group = 6"):
        result = fit("inlf ~ educ | group", table, LOGIT).fit(None, variance="binomial")
    rest = fit("inlf ~ educ | group", table[table.group > 6], LOGIT).fit(None, variance="binomial")
    assert_allclose(result.params, rest.params, rtol=1e-6)
