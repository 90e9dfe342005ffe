"""Real models on which errors after selection, or the summary, once misled."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from benchmarks import after_selection
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC
from modalnls.results.render import number
from tests.reference import load
from tests.samples import projection

pytestmark = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")


def note(result, opening):
    (found,) = (text for text in result.summary().notes if text.startswith(opening))
    return found


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS])
def test_a_translog(model):
    table = after_selection.translog()
    for rows in (table, table - table.mean()):
        built = model.from_formula(after_selection.TRANSLOG, rows)
        result, full = built.fit(), built.fit(None)
        assert not result.selected.all()
        for view in (result, result.refit()):
            assert 0.007 < view.get_margeff().margeff_se[0] < 0.011
            ratios = view.get_prediction().se_mean / full.get_prediction().se_mean
            assert 0.8 < np.median(ratios) < 1.2
            assert ratios.max() < 3


def test_cov_params_serves_a_margin_by_hand():
    table = after_selection.translog()
    result = PenalizedNLS.from_formula(after_selection.TRANSLOG, table).fit()
    means = table.mean()
    gradient = pd.Series({"q": 1, "q:w": means.w, "q:r": means.r, "I(q ** 2)": 2 * means.q})
    covariance = result.cov_params().loc[gradient.index, gradient.index]
    assert (gradient @ covariance @ gradient) ** 0.5 < 0.025


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS, PenalizedCQR])
def test_a_sum_of_lags(model):
    table, total = after_selection.phillips(), "u1 + u2 + u3 + u4"
    options = {"quantile_weights": "optimal"} if model is PenalizedCQR else {}
    result = model.from_formula(after_selection.PHILLIPS, table).fit(cov_type="HAC", **options)
    assert not result.selected[["u3", "u4"]].all()
    for test in (result.t_test(total), result.delta(total)):
        assert_allclose(test.sd, 0.07, rtol=0.1)
    assert result.wald_test_terms(combine_terms=["u"]).table.loc["u", "df_constraint"] == 4


@pytest.mark.parametrize("penalty", [{}, {"alpha": 5.0}])
def test_least_squares_is_shown_whether_the_term_is_kept_or_not(penalty):
    table = after_selection.juice()
    options = {"cov_type": "HAC", "cov_kwds": {"maxlags": 7, "use_correction": False}}
    result = PenalizedModalNLS.from_formula("y ~ fdd", table).fit(**options, **penalty)
    assert result.selected["fdd"] == (not penalty)
    row = result.compare_least_squares().loc["fdd"]
    assert_allclose(row[["least_squares", "least_squares_std_err"]], [0.467, 0.133], atol=5e-4)
    assert re.search(r"fdd 0\.4672 \(0\.1331\)", note(result, "Least squares"))


@pytest.mark.parametrize(
    ("name", "formula", "shown"),
    [
        (
            "causaldata/nsw_mixtape",
            "re78 ~ treat + age + educ + black + hisp + marr + nodegree + re74 + re75",
            ["treat"],
        ),
        (
            "wooldridge/driving",
            "totfatrte ~ bac08 + bac10 + perse + sbprim + sbsecon + sl70plus + gdl + C(state)"
            " + C(year)",
            ["bac08", "bac10"],
        ),
    ],
)
def test_the_summary_shows_what_was_dropped(name, formula, shown):
    table = load(name)
    result = PenalizedNLS.from_formula(formula, table).fit()
    full, text = smf.ols(formula, table).fit(cov_type="HC3", use_t=True), note(result, "Dropped, ")
    assert not result.selected[shown].any()
    for term in result.params.index[~result.selected]:
        entry = f"{term} {number(full.params[term])} ({number(full.bse[term])})"
        assert (entry in text) == (full.pvalues[term] < 0.05)
    assert all(term in text for term in shown)
    assert "focus=" in text


def test_a_dropped_factor_is_tested_as_a_whole(rng):
    table = pd.DataFrame({"x": rng.normal(size=300), "arm": list("abc") * 100})
    errors = rng.normal(size=300)
    errors -= projection(errors, np.c_[table.x, pd.get_dummies(table.arm) * 1.0])
    table["y"] = table.x + 0.19 * table.arm.map({"a": 0, "b": 1, "c": -1}) + errors / errors.std()
    result = PenalizedNLS.from_formula("y ~ x + arm", table).fit(criterion="bic")
    test = smf.ols("y ~ x + arm", table).fit(cov_type="HC3").f_test("arm[T.b], arm[T.c]")
    assert f"jointly p = {test.pvalue:.3f}" in note(result, "Dropped, ")


def test_a_gap_and_skew_that_the_outliers_make():
    table = load("wooldridge/openness")
    result = PenalizedModalNLS.from_formula("inf ~ lpcinc + [open ~ lland]", table).fit()
    assert "open -0.3375" in note(result, "Least squares")
    assert "to the right" in note(result, "The residuals are skewed")


def test_clean_data_has_no_note_on_least_squares(survey):
    survey["y"] = survey.x1 + np.sin(7.0 * survey.index)
    result = PenalizedModalNLS.from_formula("y ~ x1 + x2 + z1 + region", survey).fit()
    assert "Least squares" not in str(result.summary())


@pytest.mark.parametrize("copies", [1, 8])
@pytest.mark.parametrize(
    ("cov_type", "groups"),
    [("cluster", "firm"), ("CR3", ["year", "pair"]), ("cluster", "pair"), ("HAC", None)],
)
@pytest.mark.parametrize("terms", ["", " + I(value**2) + I(capital**2) + year", " | year"])
def test_remove_data_changes_no_number(copies, cov_type, groups, terms):
    table = pd.concat([load("plm/Grunfeld")] * copies, ignore_index=True)
    table["pair"] = table.index // 2
    result = PenalizedNLS.from_formula(f"inv ~ value + capital{terms}", table).fit(
        cov_type=cov_type, cov_kwds=groups and {"groups": groups}
    )

    def numbers(fit):
        tables = (
            fit.get_prediction(table[:5]).summary_frame(),
            fit.summary_frame().iloc[:, :6],
            fit.cov_params(),
            fit.t_test("value - capital").conf_int(),
            fit.delta("exp(value) * (1 + capital)").conf_int(),
            fit.f_test("value, capital").pvalue,
        )
        return np.concatenate([np.ravel(each) for each in tables])

    before = numbers(result)
    result.remove_data()
    assert_allclose(numbers(pickle.loads(pickle.dumps(result))), before, rtol=1e-7)


@pytest.mark.parametrize("cov_type", ["cluster", "HAC"])
def test_remove_data_keeps_nothing_of_small_clusters(rng, cov_type):
    x = rng.normal(size=(10_000, 3))
    groups = {"groups": np.arange(10_000) // 2} if cov_type == "cluster" else None
    result = PenalizedNLS(x.sum(axis=1) + rng.normal(size=10_000), x).fit(
        cov_type=cov_type, cov_kwds=groups
    )
    result.remove_data()
    assert len(pickle.dumps(result)) < x.nbytes / 10


def test_remove_data_after_a_single_index(survey):
    built = PenalizedSIVC.from_formula("y ~ 1", survey, index="x1 + x2 + z1")
    result = built.fit(cov_type="cluster", cov_kwds={"groups": "firm"})
    before = result.get_prediction(survey[:3]).conf_int()
    result.remove_data()
    assert_allclose(result.get_prediction(survey[:3]).conf_int(), before, rtol=1e-7)


def test_a_shrunk_slope_has_the_penalty_in_its_bread(rng):
    """Equation (2.6), written out. SCAD's second derivative is -1 / 2.7 where it bends."""
    X, errors = rng.normal(size=(2000, 2)) * [1, 2.5], rng.normal(size=2000)
    for _ in range(20):
        errors -= projection(errors * np.exp(-(errors**2) / 2), X)
    options = {"alpha": 0.05, "standardize": False, "bandwidth": 1}
    result = PenalizedModalNLS(X @ [1, 0.125] + errors, X).fit(**options, cov_type="HC0")
    assert 0.05 < result.params[1] < 0.185
    kernel = np.exp(-(result.resid**2) / 2) / np.sqrt(2 * np.pi)
    xi = X.T * (kernel * (1 - result.resid**2)) @ X / 2000
    omega = X.T * (kernel * result.resid) ** 2 @ X / 2000
    inverse = np.linalg.inv(xi + np.diag([0, -1 / 2.7]))
    assert_allclose(result.cov_params(), inverse @ omega @ inverse / 2000, rtol=1e-6)
    assert_allclose(result.get_robustcov_results("HC3").bse, result.bse, rtol=0.02)
    assert result.bse[1] > 1.4 * result.refit().bse[1]


@pytest.mark.parametrize("penalty", ["scad", "mcp", "lasso", "bridge"])
def test_the_bread_is_how_a_shrunk_estimate_follows_the_response(survey, penalty):
    """For least squares, that derivative is the inverse bread times X', with factors too."""

    def fit(y):
        built = PenalizedNLS.from_formula("y ~ x1 + region", survey.assign(y=y))
        return built.fit(penalty, alpha=0.06, standardize=False)

    y = 0.2 * survey.x1 + 0.9 * (survey.region == "west") + 0.01 * survey.z1
    result = fit(y)
    X = result.model.exog[:, result.selected]
    push = np.sin(survey.index.to_numpy())
    moved = (fit(y + 1e-4 * push).params - result.params)[result.selected] / 1e-4
    assert_allclose(moved, np.linalg.solve(result.xi, X.T @ push / 240), rtol=1e-2, atol=1e-5)
