import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import designs
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
from tests.samples import make_survey, near, restricted
from tests.seeds import assert_rate, generator


@pytest.fixture(scope="module")
def draw():
    return designs.paper(generator(0), errors="mixture")


@pytest.mark.parametrize("penalty", ["scad", "mcp", "lasso", "adaptive_lasso", "bridge"])
@pytest.mark.parametrize("standardize", [True, False])
def test_the_default_is_the_oracles_fit(rng, penalty, standardize):
    path = designs.paper(rng, errors="mixture").fit(penalty=penalty, standardize=standardize).path
    assert path["df"].iloc[-1] == 0
    assert path["converged"].all()

    def trial(rng):
        draw = designs.paper(rng, errors="mixture")
        result = draw.fit(
            penalty=penalty, standardize=standardize, spread="constant", allowance=False
        )
        kept = result.selected
        # A given bandwidth has no Mallows' weights of its own.
        mallows = result.record.fit.leverage_weights
        same = PenalizedModalNLS(draw.y, draw.X[:, kept], draw.g, sampling_weights=mallows)
        same = same.fit(penalty=None, bandwidth=result.bandwidth)
        assert_allclose(result.params[kept], same.params, rtol=1e-6)
        tuned = restricted(draw, kept).fit(penalty=None, spread="constant")
        assert_allclose(result.bse[kept], tuned.bse, rtol=1e-4)
        return (kept == (draw.truth != 0)).all()

    assert_rate(trial)


def test_the_default_is_tuned_as_the_oracle_is():
    def trial(rng):
        draw = designs.paper(rng, errors="mixture")
        result, oracle = draw.fit(), draw.oracle().fit(penalty=None)
        return near([result.bandwidth, result.scale], [oracle.bandwidth, oracle.scale], rtol=2e-3)

    assert_rate(trial, 0.75)


@pytest.mark.parametrize("criterion", ["ebic", "bic", "aic", "cv"])
def test_alpha_can_be_given_back(draw, criterion):
    result = draw.fit(criterion=criterion)
    assert result.selected[:3].all()
    again = draw.fit(alpha=result.alpha)
    assert_allclose(again.params, result.params_penalized, rtol=1e-6)
    assert_array_equal(again.params, again.params_penalized)
    assert result.alpha in result.path["alpha"].to_numpy()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("criterion", "price"), [("aic", 2), ("bic", np.log(400)), ("ebic", np.log(4800))]
)
def test_the_criterion_is_least_squares_own(seed, criterion, price):
    draw = designs.moderate(generator(seed))
    result, full = draw.fit(PenalizedNLS, criterion=criterion), sm.OLS(draw.y, draw.X).fit()
    variance = np.mean(full.resid**2 / (1 - full.get_influence().hat_matrix_diag))
    for (_, row), params in zip(result.path.iterrows(), result.path_params.to_numpy(), strict=True):
        ssr = sm.OLS(draw.y, draw.X[:, params != 0]).fit().ssr if params.any() else draw.y @ draw.y
        assert_allclose(row["criterion"], ssr / variance + price * row["df"], atol=2e-3)


def test_refit_removes_the_shrinkage(survey):
    result = PenalizedNLS.from_formula("y ~ x1 + x2 + z1 + z2", survey).fit("lasso", alpha=0.3)
    expected = sm.OLS(survey.y, sm.add_constant(survey[["x1", "x2"]])).fit(cov_type="HC3")
    refit = result.refit()
    assert list(refit.params.index) == ["Intercept", "x1", "x2"]
    assert_allclose([refit.params, refit.bse], [expected.params, expected.bse])
    assert_allclose(refit.predict(survey), expected.fittedvalues)
    assert "x1 (shrunk)" in str(result.summary())


def test_penalized_and_unpenalized(survey):
    def kept(**arguments):
        model = PenalizedModalNLS.from_formula(
            "y ~ x1 + z1 + z2 + region", survey, g=expmodel, **arguments
        )
        return model.fit(alpha=100).selected.loc[lambda s: s].index.tolist()

    dummies = ["region[T.north]", "region[T.west]"]
    assert kept() == ["Intercept"]
    assert kept(unpenalized=["z1", "region"]) == ["Intercept", *dummies, "z1"]
    assert kept(penalized=["region", "z1"]) == ["Intercept", "x1", "z2"]
    with pytest.raises(ValueError, match="Did you mean 'region'"):
        kept(unpenalized=["regoin"])


def test_named_scalars_are_kept_unless_asked(survey):
    arguments = "y ~ exp(a + b*x1 + c*z1)", survey
    start = {"a": 1, "b": 0, "c": 0}
    result = PenalizedModalNLS.from_formula(*arguments, start=start).fit()
    assert result.selected.all()
    assert "No parameter is penalized" in str(result.summary())
    result = PenalizedModalNLS.from_formula(*arguments, start=start, penalized=["b", "c"]).fit()
    assert result.selected.tolist() == [True, True, False]


@pytest.mark.parametrize("alpha", ["auto", 0.1, 0.25])
def test_the_reference_level_does_not_matter(survey, alpha):
    fits = [
        PenalizedModalNLS.from_formula(
            f"y ~ C(region, Treatment({level!r})) * x1 + C(year) + x2", survey, g=expmodel
        ).fit(alpha=alpha)
        for level in ("east", "west")
    ]
    assert_array_equal(fits[0].selected, fits[1].selected)
    assert_allclose(fits[0].fittedvalues, fits[1].fittedvalues, rtol=1e-4)
    assert fits[0].selected.filter(like="year").nunique() == 1


@pytest.mark.parametrize("alpha", ["auto", 0.1])
def test_an_interaction_keeps_its_main_effects(alpha):
    def trial(rng):
        data = make_survey(rng).eval("y = z1 * z2 + 0.3 * x1")
        result = PenalizedModalNLS.from_formula("y ~ z1*z2 + x2", data).fit(alpha=alpha)
        assert result.selected[["z1", "z2", "z1:z2"]].all()
        return not result.selected["x2"]

    assert_rate(trial)


def test_an_exact_fit_drops_the_rest(draw):
    with pytest.warns(UserWarning, match="exact"):
        result = PenalizedModalNLS(np.exp(draw.X @ draw.truth), draw.X, expmodel).fit()
    assert_allclose(result.params, draw.truth, rtol=1e-9, atol=0)
