import numpy as np
import pytest
from numpy.testing import assert_allclose

from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel, log_ces
from tests.models.test_cases import CES, equipment
from tests.reference import load
from tests.samples import make_survey
from tests.seeds import generator

FORMULA = "y ~ x1 + x2 + z1 + union + region"


@pytest.fixture
def result(survey):
    return PenalizedModalNLS.from_formula(FORMULA, survey, g=expmodel).fit()


@pytest.mark.parametrize(
    "test",
    [
        lambda r: r.t_test("z1 = 1"),
        lambda r: r.f_test("x1 = 0, z1 = 0"),
        lambda r: r.wald_test(np.eye(7)),
        lambda r: r.delta("x1 + z1**2"),
        lambda r: r.delta(lambda b: b["z1"] + b["x1"]),
    ],
)
def test_a_dropped_parameter_needs_the_allowance(result, test):
    assert 0 <= test(result).pvalue < 1e-3
    with pytest.raises(ValueError, match="'z1' was dropped"):
        test(result.model.fit(allowance=False))


def test_dropped_parameters_leave_other_tests_alone(result):
    assert_allclose(result.t_test("union").pvalue, result.pvalues["union"])
    table = result.wald_test_terms().table
    assert list(table.index) == ["Intercept", "region", "x1", "x2", "union"]
    assert_allclose(table.statistic["union"], result.tvalues["union"] ** 2)


def test_terms_are_found_behind_scalars(survey):
    block = PenalizedNLS.from_formula("y ~ c + exp({xb: x1 + region})", survey, start={"c": 0}).fit(
        None
    )
    joint = block.f_test("xb[region[T.north]], xb[region[T.west]]")
    assert_allclose(block.wald_test_terms().table.statistic["xb[region]"], joint.statistic)
    pairs = block.t_test_pairwise("xb[region]").result_frame
    assert_allclose(pairs.coef["west-east"], block.params["xb[region[T.west]]"])


def test_integer_names_and_tiny_units(survey):
    columns = survey[["x1", "x2"]].set_axis([0, 1], axis=1)
    plain, scaled = (PenalizedNLS(survey.y, columns * [1, unit]).fit(None) for unit in (1, 1e12))
    assert_allclose(
        plain.f_test("x0 = 0, x1 = 0").statistic, scaled.f_test("x0 = 0, x1 = 0").statistic
    )


def test_delta_is_a_change_of_parameters(survey):
    logs = PenalizedModalNLS.from_formula("y ~ exp(a + b*x1)", survey, start={"a": 1, "b": 0}).fit()
    levels = PenalizedModalNLS.from_formula("y ~ A*exp(x1/t)", survey, start={"A": 1, "t": 2}).fit()
    for function in (["exp(a)", "1/b"], lambda p: [np.exp(p["a"]), 1 / p["b"]]):
        test = logs.delta(function)
        assert_allclose([test.effect, test.sd], [levels.params, levels.bse], rtol=1e-6)
    with pytest.raises(ValueError, match="Unknown parameter 'c'"):
        logs.delta("a + c")


def test_the_elasticity_of_substitution():
    formula = PenalizedNLS.from_formula(
        CES, equipment(), start={"a": 1, "v": 1, "rho": 0, "d": 0.5}
    )
    through_zero = PenalizedNLS.from_formula("log(Y) ~ K + L", equipment(), g=log_ces)
    for model, start in [
        (formula, None),
        (through_zero, None),
        (through_zero, [1, 1, -0.5, 0.5]),
        (through_zero, [1, 1, 0, 0.5]),
    ]:
        test = model.fit(cov_type="nonrobust", start_params=start).delta("1/(1+rho)")
        assert_allclose([test.effect, test.sd], [[0.427], [0.258]], atol=5e-4)


def test_compare_restricted_is_close_to_wald_and_resists_outliers():
    formulas, ratios = (
        ("y ~ x1 + x2 + union + region + z1 + z2", "y ~ x1 + x2 + union + region"),
        [],
    )
    for seed in range(9):
        survey = make_survey(generator(seed))
        survey.loc[:9, "y"] += 100 + 20 * survey.z1
        larger, smaller = (
            PenalizedModalNLS.from_formula(f, survey, g=expmodel).fit(None, cov_type="nonrobust")
            for f in formulas
        )
        test = larger.compare_restricted(smaller)
        assert test.df_num == 2
        ratios.append(test.statistic / larger.f_test("z1, z2").statistic)
    assert_allclose(np.mean(ratios), 1, rtol=0.05)
    with pytest.raises(ValueError, match="fewer free parameters"):
        smaller.compare_restricted(larger)
    with pytest.raises(ValueError, match="not nested"):
        larger.compare_restricted(
            PenalizedModalNLS.from_formula("y ~ w", survey, g=expmodel).fit(None)
        )
    with pytest.raises(ValueError, match="same response, rows"):
        larger.compare_restricted(PenalizedModalNLS.from_formula("y ~ x1", survey[1:]).fit())


def test_a_line_is_nested_in_a_power_far_from_it():
    wages = load("wage1")
    power = PenalizedNLS.from_formula(
        "wage ~ a + b * exper**c", wages, start={"a": 1, "b": 1, "c": 0.5}
    )
    larger = power.fit(cov_type="nonrobust")
    smaller = PenalizedNLS.from_formula("wage ~ exper", wages).fit(None)
    expected = (smaller.objective / larger.objective - 1) * larger.df_resid
    assert_allclose(larger.compare_restricted(smaller).statistic, expected)
