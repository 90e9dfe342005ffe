import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import designs, robustness
from modalnls import (
    ModalNLSWarning,
    PenalizedModalNLS,
    expmodel,
    linear,
)
from tests.reference import load
from tests.samples import near
from tests.seeds import assert_rate, generator

HARD = [name for name in robustness.CONTAMINATED if "40%" not in name or "vertical" in name]


@pytest.mark.parametrize("name", [name for name in HARD if "n =" not in name])
def test_contamination_does_not_move_the_fit(name):
    def trial(rng):
        draw = robustness.CONTAMINATED[name](rng)
        return near(draw.fit().params, draw.truth, 0.2)

    # These two clusters lie so near the other rows that the gap is sometimes missed.
    assert_rate(trial, 0.9 if "y = 8" in name or "against" in name else 0.95)


@pytest.mark.parametrize(
    ("n", "bad", "rate"), [(100, 20, 0.85), (400, 120, 0.95), (3000, 600, 0.95)]
)
def test_a_group_six_deviations_up_leaves_the_fit_of_the_other_rows(n, bad, rate):
    """Such a group is near enough to inflate the scale, and so to hide from the kernel."""

    def trial(rng):
        X = designs.with_constant(rng.normal(size=(n, 3)))
        y = X @ [0, 1, 1, 0] + rng.normal(size=n) + 6 * (np.arange(n) < bad)
        clean = PenalizedModalNLS(y[bad:], X[bad:]).fit(None)
        return near(PenalizedModalNLS(y, X).fit(None).params, clean.params, 0.15)

    assert_rate(trial, rate)


def test_a_group_is_measured_in_its_own_rows_spread():
    def trial(rng):
        X, beta = designs.with_constant(rng.normal(scale=0.7, size=(400, 3))), [1, 0.5, 0.35, 0.25]
        factors = np.r_[rng.normal(5, 0.5, 80), rng.lognormal(0, 0.5, 320)]
        result = PenalizedModalNLS(np.exp(X @ beta) * factors, X, expmodel).fit(None)
        return near(result.params, beta, 0.2)

    assert_rate(trial, 0.9)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_bad_rows_do_not_bring_in_a_variable(size):
    def trial(rng):
        draw = designs.moderate(rng)
        draw.X[:size, 5] += 12
        draw.y[:size] += 12
        result = draw.fit()
        return not result.selected[5] and result.outliers[:size].all()

    assert_rate(trial)


@pytest.mark.parametrize("g", [linear, expmodel])
@pytest.mark.parametrize("n", [300, 6000])
def test_a_rare_dummy_is_not_lost(g, n):
    rng = generator(2)
    X = np.column_stack([np.ones(n), rng.normal(0, 0.5, (n, 3)), np.arange(n) < 4])
    truth = [1, 0.5, 0, 0, 3]
    # The errors are bounded, so no row is an outlier by chance.
    result = PenalizedModalNLS(g(X, truth) + rng.uniform(-0.1, 0.1, n), X, g).fit()
    assert_allclose(result.params, truth, atol=0.11)
    assert not result.outliers[:4].any()


def test_a_rare_reference_level_is_not_lost(survey):
    data = survey.assign(y=survey.x1 + 0.05 * survey.z1)
    data.loc[:3, "region"], data.loc[:3, "y"] = "abroad", data.y[:4] + 8
    result = PenalizedModalNLS.from_formula("y ~ x1 + region", data).fit()
    assert_allclose(result.params, [8, -8, -8, -8, 1], atol=0.15)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_spread_is_found_for_either_sign(sign):
    def trial(rng):
        x = rng.uniform(1, 10, 2000)
        y = sign * (1 + 2 * x) * (1 + 0.2 * rng.normal(size=2000))
        model = PenalizedModalNLS(y, designs.with_constant(x))
        result, constant = model.fit(), model.fit(spread="constant")
        assert "spread varies" in str(result.summary())
        assert (result.bse < constant.bse).all()
        bands = result.get_prediction().summary_frame()
        spread = (bands.obs_ci_upper - bands.obs_ci_lower) / (2 * 1.96)
        few = result.outliers.sum() < 5 < constant.outliers.sum()
        return few and np.median(np.abs(np.log(spread / (0.2 * (1 + 2 * x))))) < 0.1

    assert_rate(trial, 0.9)


