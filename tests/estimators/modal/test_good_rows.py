"""Small samples, uneven spread and miscodes: good rows stay in, and rejected groups are named."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import modalnls
from benchmarks import designs, small_samples
from modalnls import MassPointWarning, PenalizedCQR, PenalizedModalNLS, RejectionWarning
from tests.reference import load
from tests.seeds import assert_rate, generator

fit = PenalizedModalNLS.from_formula


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("toxicity", "toxicity ~ logKow + pKa + ELUMO + Ecarb + Emet + RM"),
        ("education", "Y ~ Region + X1 + X2 + X3"),
    ],
)
def test_few_rows_for_each_parameter(name, formula):
    """lmrob(setting="KS2014") rejects one row in each."""
    assert fit(formula, load(f"robustbase/{name}")).fit(None).outliers.sum() <= 2


def test_the_largest_states_are_no_outliers():
    result = fit("valueadded ~ cobb_douglas(capital, labor)", load("Equipment")).fit(None)
    assert not result.outliers.any()
    assert_allclose(result.params[["capital", "labor"]].sum(), 1.03, atol=0.04)
    assert result.t_test("capital + labor = 1").pvalue > 0.05


@pytest.mark.parametrize("name", small_samples.UNEVEN)
def test_uneven_spread_flags_few_rows(name):
    cases = [small_samples.UNEVEN[name](generator(seed)) for seed in range(7)]
    flagged = [np.delete(case.fit().outliers.to_numpy(), case.bad).mean() for case in cases]
    assert np.median(flagged) < 0.01


def test_an_even_spread_stays_constant():
    fits = [designs.moderate(generator(seed), 60, 3).fit() for seed in range(25)]
    assert sum(np.ptp(result.row_scale) > 0 for result in fits) <= 5


@pytest.mark.parametrize("along", ["z", "f"])
def test_row_scale_is_the_spread(rng, along, tmp_path):
    data = pd.DataFrame({"x": rng.normal(size=3000), "z": rng.normal(0, 0.7, 3000)})
    data["f"] = rng.choice(list("abc"), 3000)
    truth = np.exp(data.z) if along == "z" else data.f.map({"a": 5.0, "b": 1.0, "c": 0.5})
    result = fit("y ~ x + z + f", data.assign(y=data.x + truth * rng.normal(size=3000))).fit()
    assert np.quantile(np.abs(np.log(result.row_scale / truth)), 0.9) < 0.15
    assert f"spread varies with {along}" in " ".join(result.summary().notes)
    result.save(tmp_path / "fit")
    for each in (result, modalnls.load(tmp_path / "fit")):
        assert_allclose(each.get_prediction(data).var_resid, result.row_scale**2, rtol=0.02)


@pytest.mark.parametrize("rest", ["", " + unemp"])
def test_every_state_is_fitted(rest):
    data = load("AER/Fatalities").eval("rate = 1e4 * fatal / pop")
    result = fit(f"rate ~ beertax + C(state) + C(year){rest}", data).fit(None)
    assert result.outliers.groupby(data.state).mean().max() < 0.5
    assert -0.65 < result.params["beertax"] < -0.2


@pytest.mark.filterwarnings("ignore::modalnls.IdentificationWarning")
def test_a_level_whose_rows_disagree_has_no_say(rng):
    data = pd.DataFrame({"f": np.arange(200) // 2, "x": rng.normal(size=200)})
    data["y"] = data.x + 5 * rng.normal(size=100)[data.f] + rng.normal(size=200)
    rest = fit("y ~ x + C(f)", data[~data.f.isin([0, 5, 10])]).fit(None)
    data.loc[[0, 10, 20], "y"] += 50
    assert abs(fit("y ~ x + C(f)", data).fit(None).params["x"] - rest.params["x"]) < 0.01


@pytest.mark.parametrize(
    "trial",
    [
        small_samples.miscoded_count,
        small_samples.miscoded_row,
        small_samples.small_cluster,
    ],
)
def test_miscodes_do_not_decide(trial):
    assert_rate(trial, 0.85)


def test_the_way_a_curve_is_written_does_not_matter():
    curves = {
        "a * expit((year - b) / c)": {"a": 400, "b": 1950, "c": 40},
        "a / (1 + exp(-(b + c * (year - 1790) / 10)))": {"a": 400, "b": -4, "c": 0.3},
        "a / (1 + exp((b - year) / c))": {"a": 1, "b": 1, "c": 1},
    }
    census = load("carData/USPop")
    first, *others = (fit(f"population ~ {g}", census, start=curves[g]).fit() for g in curves)
    for other in others:
        assert_allclose(other.fittedvalues, first.fittedvalues, rtol=1e-4)
        assert_allclose(other.bse["a"], first.bse["a"], rtol=1e-3)


def some_treated_gain(rng):
    data = pd.DataFrame({"x": rng.normal(size=400), "d": rng.integers(0, 2, 400)})
    gain = 12 * data.d * (rng.random(400) < 0.3)
    return data.assign(y=data.x + gain + rng.normal(size=400)), "d = [01]", r"d is [2-5]\."


def the_top_rises(rng):
    data = pd.DataFrame({"x": rng.random(400), "d": rng.integers(0, 2, 400)})
    return data.assign(y=8 * (data.x > 0.88) + rng.normal(size=400)), r"x from 0\.[89]", r"x is \d"


def a_stretch_is_shifted(rng):
    data = pd.DataFrame({"x": np.arange(100.0), "d": rng.integers(0, 2, 100)})
    shift = 12 * data.x.between(60, 69)
    return data.assign(y=data.x + shift + rng.normal(size=100)), "x from 60 to 69", "With those"


@pytest.mark.parametrize("design", [some_treated_gain, the_top_rises, a_stretch_is_shifted])
def test_a_rejected_group_is_named(design):
    def trial(rng):
        data, group, estimate = design(rng)
        texts = pd.Series([str(w) for w in fit("y ~ x + d", data).fit().findings], dtype=object)
        return texts.str.contains(f"rows with {group}.*{estimate}").any()

    assert_rate(trial, 0.9)


def test_many_rejected_rows_are_counted(rng):
    draw = designs.contaminate(rng, designs.moderate(rng), 0.35, 30)
    with pytest.warns(RejectionWarning, match="rejects 14[0-3] of the 400 rows"):
        draw.fit()


def test_scattered_outliers_give_no_warning():
    draws = (designs.moderate(generator(seed), 100, 4, "mixture") for seed in range(25))
    assert sum(bool(draw.fit().findings) for draw in draws) <= 3


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedCQR])
@pytest.mark.parametrize("limits", [(0, 0.8), (0.22, 1), (0, 0.94)])
def test_censoring_is_named(rng, model, limits):
    x = rng.normal(size=400)
    y = x + rng.normal(size=400)
    with pytest.warns(MassPointWarning, match="censored"):
        model(np.clip(y, *np.quantile(y, limits)), designs.with_constant(x)).fit()


def test_counts_are_not_censored(rng):
    x = rng.normal(size=400)
    y = np.abs(np.round(3 * x + 6 * rng.normal(size=400)))
    findings = PenalizedModalNLS(y, designs.with_constant(x)).fit().findings
    assert np.mean(y == 0) > 0.02
    assert not any(isinstance(finding, MassPointWarning) for finding in findings)


def test_the_comparison_with_least_squares(survey):
    result = fit("y ~ x1 + x2 + z1", survey, weights="w").fit(bandwidth=1.5)
    table, kept = result.compare_least_squares(), result.selected.to_numpy()
    squares = smf.wls("y ~ x1 + x2 + z1", survey, weights=survey.w).fit(cov_type="HC3")
    assert not kept.all()
    assert_allclose(
        table[["least_squares", "least_squares_std_err"]].T, [squares.params, squares.bse]
    )
    X, u = squares.model.wexog, (result.resid * survey.w**0.5).to_numpy() / 1.5
    w, J = np.exp(-(u**2) / 2), X[:, kept]
    hats = [(np.linalg.qr(A)[0] ** 2).sum(axis=1) for A in (J * w[:, None] ** 0.5, X)]
    ours = np.zeros_like(X)
    ours[:, kept] = (
        (1.5 * u * w / (1 - hats[0]))[:, None] * J @ np.linalg.inv(J.T * ((1 - u**2) * w) @ J)
    )
    theirs = (np.asarray(squares.wresid) / (1 - hats[1]))[:, None] * X @ np.linalg.inv(X.T @ X)
    assert_allclose(table["std_err"], np.linalg.norm(ours - theirs, axis=0))


def test_the_summary_says_when_the_average_effect_differs(rng):
    data = pd.DataFrame({"x": rng.uniform(0, 2, 3000)})
    noise = rng.lognormal(0, 1.2, 3000)
    skewed, plain = (
        fit("y ~ x", data.assign(y=y)).fit() for y in ((1 + data.x) * noise, data.x + noise)
    )
    assert "Least squares" in " ".join(skewed.summary().notes)
    assert "Least squares" not in " ".join(plain.summary().notes)


def test_a_row_that_least_squares_passes_through_is_named():
    result = fit("price ~ lotsize + sqrft + bdrms", load("wooldridge/hprice1")).fit(None)
    assert re.search("row 76.*lotsize is 0.00[12]", " ".join(result.summary().notes))


def test_selection_that_drops_nothing_keeps_the_spread_and_the_fit():
    formula = "log(wage) ~ education + experience + I(experience**2) + ethnicity"
    model = fit(formula, load("AER/CPS1988"))
    default, plain = model.fit(), model.fit(None)
    assert default.selected.all()
    assert_allclose([default.params, default.bse], [plain.params, plain.bse], rtol=1e-4)


def test_the_highest_doses_have_a_say_in_the_curve():
    formula, leaves = "DW ~ c + (d - c) / (1 + (Dose / e)**b)", load("drc/leaflength")
    start = {"c": 1, "d": 4, "e": 50, "b": 2}
    squares = modalnls.PenalizedNLS.from_formula(formula, leaves, start=start).fit()
    result = fit(formula, leaves, start=start).fit()
    assert result.converged
    assert (abs(result.params - squares.params) < 1.5 * squares.bse).all()


@pytest.mark.parametrize("c", [150, 200, 250, 300])
def test_a_curves_smallest_rows_are_not_far_out_in_x(c):
    """They have the least spread, so any two fits differ there by many of their deviations."""
    model = fit(
        "Press ~ a * exp(b * Temp / (c + Temp))",
        load("MASS/steam"),
        start={"a": 5, "b": 20, "c": c},
    )
    assert not model.fit().outliers.any()
