"""cov_type="survey". The numbers in svyglm.json are from R's survey 4.1-1."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import modalnls
from modalnls import LinkModel, PenalizedModalNLS, PenalizedNLS, linear
from tests.reference import load

SVYGLM = json.loads(Path(__file__).with_name("svyglm.json").read_text("utf-8"))
NESTED = {"strata": "stratum", "groups": "unit"}
DESIGNS = {
    "rows": {"strata": "stratum", "fpc": "size"},
    "nested": NESTED,
    "shares": NESTED | {"fpc": "share"},
    "counties": {"groups": "county", "fpc": "counties"},
    "domain": NESTED,
}
FITS = {
    "linear": ("math ~ lunch + english + income", linear, "constant"),
    "logit": ("high ~ lunch + english", LinkModel(special.expit), "binomial"),
}


@pytest.fixture
def schools():
    """California's districts with a made-up design. Units are numbered within strata."""
    table = load("AER/CASchools")
    table["stratum"] = np.digitize(table.students, [300, 1000, 3000])
    counties = table.groupby("stratum").county
    table["unit"] = counties.transform(lambda names: names.factorize(sort=True)[0] // 3)
    table.loc[::37, "english"] = np.nan
    return table.assign(
        w=1 + table.computer % 5,
        high=1 * (table.read > 660),
        size=400 + 300 * table.stratum,
        share=0.1 + 0.3 * table.stratum,
        counties=58,
    )


def fit(table, design, kind="linear", **options):
    formula, g, variance = FITS[kind]
    model = PenalizedNLS.from_formula(formula, table, g, sampling_weights="w", **options)
    return model.fit(None, variance=variance, cov_type="survey", cov_kwds=design)


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("design", DESIGNS)
def test_it_is_svyglm(schools, design, kind):
    subset = schools.income > 19 if design == "domain" else None
    result, expected = fit(schools, DESIGNS[design], kind, subset=subset), SVYGLM[design][kind]
    assert_allclose([result.params, result.bse], [expected["coef"], expected["se"]], rtol=1e-6)
    assert_allclose(result.pvalues, 2 * stats.t.sf(abs(result.tvalues), expected["df"]))


def test_the_design_may_be_written_any_way(schools, rng):
    expected = SVYGLM["domain"]["linear"]["se"]
    table = schools.assign(w=schools.w * (schools.income > 19)).iloc[rng.permutation(420)]
    distinct = table.stratum.astype(str) + "/" + table.unit.astype(str)
    for design in (
        {"strata": table.stratum.to_numpy(), "groups": table.unit.to_numpy()},
        {"strata": schools.stratum.astype("category"), "groups": distinct},
    ):
        assert_allclose(fit(table, design).bse, expected, rtol=1e-6)


def test_a_loaded_fit_counts_the_units_that_it_lacks(schools, tmp_path):
    fit(schools, NESTED, subset=schools.income > 19).save(tmp_path / "fit")
    design = {"strata": schools.stratum, "groups": schools.unit}
    again = modalnls.load(tmp_path / "fit").get_robustcov_results("survey", **design)
    assert_allclose(again.bse, SVYGLM["domain"]["linear"]["se"], rtol=1e-6)


def test_a_stratum_with_one_unit(schools):
    table = schools.assign(unit=schools.unit.where(schools.stratum != 2, 0))
    with pytest.raises(ValueError, match="Stratum 2 has one sampling unit"):
        fit(table, NESTED)
    # A stratum that was drawn whole adds no variance, however it is divided.
    share = np.where(schools.stratum == 2, 1, 0.1)
    assert_allclose(*(fit(each, NESTED | {"fpc": share}).bse for each in (table, schools)))


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({}, "needs cov_kwds"),
        ({"strata": "stratum", "fpc": "counties"}, "Stratum 0 has .* units drawn, and fpc 58"),
        ({"strata": "stratum", "fpc": "students"}, "one value for each stratum"),
        ({"strata": "stratum", "fpc": np.full(420, -0.1)}, "one value for each stratum"),
        ({"strata": np.r_[1, np.nan, np.ones(418)]}, "missing in row 1"),
        ({"stratum": "stratum"}, "Did you mean 'strata'"),
    ],
)
def test_a_bad_design_is_named(schools, design, message):
    with pytest.raises(ValueError, match=message):
        fit(schools, design)


def test_the_bootstrap_follows_the_design(schools):
    result = fit(schools, DESIGNS["rows"] | {"fpc": np.full(420, 0.9)})
    assert_allclose(result.bootstrap(200, progress=False).bse, result.bse, rtol=0.2)


def test_a_modal_fit_is_saved_with_its_design(schools, tmp_path):
    model = PenalizedModalNLS.from_formula(FITS["linear"][0], schools, sampling_weights="w")
    result = model.fit(cov_type="survey", cov_kwds=DESIGNS["shares"])
    result.save(tmp_path / "fit")
    loaded = modalnls.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(result.summary())
    assert_allclose(loaded.path.criterion, result.path.criterion)
    # With one stratum and no fpc, it is CR2 with the factor G / (G - 1), but for the sums' mean.
    plain, clustered = (result.get_robustcov_results(k, groups="county") for k in ("survey", "CR2"))
    assert_allclose(plain.bse, clustered.bse * (45 / 44) ** 0.5, rtol=0.01)
