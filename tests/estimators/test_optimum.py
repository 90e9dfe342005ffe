"""The best optimum is found whatever the hint, and a plateau is not called one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from modalnls import (
    ConvergenceWarning,
    IdentificationWarning,
    PenalizedModalNLS,
    PenalizedNLS,
    expmodel,
)

both_models = pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])

YIELDS = "y ~ a + b*(1 - exp(-x/t))*t/x + c*((1 - exp(-x/t))*t/x - exp(-x/t))"
BROKEN_LINE = "y ~ a + b*x + c*maximum(x - k, 0)"
KELVIN, PRESSURE = 277.15 + 5 * np.arange(5), np.array([121.0, 131, 153, 202, 311])
YEARS = np.arange(1790.0, 2001, 10)
CENSUS = np.r_[
    [3.929, 5.308, 7.240, 9.638, 12.861, 17.063, 23.192, 31.443, 38.558, 50.189, 62.980, 76.212],
    [92.228, 106.022, 123.203, 132.165, 151.326, 179.323, 203.302, 226.542, 248.710, 281.422],
]


def yield_curve(x, a, b, c, t):
    slope = (1 - np.exp(-x / t)) * t / x
    return a + b * slope + c * (slope - np.exp(-x / t))


def broken_line(x, a, b, c, k):
    return a + b * x + c * np.maximum(x - k, 0)


def sample(curve, x, truth, noise):
    return {"x": x, "y": curve(x, *truth) + noise * np.sin(7 * np.arange(len(x)))}


def scipy_fit(curve, data, starts):
    def misses(beta):
        return curve(data["x"], *beta) - data["y"]

    with np.errstate(all="ignore"):
        fits = [optimize.least_squares(misses, start, x_scale="jac") for start in starts]
    return min(fits, key=lambda fit: fit.cost).x


def assert_reaches(result, expected):
    """Least squares must agree with scipy; the modal fit is another estimate in that basin."""
    assert result.converged
    allowed = 0.01 if isinstance(result.model, PenalizedNLS) else 0.5
    assert (abs(result.params - expected) < allowed * result.bse).all()


@pytest.fixture
def yields():
    return sample(yield_curve, np.geomspace(60, 6000, 24).round(), [4.2, -0.5, -3.6, 1500], 0.06)


@pytest.fixture
def bent():
    return sample(broken_line, np.linspace(2, 20, 30), [1, 0.5, -1, 12], 0.1)


@pytest.mark.parametrize("t", [1, 10, 60, 106, 200])
def test_a_local_optimum_is_left(yields, t):
    hint = {"a": 3, "b": 1, "c": 1, "t": t}
    for model in (
        PenalizedNLS.from_formula(YIELDS, yields, start=hint),
        PenalizedNLS(yields["y"], yields["x"], lambda X, b: yield_curve(X[:, 0], *b), start=hint),
    ):
        result = model.fit(None)
        assert (round(np.asarray(result.params)[3]), round(2 * result.objective, 4)) == (
            1207,
            0.0342,
        )


@both_models
@pytest.mark.parametrize("t", [1, 60, 1e6])
def test_a_local_optimum_is_left_on_even_maturities(model, t):
    data = sample(yield_curve, np.linspace(60, 6000, 40), [4.2, -0.5, -3.6, 1500], 0.02)
    expected = scipy_fit(yield_curve, data, [[3, 1, 1, t] for t in np.geomspace(50, 1e4, 12)])
    hint = {"a": 3, "b": 1, "c": 1, "t": t}
    assert_reaches(model.from_formula(YIELDS, data, start=hint).fit(None), expected)


@both_models
def test_a_peak_is_found_with_the_hints_signs(model):
    def peak(x, a, m, s):
        return a * np.exp(-(((x - m) / s) ** 2))

    data = sample(peak, np.linspace(400, 700, 60), [-8, 530, 20], 0.2)
    for sign in (1, -1):
        hint = {"a": 1, "m": 1, "s": sign}
        result = model.from_formula("y ~ a*exp(-((x - m)/s)**2)", data, start=hint).fit(None)
        assert_reaches(result, scipy_fit(peak, data, [[-8, 530, 20 * sign]]))


def test_the_search_keeps_within_bounds(yields):
    hint = {"a": 3, "b": 1, "c": 1, "t": 1}
    model = PenalizedNLS.from_formula(YIELDS, yields, start=hint, bounds={"t": (0.5, 130)})
    assert_reaches(model.fit(None), scipy_fit(yield_curve, yields, [[3, 1, 1, 100]]))


def test_an_optimum_that_is_barely_better_leaves_the_hints_alone():
    x = np.linspace(0, 20, 81)
    y = np.exp(-((x - 5) ** 2)) + 1.05 * np.exp(-((x - 15) ** 2))
    for m in (5, 15):
        hint = {"a": 1, "m": m}
        model = PenalizedNLS.from_formula("y ~ a*exp(-(x - m)**2)", {"x": x, "y": y}, start=hint)
        assert_allclose(model.fit(None).params["m"], m, rtol=1e-6)


def test_the_rows_order_does_not_choose_among_aliases(rng):
    x = np.arange(300.0)
    y, hint = 3 * np.sin(0.3 * x) + rng.normal(size=300), {"a": 1, "w": 10}
    first, second = (
        PenalizedNLS.from_formula("y ~ a*sin(w*x)", {"x": x[i], "y": y[i]}, start=hint).fit(None)
        for i in (np.arange(300), rng.permutation(300))
    )
    assert_allclose(first.params, second.params)


def test_a_callable_may_fail_far_from_its_hint(small):
    def g(X, beta):
        if abs(beta[1]) > 2:
            raise RuntimeError("out of range")
        return beta[0] * np.exp(beta[1] * X[:, 0])

    result = PenalizedNLS(small.y, small.x, g, start=[1, 0.2]).fit(None)
    assert_allclose(result.params, [2.0404, 0.19515], rtol=1e-4)


@both_models
@pytest.mark.parametrize(
    ("formula", "x", "rate"),
    [
        ("y ~ exp_decay(I(x - 277.15))", KELVIN, -0.1598),
        ("y ~ exp_decay(x)", KELVIN - 230, -0.1598),
        ("y ~ exp_decay(x)", KELVIN[::-1], 0.1598),
        ("y ~ exp_decay(x)", KELVIN[::-1] + 1000, 0.1598),
    ],
)
def test_a_rate_far_from_zero(model, formula, x, rate):
    result = model.from_formula(formula, {"x": x, "y": PRESSURE}).fit(None)
    shifted = model.from_formula("y ~ exp_decay(x)", {"x": x - x.min(), "y": PRESSURE}).fit(None)
    assert_allclose(result.params["rate"], rate, atol=5e-5)
    assert_allclose(result.bse["rate"], shifted.bse["rate"], rtol=1e-3)


@both_models
@pytest.mark.parametrize(
    ("x", "shift"), [(KELVIN, "- 277.15"), (-KELVIN, r"\+ 277.15"), (KELVIN[::-1] + 1e4, "- 10277")]
)
def test_a_curve_that_cannot_be_written_from_zero_asks_for_a_shift(model, x, shift):
    with pytest.raises(ValueError, match=rf"Shift x, as in exp_decay\(I\(x {shift}"):
        model.from_formula("y ~ exp_decay(x)", {"x": x, "y": PRESSURE}).fit(None)


@pytest.mark.parametrize("odds", ["exp(-(x - b)/c)", "exp(-c*(x - b))", "exp(b - c*x)"])
def test_a_saturated_logistic_is_left(odds):
    formula, ones = f"y ~ a/(1 + {odds})", dict.fromkeys("abc", 1)
    result = PenalizedNLS.from_formula(formula, {"x": YEARS, "y": CENSUS}, start=ones).fit(None)
    assert result.converged
    assert_allclose(result.params["a"], 440.83, rtol=1e-4)

    def logistic(x, a, b, c):
        return a / (1 + np.exp((b - x) / c))

    # The census leaves a robust fit two honest answers, so that one gets a true logistic.
    data = sample(logistic, YEARS, [440, 1976, 46], 2)
    modal = PenalizedModalNLS.from_formula(formula, data, start=ones).fit(None)
    assert modal.converged
    assert abs(modal.params["a"] - scipy_fit(logistic, data, [[440, 1976, 46]])[0]) < modal.bse["a"]


@both_models
@pytest.mark.parametrize("k", [2, -5, 20, 50])
def test_a_knot_outside_the_data_comes_in(bent, model, k):
    expected = scipy_fit(broken_line, bent, [[1, 1, 1, knot] for knot in range(3, 20)])
    hint = {"a": 1, "b": 1, "c": 1, "k": k}
    assert_reaches(model.from_formula(BROKEN_LINE, bent, start=hint).fit(None), expected)


@both_models
@pytest.mark.filterwarnings("ignore::modalnls.IdentificationWarning")
@pytest.mark.filterwarnings("ignore::modalnls.BoundaryWarning")
@pytest.mark.parametrize(
    ("options", "exact"),
    [({}, [1, 1, 1, -5]), ({}, [1, 1, 1, 50]), ({"bounds": {"k": (30, 60)}}, None)],
)
def test_a_fit_that_must_stay_on_a_plateau_has_not_converged(bent, model, options, exact):
    built = model.from_formula(BROKEN_LINE, bent, start=dict.fromkeys("abck", 40), **options)
    with pytest.warns(ConvergenceWarning):
        assert not built.fit(None, start_params=exact).converged


@both_models
def test_a_model_that_is_nowhere_identified_converges(small, model):
    hint = {"a": 1, "b": 0.1, "c": 0}
    with pytest.warns(IdentificationWarning):
        assert model.from_formula("y ~ a*exp(b*x + c)", small, start=hint).fit(None).converged


def test_a_level_of_zeros_is_no_plateau(survey):
    data = survey.assign(y=survey.y * (survey.region != "west"))
    with pytest.warns(IdentificationWarning):
        assert PenalizedNLS.from_formula("y ~ x1 + region", data, g=expmodel).fit(None).converged
