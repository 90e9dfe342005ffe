"""What must not change the default fit, at sizes on both sides of every internal threshold.

The starts take a subsample from 1,000 rows or 2,000 units, and the solver saves work from 5,000.
"""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks import populations
from modalnls import PenalizedModalNLS, expmodel, linear
from tests.seeds import generator

pytestmark = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
SLOPES = ["x", "z", "d"]
SIZES = pytest.mark.parametrize(
    ("n", "effects"),
    [(n, effects) for n in (80, 980, 1040, 5200) for effects in ("", " | unit + period")]
    + [(8400, " | unit + period")],
)
EXAMPLES = settings(max_examples=3, phases=[Phase.generate])
seeds = st.integers(0, 10_000)
curves = st.sampled_from([linear, linear, expmodel])


def table(rng, n, g=linear, periods=4):
    """A skewed column, a dummy and a factor; uneven, skewed errors; gross ones in y and in x."""
    unit, period = np.divmod(np.arange(n), periods)
    x, z, d = rng.normal(size=n), rng.lognormal(0, 0.7, n), rng.random(n) < 0.3
    f = rng.choice(list("abc"), n)
    index = 2 + 0.5 * x + 0.2 * z + 0.5 * d + 0.3 * (f == "b") + 0.1 * np.sin(unit)
    errors = 0.1 * (rng.gamma(4, size=n) - 3) * np.exp(0.3 * x) + 5 * (rng.random(n) < 0.04)
    x[rng.random(n) < 0.02] += 30
    columns = {"x": x, "z": z, "d": 1.0 * d, "f": f, "unit": unit, "period": period}
    return pd.DataFrame(columns).assign(y=g(index[:, None] + errors[:, None], [1]))


def fit(data, effects, g=linear, terms="x + z + d + f"):
    return PenalizedModalNLS.from_formula(f"y ~ {terms}{effects}", data, g).fit(
        None, cov_type="HC0"
    )


def assert_same(first, second, errors=0.002, units=1.0):
    """The slopes agree to this share of their errors, and so do the errors themselves."""
    moves = (second.params[SLOPES] * units - first.params[SLOPES]) / first.bse[SLOPES]
    assert_allclose(moves, 0, atol=errors)
    assert_allclose(second.bse[SLOPES] * np.abs(units), first.bse[SLOPES], rtol=errors)


@SIZES
@EXAMPLES
@given(seeds, curves)
def test_the_order_of_rows_and_the_labels_of_units(n, effects, seed, g):
    data = table(rng := generator(seed), n, g)
    labels = rng.permutation(n)
    other = data.assign(unit=labels[data.unit], period=3 - data.period).sample(
        frac=1, random_state=rng
    )
    assert_same(fit(data, effects, g), fit(other, effects, g))


@SIZES
@EXAMPLES
@given(seeds, curves)
def test_the_origin_and_scale_of_columns(n, effects, seed, g):
    data = table(rng := generator(seed), n, g)
    units = rng.choice([-1, 1], 3) * 10 ** rng.uniform(-4, 4, 3)
    other = data.assign(**(data[SLOPES] + rng.normal(0, 20, 3)) * units)
    assert_same(fit(data, effects, g), fit(other, effects, g), units=units)


@SIZES
@EXAMPLES
@given(seeds, curves, st.sampled_from(["Treatment('c')", "Sum", "Helmert"]))
def test_the_coding_of_a_factor(n, effects, seed, g, coding):
    data = table(generator(seed), n, g)
    assert_same(fit(data, effects, g), fit(data, effects, g, f"x + z + d + C(f, {coding})"))


@SIZES
@EXAMPLES
@given(seeds, st.floats(-1e4, 1e4), st.sampled_from([1e-5, 1, 1e5]))
def test_the_origin_and_scale_of_a_lines_response(n, effects, seed, origin, unit):
    data = table(generator(seed), n)
    other = data.assign(y=(data.y + origin) * unit)
    assert_same(fit(data, effects), fit(other, effects), units=1 / unit)


@pytest.mark.parametrize("effects", ["", " | unit + period"])
@pytest.mark.parametrize("unit", [1e-30, 1e13, 1e30])
def test_the_scale_of_a_curves_response(rng, effects, unit):
    data = table(rng, 1200, expmodel)
    assert_same(*(fit(each, effects, expmodel) for each in (data, data.assign(y=data.y * unit))))


@pytest.mark.parametrize(("units", "periods"), [(6, 40), (12, 100), (13, 20), (60, 5), (30, 200)])
@EXAMPLES
@given(seeds, curves)
def test_dummies_and_absorbed_effects_agree(units, periods, seed, g):
    data = table(generator(seed), units * periods, g, periods)
    assert_same(fit(data, " + C(unit)", g), fit(data, " | unit", g), errors=0.1)


def test_deleting_an_ordinary_row_moves_nothing():
    """At the claimed rate of 0.3%, three jumps in these 90 trials have a chance of 0.3%."""
    trials = [
        populations.trial(population, 300, generator(seed))
        for population in populations.DEVELOPMENT
        for seed in range(2)
    ]
    assert sum(trial["jump"] for trial in trials) <= 2


def test_a_row_loses_its_say_gradually(rng):
    """As one row moves out in y, and then in x, no step moves the slope by 0.4 of its error."""
    data = table(rng, 150)
    for column in ("y", "x"):
        moves = (
            data[column] + shift * (data.index == 0) for shift in np.arange(0, 8, 0.2) ** 2 / 4
        )
        fits = [fit(data.assign(**{column: moved}), "") for moved in moves]
        assert np.abs(np.diff([each.params["x"] for each in fits])).max() < 0.4 * fits[0].bse["x"]
