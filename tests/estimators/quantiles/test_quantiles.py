import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from benchmarks import designs
from modalnls import PenalizedCQR, expmodel, load, shifted_expmodel
from modalnls.estimators.quantiles.estimator import optimal_weights
from tests.reference import build, cases
from tests.samples import near
from tests.seeds import assert_rate, generator


@cases("quantile", "composite_quantile")
def test_the_objective_is_rs(case):
    result = build(PenalizedCQR, case).fit(
        quantiles=case.get("taus") or [case["tau"]], quantile_weights="equal"
    )
    assert result.converged
    assert_allclose(result.objective, case["values"]["objective"], rtol=1e-8)
    if "taus" in case:
        assert_allclose(result.params, case["values"]["coef"], rtol=1e-6)
        assert_allclose(result.intercepts, case["values"]["intercepts"], rtol=1e-6)


def whole_program(y, X, levels, weights, alpha=0.0):
    """The textbook linear program: intercepts, slopes and residuals, each split by sign."""
    design = np.hstack(
        [np.repeat(np.eye(len(levels)), len(y), axis=0), np.tile(X, (len(levels), 1))]
    )
    penalty = np.r_[np.zeros(len(levels)), np.full(X.shape[1], alpha * len(y))]
    costs = np.r_[
        penalty,
        penalty,
        np.repeat(weights * levels, len(y)),
        np.repeat(weights * (1 - levels), len(y)),
    ]
    matrix = np.hstack([design, -design, np.eye(len(design)), -np.eye(len(design))])
    result = optimize.linprog(costs, A_eq=matrix, b_eq=np.tile(y, len(levels)))
    return result.fun, (result.x[: len(penalty)] - result.x[len(penalty) : 2 * len(penalty)])[
        len(levels) :
    ]


@pytest.mark.parametrize("alpha", [0.0, 0.05, 0.15])
@pytest.mark.parametrize("constant", [False, True])
def test_the_solution_is_the_linear_programs(alpha, constant):
    draw = designs.moderate(generator(0), 151, 5, "t(3)")
    X = designs.with_constant(draw.X) if constant else draw.X
    result = PenalizedCQR(draw.y + 3, X).fit("lasso", quantiles=3, alpha=alpha, standardize=False)
    value, slopes = whole_program(
        draw.y + 3, draw.X, result.quantiles, result.quantile_weights, alpha
    )
    assert_allclose(result.params[-5:], slopes, atol=1e-7)
    assert_array_equal(result.selected[-5:], slopes != 0)
    assert_allclose(result.objective + 151 * alpha * np.abs(slopes).sum(), value, rtol=1e-8)


def test_one_quantile_is_quantile_regression(survey):
    result = PenalizedCQR.from_formula("y ~ x1 + region", survey).fit(None, quantiles=0.27)
    expected = smf.quantreg("y ~ x1 + region", survey).fit(0.27, p_tol=1e-10)
    assert_allclose(result.params, expected.params, atol=1e-4)


def test_errors_reach_their_known_limit():
    levels, n = np.arange(1, 10) / 10, 20_000
    gamma = np.minimum.outer(levels, levels) - np.outer(levels, levels)
    limit = np.sqrt(gamma.sum() / n) / stats.norm.pdf(stats.norm.ppf(levels)).sum()
    quartile = np.sqrt(3 / 16 / n) / stats.norm.pdf(stats.norm.ppf(0.25))

    def composite(rng):
        draw = designs.moderate(rng, n, 3)
        result = draw.fit(PenalizedCQR, penalty=None, quantile_weights="equal")
        inverse = np.linalg.inv(result.xi)
        assert_allclose(inverse @ result.omega @ inverse / n, result.cov_params(), rtol=1e-8)
        assert_allclose((draw.y < result.predict(quantile=0.8)).mean(), 0.8, atol=1e-3)
        intercepts = near(result.intercepts, stats.norm.ppf(levels), 0.04)
        return intercepts and near(result.bse, limit, rtol=0.04)

    def single(rng):
        draw = designs.moderate(rng, n, 3)
        result = PenalizedCQR(draw.y, designs.with_constant(draw.X)).fit(None, quantiles=0.25)
        return near(result.bse, quartile, rtol=0.06)

    assert_rate(composite)
    assert_rate(single, 0.85)


