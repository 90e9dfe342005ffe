"""With a linear g, least squares and no penalty, everything is statsmodels' OLS or WLS."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from modalnls import PenalizedNLS
from tests.reference import build, cases

FORMULA = "y ~ x1 + x2 + region"
COVARIANCES = {
    **{name: (name, {}) for name in ("nonrobust", "HC0", "HC1", "HC2", "HC3")},
    "cluster": ("cluster", {"groups": "firm", "use_correction": True}),
    "uncorrected": ("cluster", {"groups": "firm", "use_correction": False}),
    "two-way": ("cluster", {"groups": ["firm", "tens"], "use_correction": True}),
    "HAC": ("HAC", {"maxlags": 4, "use_correction": False}),
    "corrected HAC": ("HAC", {"maxlags": 2, "use_correction": True}),
}


def close(actual, expected):
    assert_allclose(np.asarray(actual, dtype=float), np.asarray(expected, dtype=float), 1e-8, 1e-13)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("cov_type", "keywords"), COVARIANCES.values(), ids=COVARIANCES)
def test_everything_matches(survey, cov_type, keywords, weights):
    survey["tens"] = survey.index % 60
    theirs = (
        {**keywords, "groups": survey[keywords["groups"]].to_numpy()}
        if "groups" in keywords
        else keywords
    )
    model = smf.wls(FORMULA, survey, weights=survey.w if weights else 1.0)
    expected = model.fit(cov_type=cov_type, cov_kwds=theirs or None, use_t=True)
    result = PenalizedNLS.from_formula(FORMULA, survey, weights=weights).fit(
        None, cov_type=cov_type, cov_kwds=keywords
    )
    for name in ("params", "bse", "tvalues", "pvalues", "resid", "nobs", "df_resid", "df_model"):
        close(getattr(result, name), getattr(expected, name))
    close(result.conf_int(0.1), expected.conf_int(0.1))
    close(result.cov_params(), expected.cov_params())
    inverse = np.linalg.inv(result.xi)
    close(inverse @ result.omega.to_numpy() @ inverse / 240, expected.cov_params())
    hypothesis = "x1 = 2 * x2 + 1, region[T.west] = 1"
    close(result.t_test(hypothesis).summary_frame(), expected.t_test(hypothesis).summary_frame())
    close(result.f_test(hypothesis).pvalue, expected.f_test(hypothesis).pvalue)
    close(
        result.wald_test(hypothesis, use_f=False).pvalue,
        expected.wald_test(hypothesis, use_f=False, scalar=True).pvalue,
    )
    close(result.wald_test_terms().table, expected.wald_test_terms(scalar=True).table)
    close(
        result.t_test_pairwise("region").result_frame,
        expected.t_test_pairwise("region").result_frame,
    )
    close(
        result.delta("x1 - 2*region[T.west]").conf_int(),
        expected.t_test("x1 - 2*region[T.west]").conf_int(),
    )
    smaller = PenalizedNLS.from_formula("y ~ region", survey, weights=weights).fit(None)
    if cov_type == "nonrobust":
        close(result.compare_restricted(smaller).statistic, expected.f_test("x1, x2").statistic)
    for new in (None, survey[::40]):
        precision = new.w.to_numpy() if weights and new is not None else None
        ours = result.get_prediction(new).summary_frame()
        bands = expected.get_prediction(new, weights=precision).summary_frame()
        if cov_type == "cluster":
            close(ours.mean_ci_upper, bands["mean"] + stats.t.isf(0.025, 23) * bands.mean_se)
        else:
            shared = ours.columns if cov_type == "nonrobust" else ours.columns[:4]
            close(ours[shared], bands[shared])
    again = result.get_robustcov_results("HC0").get_robustcov_results(cov_type, **keywords)
    close(again.pvalues, expected.pvalues)


def test_compare_restricted_is_the_robust_score_test(survey):
    ours = [PenalizedNLS.from_formula(f, survey).fit(None) for f in (FORMULA, "y ~ region")]
    extra = np.column_stack([smf.ols(f"{x} ~ region", survey).fit().resid for x in ("x1", "x2")])
    scores = extra * ours[1].resid.to_numpy()[:, None]
    score = scores.sum(axis=0) @ np.linalg.solve(240 * np.cov(scores.T, ddof=0), scores.sum(axis=0))
    close(ours[0].compare_restricted(ours[1]).statistic, score / 2)


@cases("nls", having="cluster")
def test_clusters_match_r(case):
    result = build(PenalizedNLS, case).fit()
    for key, corrected in (("se_cluster_raw", False), ("se_cluster_hc1", True)):
        errors = result.get_robustcov_results(
            "cluster", groups=case["cluster"], use_correction=corrected
        ).bse
        assert_allclose(errors, case["values"][key], rtol=1e-5)


@cases("nls", having="lag")
def test_newey_west_matches_r(case):
    for key, corrected in (("se_newey_west", False), ("se_newey_west_adjusted", True)):
        keywords = {"maxlags": case["lag"], "use_correction": corrected}
        result = build(PenalizedNLS, case).fit(cov_type="HAC", cov_kwds=keywords)
        assert_allclose(result.bse, case["values"][key], rtol=1e-5)


def test_labels_align_and_drop_with_their_rows(small):
    data = small.assign(x=small.x.where(small.index != 1), g=list("aabbcc"))
    model = PenalizedNLS.from_formula("y ~ x", data)
    for groups in (
        "g",
        data.g[::-1],
        [1, 1, 2, 2, 3, 3],
        data.g.drop(1),
        data.g.where(data.index != 1),
    ):
        result = model.fit(None, cov_type="CR1", cov_kwds={"groups": groups})
        assert_allclose(result.bse, [0.3187, 0.0757], atol=5e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"groups": [1, 1, None, 2, 3, 3]}, "missing in row 2"),
        ({"groups": [1, 1, 2]}, "3 rows"),
        ({"groups": [1] * 6}, "one cluster"),
        ({"groups": pd.Series(range(6), range(1, 7))}, "lacks row 0"),
        ({"group": "x"}, "Did you mean 'groups'"),
        ({}, "needs cov_kwds"),
    ],
)
def test_bad_clusters_are_named(small, keywords, message):
    with pytest.raises(ValueError, match=message):
        PenalizedNLS.from_formula("y ~ x", small).fit(cov_type="cluster", cov_kwds=keywords)


def test_an_indefinite_two_way_covariance_is_repaired(survey):
    keywords = {"groups": ["union", "region"]}
    result, scaled = (
        PenalizedNLS.from_formula("y ~ x1 + x2 + z1 + z2", data).fit(
            None, cov_type="cluster", cov_kwds=keywords
        )
        for data in (survey, survey.assign(x1=survey.x1 * 1e4))
    )
    assert np.linalg.eigvalsh(result.cov_params()).min() > -1e-15
    assert "indefinite" in str(result.summary())
    assert_allclose(result.tvalues, scaled.tvalues)
