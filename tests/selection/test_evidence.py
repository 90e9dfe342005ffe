"""A term is dropped only on evidence, and a variance that is zero by construction is not given."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import modalnls
from modalnls import (
    IdentificationError,
    IdentificationWarning,
    PenalizedCQR,
    PenalizedModalNLS,
    PenalizedNLS,
    PenalizedSIVC,
)
from tests.reference import load
from tests.seeds import assert_rate

BOTH = pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])


def by(groups):
    return {"cov_type": "cluster", "cov_kwds": {"groups": groups}}


def panel(rng, units, periods, effect=2.0):
    unit, period = np.divmod(np.arange(units * periods), periods)
    own = rng.normal(size=units)[unit]
    x, z, noise = rng.normal(size=(3, len(unit)))
    table = pd.DataFrame({"unit": unit, "period": period, "x": own + x, "z": z})
    return table.assign(y=table.x + effect * own + noise, name="u" + table.unit.astype(str))


@pytest.mark.parametrize("focus", [["post"], None])
@pytest.mark.parametrize("criterion", ["ebic", "bic", "cv"])
def test_the_castle_doctrines_states_stay(focus, criterion):
    formula, data = "l_homicide ~ post + C(sid) + C(year)", load("causaldata/castle")
    options = {"focus": focus, "unpenalized": ["post"]}
    result = PenalizedModalNLS.from_formula(formula, data, **options).fit(
        criterion=criterion, **by("sid")
    )
    assert result.selected.filter(like="sid").all()
    assert abs(result.params["post"] - 0.0694) < 0.0586
    assert "Kept without a test" in str(result.summary())


@pytest.mark.parametrize(
    ("name", "formula", "unit"),
    [
        ("causaldata/castle", "l_homicide ~ post", "sid"),
        ("wagepan", "lwage ~ union + married + expersq", "nr"),
        ("AER/Grunfeld", "invest ~ capital + value", "firm"),
    ],
)
def test_real_panels_give_the_within_estimate(name, formula, unit):
    data, focus = load(name), formula.split()[2]
    data = data[data[unit].isin(data[unit].unique()[:150])]
    formula += f" + C({unit}) + C(year)"
    within = smf.ols(formula, data).fit(**by(pd.factorize(data[unit])[0]))
    result = PenalizedNLS.from_formula(formula, data, focus=[focus]).fit(**by(unit))
    assert abs(result.params[focus] - within.params[focus]) < 0.35 * within.bse[focus]


@BOTH
@pytest.mark.parametrize("options", [{}, by("unit"), {"cov_type": "HAC"}], ids=range(3))
@pytest.mark.parametrize(("units", "periods", "rest"), [(60, 2, ""), (40, 3, " + C(period) + z")])
def test_short_panels_keep_their_effects(model, options, units, periods, rest):
    def trial(rng):
        data, formula = panel(rng, units, periods), f"y ~ x + C(unit){rest}"
        within = smf.ols(formula, data).fit()
        result = model.from_formula(formula, data, focus=["x"]).fit(**options)
        assert result.selected.filter(like="unit").all()
        return abs(result.params["x"] - within.params["x"]) < within.bse["x"]

    assert_rate(trial)


@pytest.mark.parametrize("periods", [2, 6])
def test_dummies_given_as_columns_stay_too(rng, periods):
    data = panel(rng, 40, periods)
    X = pd.get_dummies(data.name, dtype=float).assign(x=data.x)
    with pytest.warns(IdentificationWarning, match="name = u"):
        result = PenalizedNLS(data.y, X).fit(**by(data.name))
    assert_allclose(result.params["x"], smf.ols("y ~ x + name", data).fit().params["x"])


def test_a_significant_factor_is_not_priced_out(rng):
    """At log(n p) for each of its columns, this factor would need an F of 10."""
    data = panel(rng, 50, 10, effect=0.8)
    assert smf.ols("y ~ x + C(unit)", data).fit().wald_test_terms(scalar=True).pvalues[1] < 1e-5
    assert PenalizedNLS.from_formula("y ~ x + C(unit)", data).fit().selected.all()


def test_a_factor_of_noise_is_dropped(rng):
    fits = [
        PenalizedModalNLS.from_formula("y ~ x + C(period)", panel(rng, 30, 10, 0)).fit(**by("unit"))
        for _ in range(20)
    ]
    assert sum(fit.selected.all() for fit in fits) <= 2


def test_a_factor_with_no_rows_to_spare_is_refused(rng):
    with pytest.raises(IdentificationError, match=r"C\(unit\)"):
        PenalizedNLS.from_formula("y ~ x + C(unit)", panel(rng, 60, 1)).fit()


def test_controls_that_matter_only_together_stay():
    def trial(rng):
        Z = rng.normal(size=(500, 30))
        x, y = 0.1 * Z.sum(axis=1) + rng.normal(size=(2, 500))
        model = PenalizedNLS(y, np.column_stack([x, Z]), focus=["x1"])
        full = model.fit(None)
        return abs(model.fit().params[0] - full.params[0]) < 0.4 * full.bse[0]

    assert_rate(trial, 0.9)


def test_focus_does_not_hide_the_check_on_its_term(rng):
    x, z, noise = rng.normal(size=(3, 200))
    data = pd.DataFrame({"x": x, "z": z + x, "y": z + x + noise})
    model = PenalizedNLS.from_formula("y ~ x + z", data, unpenalized=["x"], focus=["Intercept"])
    assert "allow for dropping z" in " ".join(model.fit(alpha=100).summary().notes)


@pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS, PenalizedCQR])
@pytest.mark.parametrize("clusters", [2, 3, 6])
def test_few_clusters_are_no_evidence(rng, model, clusters):
    for _ in range(3):
        data = panel(rng, clusters, 300 // clusters, 0)
        data["y"] += 0.5 * data.z - data.x
        assert model.from_formula("y ~ z", data).fit(**by("unit")).selected.all()


def test_few_clusters_are_no_evidence_against_an_index_variable(rng):
    data = panel(rng, 3, 100, 0)
    data["y"] = np.tanh(data.x + data.z) + 0.3 * rng.normal(size=300)
    assert PenalizedSIVC.from_formula("y ~ 1", data, "x + z").fit(**by("unit")).selected.all()


def two_units(rng):
    return "y ~ x + C(unit) + C(period)", panel(rng, 2, 24, 0), "x", "name = u[01], name = u[01]"


def one_treated(rng):
    return "y ~ z + d", panel(rng, 20, 10).eval("d = 1.0 * (unit == 7)"), "d", r"\(name = u7\)"


def one_treated_later(rng):
    data = panel(rng, 20, 10).eval("d = 1.0 * ((unit == 7) & (period > 4))")
    return "y ~ d + x + C(unit) + C(period)", data, "d", r"\(name = u7\)"


@BOTH
@pytest.mark.parametrize("design", [two_units, one_treated, one_treated_later])
@pytest.mark.filterwarnings("ignore:.*is rejected")
def test_no_error_where_one_cluster_decides(rng, model, design, tmp_path):
    formula, data, name, clusters = design(rng)
    with pytest.warns(IdentificationWarning, match=f"for (C.unit.*, )?{name}:.*{clusters}"):
        result = model.from_formula(formula, data).fit(None, **by("name"))
    assert result.summary_frame().loc[name, ["std_err", "pvalue", "ci_lower"]].isna().all()
    assert np.isnan(result.cov_params().loc[name, name])
    assert np.isnan(result.get_margeff().summary_frame().loc[name, "Std. Err."])
    result.save(tmp_path / "fit")
    assert str(modalnls.load(tmp_path / "fit").summary()) == str(result.summary())
    for test in (result.t_test, result.delta):
        with pytest.raises(ValueError, match="single cluster"):
            test(name)


def test_other_errors_are_statsmodels(rng):
    formula, data = "y ~ x + C(unit) + C(period)", panel(rng, 20, 6)
    result = PenalizedNLS.from_formula(formula, data).fit(None, **by("unit") | {"cov_type": "CR1"})
    expected = smf.ols(formula, data).fit(**by(data.unit)).bse
    own = expected.index.str.contains("unit|Intercept")
    assert result.bse[own].isna().all()
    assert_allclose(result.bse[~own], expected[~own])
    assert "zero by construction" in " ".join(result.summary().notes)
    # A unit's level is the mean of six rows, and the band must not claim better.
    assert result.get_prediction().se_mean.min() > 0.8 * result.scale / np.sqrt(6)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HAC"])
def test_no_error_where_one_row_decides(rng, cov_type):
    data = panel(rng, 50, 1).eval("d = 1.0 * (unit == 7)")
    with pytest.warns(IdentificationWarning, match="Leverage is 1 in row 7"):
        result = PenalizedNLS.from_formula("y ~ x + d", data).fit(None, cov_type=cov_type)
    assert result.bse.isna().tolist() == [False, False, True]


def test_more_restrictions_than_clusters(rng):
    pvalues = []
    for _ in range(60):
        data = panel(rng, 8, 20, 0)
        larger, smaller = (
            PenalizedNLS.from_formula(formula, data).fit(None, **by("unit"))
            for formula in ("y ~ x + C(period)", "y ~ x")
        )
        pvalues.append(larger.compare_restricted(smaller).pvalue)
    assert np.mean(np.array(pvalues) < 0.05) <= 0.15
    with pytest.raises(ValueError, match="19 restrictions"):
        larger.wald_test(np.eye(21)[1:20])
    assert larger.wald_test_terms().table["pvalue"].isna().tolist() == [False, True, False]


def test_cluster_labels_are_checked_as_a_factors_are(survey):
    labels = ("f" + survey.firm.astype(str)).mask(survey.index == 11, "f1 ")
    model = PenalizedNLS.from_formula("y ~ x1", survey.assign(label=labels))
    for groups in ("label", labels.to_numpy(), labels.astype("category"), ["year", "label"]):
        with pytest.raises(ValueError, match="'f1' and 'f1 '"):
            model.fit(**by(groups))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2001", periods=240),
        pd.period_range("2001", periods=240, freq="M"),
        pd.MultiIndex.from_product([["a"], pd.date_range("2001", periods=240, tz="UTC")]),
    ],
    ids=range(3),
)
def test_hac_follows_the_dates(rng, survey, index):
    data = survey.assign(x1=survey.x1.cumsum(), y=survey.y.cumsum()).set_axis(index)
    expected = smf.ols("y ~ x1", data).fit(cov_type="HAC", cov_kwds={"maxlags": 4})
    results = [
        PenalizedNLS.from_formula("y ~ x1", table).fit(None, cov_type="HAC")
        for table in (data, data.iloc[rng.permutation(240)])
    ]
    assert_allclose(results[1].get_robustcov_results("HAC", use_correction=False).bse, expected.bse)
    assert_allclose(*(result.bootstrap(3, progress=False).params for result in results))


def test_hac_refuses_dates_that_give_no_order(survey):
    data = survey.set_axis(pd.to_datetime((2000 + survey.year).astype(str)))
    with pytest.raises(ValueError, match="repeats 2000-01-01"):
        PenalizedNLS.from_formula("y ~ x1", data).fit(cov_type="HAC")


def test_a_given_alpha_keeps_the_criterion_that_was_asked_for(survey):
    model = PenalizedNLS.from_formula("y ~ x1 + x2 + z1", survey)
    paths = (model.fit(alpha=alpha, criterion="cv").path for alpha in (0.1, "auto"))
    pd.testing.assert_frame_equal(*paths)