def test_known_weights_are_a_change_of_units():
    draw = designs.moderate(generator(4), errors="t(3)")
    root = generator(5).uniform(0.5, 2, 400)
    weighted = PenalizedModalNLS(draw.y / root, draw.X / root[:, None], weights=root**2).fit(
        bandwidth=3
    )
    assert_allclose(weighted.tvalues, draw.fit(bandwidth=3).tvalues, rtol=1e-7)


def test_the_mode_of_skewed_errors():
    def trial(rng):
        x, left = rng.random(5000), rng.random(5000) < 0.5
        errors = np.where(left, rng.normal(-1, 2.5, 5000), rng.normal(1, 0.5, 5000))
        model = PenalizedModalNLS(1 + 3 * x + (1 + 2 * x) * errors, designs.with_constant(x))
        notes = " ".join(model.fit().summary().notes)
        assert "skewed to the left" in notes
        assert "not the mean" in notes
        return near(model.fit(bandwidth="mode").params, [2, 5], 0.3)

    assert_rate(trial)


def test_the_scale_ignores_outliers():
    assert_rate(lambda rng: near(robustness.vertical(rng, 0.4, n=4000).fit().scale, 1, 0.05))


@pytest.mark.filterwarnings("ignore::modalnls.MassPointWarning")
def test_a_spread_over_many_orders_of_magnitude():
    def error(rng):
        X = np.column_stack([np.ones(3000), rng.normal(0, 2, (3000, 2)), rng.random(3000) < 0.02])
        y = np.exp(X @ [3, 1, -1, 0.8] + 1.3 * rng.normal(size=3000)) * (rng.random(3000) > 0.05)
        return PenalizedModalNLS(y, X, expmodel).fit(None).params[1:] - [1, -1, 0.8]

    errors = np.array([error(generator(seed)) for seed in range(9)])
    assert (np.abs(errors[:, :2]).max(axis=1) < 0.07).sum() >= 7
    assert (np.abs(errors.mean(axis=0)) < [0.025, 0.025, 0.35]).all()


def test_groups_do_not_sink_under_strong_skew():
    def trial(rng):
        group, x, effects = (
            np.repeat(np.arange(20), 50),
            rng.normal(0, 2, 1000),
            rng.normal(size=20),
        )
        y = np.exp(x + effects[group] + (0.5 + group / 10) * rng.normal(size=1000))
        data = pd.DataFrame({"group": group, "x": x, "y": y})
        result = PenalizedModalNLS.from_formula("y ~ 0 + C(group) + x", data, g=expmodel).fit(None)
        # The fit lies between mode and mean, which are close only where the skew is mild.
        # Elsewhere it must stay inside the group's data.
        below = (data.y < result.fittedvalues).groupby(group).mean()
        return (
            near(result.params["x"], 1, 0.1)
            and near(result.params.iloc[:5], effects[:5], 0.5)
            and below.between(0.15, 0.85).all()
        )

    assert_rate(trial)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_many_copies_of_one_bad_leverage_point(share):
    def trial(rng):
        X = designs.with_constant(rng.normal(size=(300, 3)))
        y, bad = X @ [0, 1, 1, 0] + rng.normal(size=300), int(300 * share)
        y[:bad], X[:bad] = -2, [1, 4, 2, 0]
        with pytest.warns(ModalNLSWarning):
            return near(PenalizedModalNLS(y, X).fit(None).params, [0, 1, 1, 0], 0.3)

    assert_rate(trial)


def test_a_censored_response_is_not_set_aside():
    """A fifth of the balances are 0, and most of those lie far above the line of the others."""
    table = load("ISLR/Credit")

    def trial(rng):
        rows = table.sample(300, replace=True, random_state=rng, ignore_index=True)
        model = PenalizedModalNLS.from_formula("Balance ~ Income + Limit + Cards + Student", rows)
        with pytest.warns(ModalNLSWarning):
            return "set aside" not in " ".join(model.fit(None).summary().notes)

    assert_rate(trial)
