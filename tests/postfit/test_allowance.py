"""The covariance after selection, beside its formula and the fit with every term."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import modalnls
from benchmarks import intervals
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC, expmodel, linear
from tests.samples import projection
from tests.seeds import generator

FORMULA = "y ~ x + other + control + noise"
MODELS = [PenalizedModalNLS, PenalizedNLS, PenalizedCQR]


@pytest.fixture(scope="module")
def data():
    """`control` is correlated 0.85 with x, and its t-value is near 1.5 whatever the seed."""
    x, other, rest, noise, errors = generator(0).normal(size=(5, 400))
    table = pd.DataFrame(
        {"x": x, "other": other, "control": 0.85 * x + 0.53 * rest, "noise": noise}
    )
    errors -= projection(errors, np.c_[np.ones(400), table])
    return table.assign(y=1 + x + other + 0.14 * table.control + errors, unit=np.arange(400) // 20)


def test_it_is_the_full_covariance_plus_the_squared_move(data):
    result = PenalizedNLS.from_formula(FORMULA, data).fit(cov_type="nonrobust")
    small, full = smf.ols("y ~ x + other", data).fit(), smf.ols(FORMULA, data).fit()
    moved = small.params.reindex(full.params.index, fill_value=0) - full.params
    W = full.normalized_cov_params * small.scale + np.outer(moved, moved)
    assert list(result.selected) == [True, True, True, False, False]
    assert_allclose(result.bse[["Intercept", "other"]], small.bse[["Intercept", "other"]])
    wide = ["x", "control", "noise"]
    assert_allclose(result.cov_params().loc[wide, wide], W.loc[wide, wide])
    assert_allclose(result.bse["x"] ** 2, W.loc["x", "x"])
    assert result.bse[["control", "noise"]].isna().all()
    for contrast in ([0, 0, 0, 1, 0], [1, 2, 0, -1, 3]):
        assert_allclose(result.t_test(contrast).sd.item() ** 2, contrast @ W @ contrast)
    # Along the data, control offsets the bias of x, and Theorem 2 is close enough.
    assert_allclose(result.t_test("x + 0.85 * control").sd.item(), small.bse["x"])
    joint = result.wald_test("x = 1, noise = 0.1", use_f=False).statistic
    gap, tested = np.array([small.params["x"] - 1, -0.1]), ["x", "noise"]
    assert_allclose(joint, gap @ np.linalg.solve(W.loc[tested, tested], gap))


def test_an_error_grows_without_a_jump(data):
    """From a combination that needs no allowance to one that needs it all."""
    result = PenalizedNLS.from_formula(FORMULA, data).fit()
    contrasts = np.linspace([0, 1, 0, 0.85, 0], [0, 1, 0, 0, 0], 400)
    errors = result.t_test(contrasts).sd
    assert errors[-1] > 1.5 * errors[0]
    assert np.abs(np.diff(np.log(errors))).max() < 0.03
    singly = [result.f_test(contrast).statistic for contrast in contrasts[::10]]
    assert_allclose(singly, result.t_test(contrasts[::10]).statistic ** 2)


@pytest.mark.parametrize(
    ("model", "effects"), [(m, "") for m in MODELS] + [(PenalizedModalNLS, " | unit")]
)
def test_everything_uses_it(data, model, effects, tmp_path):
    built = model.from_formula(FORMULA + effects, data)
    result, plain = built.fit(), built.fit(allowance=False)
    kept = result.params.index[result.selected]
    assert_array_equal(result.params, plain.params)
    assert_array_equal([result.xi, result.omega], [plain.xi, plain.omega])
    assert not plain.allowance.to_numpy().any()
    assert_allclose(
        result.cov_params().loc[kept, kept], plain.cov_params().loc[kept, kept] + result.allowance
    )
    assert_allclose(np.diag(result.cov_params().loc[kept, kept]), result.bse[kept] ** 2)
    error, bands = result.bse["x"], result.get_prediction(data).se_mean
    assert error > 1.4 * plain.bse["x"]
    assert (bands / plain.get_prediction(data).se_mean).max() > 1.1
    views = [result, result.refit(), result.refit().refit()]
    for j, view in enumerate(views[:2]):
        view.save(tmp_path / str(j))
        views.append(modalnls.load(tmp_path / str(j)))
    for view in views + [view.get_robustcov_results("HC3") for view in views]:
        errors = [
            view.bse["x"],
            view.t_test("x").sd.item(),
            view.t_test("x", use_t=False).sd.item(),
            view.delta("x").sd.item(),
            view.get_margeff().summary_frame().loc["x", "Std. Err."],
        ]
        assert_allclose(errors, error, rtol=1e-5)
        assert_allclose(view.get_prediction(data).se_mean, bands, rtol=1e-5)
    text = " ".join(str(result.summary()).split())
    assert "x (widened)" in text
    assert "other (widened)" not in text
    assert (
        f"dropping control. Taking the selected model as given, they are: x {plain.bse['x']:.4f}"
        in text
    )
    assert "take the selected model as given" in str(plain.summary())


def test_a_band_is_a_test_of_its_row(data):
    result = PenalizedModalNLS.from_formula(FORMULA, data).fit()
    rows = np.c_[np.ones(400), data.iloc[:, :4]]
    assert_allclose(result.get_prediction().se_mean, result.t_test(rows).sd)


def test_a_nested_test_uses_it(data):
    smaller = PenalizedNLS.from_formula("I(y - x) ~ other", data).fit(None)
    built = PenalizedNLS.from_formula("I(y - x) ~ x + other + control", data, unpenalized=["x"])
    wide, plain = (
        built.fit(allowance=a).refit().compare_restricted(smaller) for a in (True, False)
    )
    assert wide.statistic < 0.5 * plain.statistic


def test_a_miscode_in_a_dropped_column_hides_nothing(data):
    spoilt = data.assign(control=data.control.mask(data.index == 7, 5000.0))
    fits = [PenalizedModalNLS.from_formula(FORMULA, table).fit() for table in (data, spoilt)]
    assert_allclose(*(fit.t_test("x, control").sd for fit in fits), rtol=0.15)
    assert_allclose(*(fit.dropped_frame().loc["control", "std_err"] for fit in fits), rtol=0.05)


@settings(max_examples=4, phases=[Phase.generate])
@pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
@pytest.mark.parametrize("model", MODELS)
@given(
    seed=st.integers(0, 10_000),
    shifts=st.lists(st.floats(-50, 50), min_size=3, max_size=3),
    coding=st.sampled_from(["Sum", "Diff", "Helmert"]),
    g=st.sampled_from([linear, expmodel]),
    cov_type=st.sampled_from(["HC3", "cluster"]),
)
def test_centring_and_coding_do_not_matter(model, seed, shifts, coding, g, cov_type):
    rng = generator(seed)
    table = pd.DataFrame(rng.normal(size=(200, 3)) @ np.tri(3), columns=["x", "z", "w"])
    table["f"], table["h"] = (list("abc") * 67)[:200], np.where(table.w > 0, "a", "b")
    index = 1 + 0.3 * table.x + 0.3 * table.z + 0.5 * (table.f == "b")
    table["y"] = g(index.to_numpy()[:, None], [1]) + 0.3 * rng.normal(size=200)
    moved = table.assign(**(table[["x", "z", "w"]] + shifts))
    groups = {"groups": np.arange(200) // 8} if cov_type == "cluster" else None
    found = []
    for rows, code in ((table, "Treatment"), (moved, coding)):
        formula = f"y ~ x * z + I(x**2) + w + C(f, {code}) + C(h, {code})"
        built = model.from_formula(formula, rows, g, unpenalized=["x", "z", f"C(f, {code})"])
        result = built.fit(cov_type=cov_type, cov_kwds=groups)
        terms = result.wald_test_terms(combine_terms=["C("]).table
        parts = (
            result.get_margeff().summary_frame().iloc[:, [0, 1, 4]],
            result.get_prediction().summary_frame().iloc[:, :3],
            terms.loc[[f"C(f, {code})", "C("]],
            pd.Series([(test := result.f_test("x, I(x ** 2), x:z")).statistic, test.pvalue]),
        )
        found.append((list(result.selected), [part.to_numpy(float) for part in parts]))
    assume(found[0][0] == found[1][0])
    for first, second in zip(found[0][1], found[1][1], strict=True):
        assert_allclose(first, second, rtol=1e-3, atol=1e-5)


def test_the_parametrization_does_not_matter(data):
    table = data.assign(y=np.exp(0.05 * data.y), control=data.control + 10)
    fits = [
        PenalizedNLS.from_formula(
            f"y ~ {level}b * x + c * other + d * control)",
            table,
            start={"a": 1, "b": 0, "c": 0, "d": 0},
            penalized=["d"],
        ).fit()
        for level in ("a * exp(", "exp(a + ")
    ]
    assert fits[0].allowance.loc["b", "b"] > 0
    assert_allclose(fits[0].bse["a"], fits[1].delta("exp(a)").sd, rtol=1e-5)
    assert_allclose(*(fit.get_prediction().se_mean for fit in fits), rtol=1e-5)


def test_dropped_frame_is_each_term_put_back(data):
    table = PenalizedNLS.from_formula(FORMULA, data).fit().dropped_frame()
    assert list(table.index) == ["control", "noise"]
    for name, row in table.iterrows():
        wider = smf.ols(f"y ~ x + other + {name}", data).fit(cov_type="HC3", use_t=True)
        expected = [wider.params[name], wider.bse[name], *wider.conf_int().loc[name]]
        assert_allclose(row[["coef", "std_err", "ci_lower", "ci_upper"]], expected)
    assert PenalizedNLS.from_formula(FORMULA, data).fit(None).dropped_frame().empty


def test_a_single_index(data):
    table = data.assign(y=3 * np.sin(0.5 * (data.x + data.other)) + data.y - data.x - data.other)
    built = PenalizedSIVC.from_formula("y ~ 1", table, index="x + other + control")
    result, plain = built.fit(), built.fit(allowance=False)
    assert result.bse["x"] > 1.2 * plain.bse["x"]
    put_back = result.dropped_frame().loc["control"]
    assert abs(put_back["t"]) < 3.5
    expected = np.hypot(put_back["coef"], put_back["std_err"])
    assert_allclose(result.t_test("control").sd.item(), expected, rtol=0.3)
    assert (result.get_prediction().se_mean / plain.get_prediction().se_mean).max() > 1.2
    assert result.allowance.shape == (2, 2)


@pytest.mark.parametrize("name", ["30 weak confounders, n = 500", "200 x 300"])
def test_intervals_hold_beside_confounders(name):
    covered = np.zeros(3)
    for seed in range(8):
        draw = intervals.OTHER_DESIGNS[name](generator(seed))
        fits = draw.fit(), draw.fit(focus=True), draw.fit(allowance=False)
        covered += [low <= 0.5 <= high for low, high in (fit.conf_int()[0] for fit in fits)]
    assert min(covered[:2]) >= 6
    assert covered[2] < covered[0]


def test_among_very_many_columns_few_can_be_tested():
    result = intervals.wide(generator(0)).fit()
    with pytest.raises(ValueError, match="was dropped by selection"):
        result.t_test(np.ones(300))


def test_a_term_that_its_bound_holds_at_zero_needs_none(data):
    bounded = PenalizedNLS.from_formula(FORMULA, data, bounds={"other": (None, 0)}).fit()
    without = PenalizedNLS.from_formula(FORMULA.replace(" + other", ""), data).fit()
    assert_allclose(bounded.get_prediction().se_mean, without.get_prediction().se_mean)


def test_with_nothing_kept_a_band_is_all_allowance(data):
    result = PenalizedNLS.from_formula("other ~ 0 + noise", data.assign(other=np.sin(data.index)))
    result, full = result.fit(alpha=9), result.fit(None).get_prediction()
    for view in (result, result.refit()):
        bands = view.get_prediction().se_mean
        assert_allclose(bands, np.hypot(full.se_mean, full.predicted), rtol=0.05)