def test_optimal_weights_for_known_densities():
    levels = np.arange(1, 10) / 10
    assert_allclose(optimal_weights(levels, stats.logistic.pdf(stats.logistic.ppf(levels))), 1)
    assert optimal_weights(levels, stats.laplace.pdf(stats.laplace.ppf(levels)))[
        4
    ] == pytest.approx(9)


@pytest.mark.parametrize(
    "options",
    [{"penalty": name} for name in ("scad", "mcp", "lasso", "adaptive_lasso", "bridge")]
    + [{"criterion": "bic"}, {"criterion": "cv"}],
    ids=str,
)
def test_selection(options):
    def trial(rng):
        result = designs.paper(rng, errors="mixture").fit(PenalizedCQR, **options)
        assert result.selected[:3].all()
        same = near(result.refit().tvalues, result.tvalues[result.selected], rtol=1e-6)
        return same and result.selected[3:].sum() <= 1

    assert_rate(trial, 0.9)


def test_the_default_is_the_oracles_fit():
    def trial(rng):
        draw = designs.paper(rng, errors="mixture")
        oracle = draw.oracle().fit(PenalizedCQR, penalty=None)
        return near(draw.fit(PenalizedCQR).params, designs.sparse(12, *oracle.params), rtol=1e-4)

    assert_rate(trial, 0.85)


def test_the_intercepts_replace_a_constant():
    draw = designs.shifted(generator(3), "t(3)")
    own, added = (PenalizedCQR(draw.y, draw.X, g).fit() for g in (shifted_expmodel, expmodel))
    assert_allclose(own.params[1:], added.params, rtol=1e-4)
    assert_allclose(own.intercepts, added.intercepts, rtol=1e-3)
    assert_allclose(own.fittedvalues, added.fittedvalues, rtol=1e-4)


def test_units_and_order_do_not_matter():
    draw = designs.paper(generator(4), 200, 6, "t(3)")
    other = PenalizedCQR(
        draw.y[::-1], draw.X[::-1, ::-1] * np.geomspace(1e-6, 1e6, 6), expmodel
    ).fit()
    assert_allclose(other.tvalues[::-1], draw.fit(PenalizedCQR).tvalues, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::modalnls.BoundaryWarning")
@pytest.mark.parametrize("alpha", ["auto", 0.15])
def test_the_workflow(survey, tmp_path, alpha):
    model = PenalizedCQR.from_formula(
        "y ~ 0 + x1 + x2 + z1 + region:w",
        survey,
        g=expmodel,
        weights="w",
        bounds={"x1": (None, 0.3)},
    )
    result = model.fit(alpha=alpha, cov_type="cluster", cov_kwds={"groups": "firm"})
    assert result.params["x1"] == 0.3
    result.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    assert str(loaded.summary()) == str(result.summary())
    assert_allclose(loaded.get_margeff().margeff, result.get_margeff().margeff)
    assert_allclose(loaded.get_prediction().predicted, result.fittedvalues)
    assert loaded.bootstrap(3, progress=False).params.shape == (3, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"quantiles": [0.5, 0.5]},
        {"quantiles": 1.0},
        {"quantiles": 10**9},
        {"quantile_weights": [1, 2]},
        {"quantile_weights": "best"},
    ],
)
def test_bad_levels_are_named(small, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PenalizedCQR(small.y, small.x).fit(**options)


def test_no_other_optimizer_improves_a_nonlinear_fit():
    for seed in range(12):
        draw = designs.paper(generator(seed), 60, 3, "mixture")
        result = draw.fit(PenalizedCQR, penalty=None, quantiles=[0.5])
        polished = optimize.minimize(
            lambda b, draw=draw: np.abs(draw.y - expmodel(draw.X, b)).sum() / 2,
            result.params,
            method="Nelder-Mead",
        )
        assert result.converged
        assert_allclose(result.objective, polished.fun, rtol=1e-6)


def test_the_model_predicts_with_the_added_constant(survey, tmp_path):
    model = PenalizedCQR.from_formula("y ~ 0 + x1 + x2 + z1", survey)
    fits = [model.fit(), model.fit(quantiles=[0.7, 0.9]), model.fit(quantiles=0.5)]
    for result in fits:
        assert_allclose(model.predict(result.params), result.predict())
        assert_allclose(model.predict(result.params, survey[:3]), result.predict(survey[:3]))
    assert abs((survey.y - model.predict(fits[0].params)).median()) < 0.5
    fits[0].save(tmp_path / "fit")
    for result in (fits[0].refit(), load(tmp_path / "fit")):
        assert_allclose(result.model.predict(result.params), result.predict())
