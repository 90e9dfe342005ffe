"""Margins, bands and outliers under a link."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

from modalnls import LinkModel, PenalizedModalNLS, PenalizedNLS, expmodel
from tests.reference import load

fit, LOGIT = PenalizedNLS.from_formula, LinkModel(special.expit)


@pytest.mark.parametrize("cov_type", ["HC2", "nonrobust"])
@pytest.mark.parametrize(
    ("model", "g", "options", "tolerance"),
    [
        (PenalizedNLS, expmodel, {"variance": "poisson"}, 0.01),
        (PenalizedNLS, LOGIT, {"variance": "binomial"}, 0.01),
        (PenalizedModalNLS, expmodel, {}, 0.05),
    ],
)
def test_margins_count_the_absorbed_effects(rng, model, g, options, tolerance, cov_type):
    table = pd.DataFrame({"unit": np.arange(2000) // 200, "t": np.arange(2000) % 5})
    table = table.assign(x=rng.normal(size=2000) + table.unit / 5, f=rng.choice(["a", "b"], 2000))
    index = 0.8 * table.x + table.unit / 10 - 1
    table["y"] = {
        "poisson": rng.poisson(np.exp(index) * rng.gamma(2, 0.5, 2000)),
        "binomial": rng.binomial(1, special.expit(index)),
        None: np.exp(index + 0.3 * rng.normal(size=2000)),
    }[options.get("variance")]
    results = [
        model.from_formula(f"y ~ x + f {effects}", table, g).fit(None, cov_type=cov_type, **options)
        for effects in ("| unit + t", "+ C(unit) + C(t)")
    ]
    for at in ("overall", "mean"):
        errors = (r.get_margeff(at).summary_frame()["Std. Err."][["x", "f[T.b]"]] for r in results)
        assert_allclose(*errors, rtol=tolerance)


@pytest.mark.parametrize(
    ("formula", "g", "variance", "family"),
    [
        ("am ~ wt", LOGIT, "binomial", sm.families.Binomial()),
        (
            "I(1 - am) ~ wt",
            LinkModel(lambda z: special.expit(-z)),
            "binomial",
            sm.families.Binomial(),
        ),
        ("am ~ wt", expmodel, "poisson", sm.families.Poisson()),
    ],
)
def test_bands_are_the_link_of_the_indexs(formula, g, variance, family):
    cars = load("datasets/mtcars")
    result = fit(formula, cars, g).fit(None, variance=variance, cov_type="HC0")
    expected = smf.glm(formula, cars, family=family).fit(cov_type="HC0", tol=1e-13)
    index = expected.get_prediction(which="linear")
    limits = index.predicted[:, None] + np.outer(index.se, stats.t.ppf([0.025, 0.975], 30))
    assert_allclose(result.get_prediction().conf_int(), family.link.inverse(limits), rtol=1e-5)


def test_other_bands_stay_in_range():
    cars = load("datasets/mtcars")
    written = fit("am ~ expit({xb: wt})", cars).fit(None, variance="binomial").get_prediction()
    assert 0 <= written.conf_int().min() < written.conf_int().max() <= 1
    # The square of an index whose band holds 0 is least there, and not at the band's ends.
    square = fit("am ~ wt", cars, LinkModel(np.square)).fit(None).get_prediction()
    low, high = square.conf_int().T
    assert (low >= 0).all() and (low <= square.predicted).all() and (square.predicted <= high).all()


def test_bands_among_many_clusters_keep_their_degrees_of_freedom(rng):
    """Four clusters are treated, so a treated row has few, and another has thousands."""
    groups = np.arange(6000) // 2
    X = np.column_stack([np.ones(6000), groups < 4, rng.lognormal(size=6000)])
    y = rng.normal(size=6000) + rng.normal(size=3000)[groups]
    result = PenalizedNLS(y, X).fit(None, cov_type="cluster", cov_kwds={"groups": groups})
    exact, bands = result.t_test(X[:40]), result.get_prediction(X[:40]).conf_int()
    assert exact.df_denom.min() < 5 < 500 < exact.df_denom.max()
    assert_allclose(np.diff(bands), np.diff(exact.conf_int()), rtol=0.006)
    result.remove_data()
    assert_allclose(result.get_prediction(X[:40]).conf_int(), bands)


def test_a_rare_outcome_is_no_outlier(rng):
    names = load("AER/ResumeNames").eval("called = 1 * (call == 'yes')")
    assert not fit("called ~ ethnicity", names, LOGIT).fit(variance="binomial").outliers.any()
    X = np.column_stack([np.ones(3000), rng.normal(size=3000)])
    counts = rng.poisson(0.05 * np.exp(0.3 * X[:, 1]))
    counts[0] = 15
    found = PenalizedNLS(counts, X, expmodel).fit(variance="poisson").outliers
    assert found[0]
    assert found.sum() < 6
