"""Leverage corrections and degrees of freedom under clusters and HAC."""

import tracemalloc

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import modalnls
from modalnls import PenalizedModalNLS, PenalizedNLS
from tests.reference import load

EMPLOYMENT = "np.log(emp) ~ np.log(wage) + np.log(capital) + np.log(output)"
# From clubSandwich: the errors, Satterthwaite's df, and the HTZ test of wage and output.
CLUB_SANDWICH = {
    ("sector", "CR2"): (
        [3.07057544113, 0.5167795705048, 0.0223708956691, 0.3668282015155],
        [4.48937216519, 3.34393707165, 6.78309228264, 4.00987683923],
        [2.51206950245, 3.54164263434],
    ),
    ("sector", "CR3"): (
        [4.2272995877548, 0.7002087010171, 0.0234538905175, 0.4889569875143],
        [4.27567332056, 2.27880848923, 6.44893593441, 3.69559190623],
        [1.64978542092, 2.70005660971],
    ),
    ("firm", "CR2"): (
        [1.2974619216201, 0.2200242495456, 0.0335320049575, 0.2026518954546],
        [101.7376119274, 27.408758381, 43.016778349, 92.8572056157],
        [5.38251541216, 54.69300379357],
    ),
    ("firm", "CR3"): (
        [1.3298058296763, 0.2274783388185, 0.0345440055702, 0.2056413631858],
        [101.1896273947, 25.142537643, 41.7234974596, 92.4957109807],
        [5.19700430568, 51.48031985886],
    ),
}


def employment(cov_type, groups):
    model = PenalizedNLS.from_formula(EMPLOYMENT, load("plm/EmplUK"))
    return model.fit(None, cov_type=cov_type, cov_kwds={"groups": groups})


@pytest.mark.parametrize(("groups", "cov_type"), CLUB_SANDWICH)
def test_against_club_sandwich(groups, cov_type):
    result, (errors, df, joint) = employment(cov_type, groups), CLUB_SANDWICH[groups, cov_type]
    assert_allclose([result.bse, result.df_params], [errors, df], rtol=1e-8)
    assert_allclose(result.pvalues, 2 * stats.t.sf(abs(result.params / errors), df), rtol=1e-6)
    test = result.wald_test(np.eye(4)[[1, 3]])
    assert_allclose([test.statistic, test.df_denom], joint, rtol=1e-8)


@pytest.mark.parametrize("cov_type", ["CR2", "cluster"])
def test_fixed_effects_nested_in_the_clusters(cov_type):
    def fit(terms):
        formula = f"l_homicide ~ {terms} + C(sid) + C(year)"
        model = PenalizedNLS.from_formula(formula, load("causaldata/castle"))
        return model.fit(None, cov_type=cov_type, cov_kwds={"groups": "sid"})

    result = fit("post")
    assert_allclose(
        [result.bse["post"], result.df_params["post"]], [0.05608996578, 36.83112], rtol=1e-6
    )
    test = fit("post + unemployrt + poverty").wald_test("post, unemployrt, poverty")
    assert_allclose([test.statistic, test.df_denom], [1.16970962826, 28.69386553883])


def test_every_route_to_a_coefficient_has_its_degrees_of_freedom(survey, tmp_path):
    model = PenalizedModalNLS.from_formula(
        "y ~ x1 + x2", survey.assign(x2=survey.firm < 3).eval("x2 = x2 * 1.0")
    )
    result = model.fit(None, cov_type="cluster", cov_kwds={"groups": "firm"})
    result.save(tmp_path / "fit")
    limits = result.conf_int().loc["x2"]
    assert result.df_params["x2"] < 4 < result.df_params["x1"]
    assert_allclose(result.t_test("x2").conf_int()[0], limits)
    assert_allclose(result.t_test("x1, x2").conf_int()[1], limits)
    assert_allclose(result.delta("x2").conf_int()[0], limits)
    assert_allclose(result.get_margeff().conf_int()[1], limits, rtol=1e-6)
    assert_allclose(result.wald_test("x2").pvalue, result.pvalues["x2"])
    assert_allclose(modalnls.load(tmp_path / "fit").conf_int(), result.conf_int())
    band = result.get_prediction({"x1": [0], "x2": [1]}).conf_int()
    assert_allclose(band, result.t_test("Intercept + x2").conf_int())
    result.remove_data()
    assert_allclose(result.t_test("x2").conf_int()[0], limits)


def test_cr1_is_statsmodels():
    data = load("plm/EmplUK")
    expected = smf.ols(EMPLOYMENT, data).fit(
        cov_type="cluster", cov_kwds={"groups": data.sector}, use_t=True
    )
    assert_allclose(employment("CR1", "sector").conf_int(), expected.conf_int())


def test_two_ways_add_up():
    pair = load("plm/EmplUK").eval("sector * 10000 + year")
    parts = [employment("CR2", groups).cov_params() for groups in ("sector", "year", pair)]
    both = employment("CR2", ["sector", "year"])
    assert_allclose(both.bse**2, np.diag(parts[0] + parts[1] - parts[2]), rtol=0.05)
    assert (both.df_params <= employment("CR2", "sector").df_params + 1e-9).all()


@pytest.mark.parametrize("n", [200, 30_000])
@pytest.mark.parametrize("order", [2, 3])
def test_single_rows_as_clusters_give_hc(rng, n, order):
    X = rng.normal(size=(n, 2))
    result = PenalizedNLS(X[:, 0] * (1 + rng.normal(size=n)), X).fit(None, cov_type=f"HC{order}")
    clustered = result.get_robustcov_results(f"CR{order}", groups=np.arange(n))
    assert_allclose(clustered.bse, result.bse, rtol=1e-6)


def test_hac_without_lags_is_hc3(survey):
    result = PenalizedNLS.from_formula("y ~ x1 + x2", survey).fit(None)
    assert_allclose(result.get_robustcov_results("HAC", maxlags=0).conf_int(), result.conf_int())


def test_a_huge_cluster_needs_no_square_matrix(rng):
    groups, X = np.r_[np.zeros(100_000), np.arange(3000) // 100 + 1], rng.normal(size=(103_000, 3))
    result = PenalizedNLS(X[:, 0] + rng.normal(size=len(X)), X).fit(None)
    tracemalloc.start()
    df = result.get_robustcov_results("cluster", groups=groups).df_params
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * X.nbytes
    assert (df < 2).all()


def test_a_huge_cluster_with_its_own_error_is_not_believed(rng):
    groups = np.r_[np.arange(290) // 10 + 1, [0] * 290]
    X, rejections = np.column_stack([np.ones(580), groups < 10]), np.zeros(2)
    for _ in range(100):
        result = PenalizedNLS(rng.normal(size=30)[groups] + rng.normal(size=580), X).fit(None)
        kinds = (result.get_robustcov_results(kind, groups=groups) for kind in ("cluster", "CR1"))
        rejections += [each.pvalues[1] < 0.05 for each in kinds]
    assert rejections[0] <= 10
    assert rejections[1] >= 25
