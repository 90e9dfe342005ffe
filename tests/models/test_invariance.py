"""Changes to the data that must not change the answer."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import designs, robustness
from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel, linear
from tests.seeds import generator

EXAMPLES = settings(max_examples=25)
seeds = st.integers(0, 10_000)
models = st.sampled_from([PenalizedModalNLS, PenalizedModalNLS, PenalizedNLS])
units = st.floats(-6, 6).map(lambda power: 10**power)


@st.composite
def draws(draw):
    rng = generator(draw(seeds))
    law = draw(st.sampled_from(list(designs.ERRORS)))
    makers = [
        lambda: designs.paper(rng, 150, 6, law),
        lambda: designs.moderate(rng, 200, 4, law),
        lambda: robustness.false_signal(rng, 0.1, 200, 6),
        lambda: robustness._heteroskedastic(rng),
    ]
    return draw(st.sampled_from(makers))()


def assert_same(first, second, order=slice(None)):
    assert_array_equal(np.asarray(first.selected)[order], second.selected)
    assert_allclose(np.asarray(first.tvalues)[order], second.tvalues, rtol=1e-5)


@EXAMPLES
@given(draws(), models, seeds)
def test_the_order_of_rows_and_columns(draw, model, seed):
    rng = generator(seed)
    rows, columns = rng.permutation(len(draw.y)), rng.permutation(draw.X.shape[1])
    shuffled = model(draw.y[rows], draw.X[rows][:, columns], draw.g).fit()
    assert_same(draw.fit(model), shuffled, columns)


@EXAMPLES
@given(draws(), models, st.lists(units, min_size=12, max_size=12))
def test_the_columns_units(draw, model, factors):
    assert_same(draw.fit(model), model(draw.y, draw.X * factors[: draw.X.shape[1]], draw.g).fit())


@EXAMPLES
@given(draws(), models, units)
def test_the_responses_units(draw, model, unit):
    X = designs.with_constant(draw.X)
    first, second = (model(draw.y * factor, X, draw.g).fit() for factor in (1, unit))
    assert_array_equal(first.selected, second.selected)
    slopes = slice(0 if draw.g is linear else 1, None)
    assert_allclose(first.tvalues[slopes], second.tvalues[slopes], rtol=1e-5)
    assert_allclose(first.scale * unit, second.scale, rtol=1e-5)


@EXAMPLES
@given(seeds, st.sampled_from(list(designs.ERRORS)), models)
def test_arrays_callables_and_formulas_agree(seed, law, model):
    draw = designs.paper(generator(seed), 200, 5, law)
    frame = pd.DataFrame(draw.X, columns=list("abcde")).assign(y=draw.y)

    def g(X, b):
        return np.exp(X @ b)

    expected = draw.fit(model)
    for other in [
        model(draw.y, draw.X, g),
        model(draw.y, draw.X, g, jac=lambda X, b: g(X, b)[:, None] * X),
        model.from_formula("y ~ 0 + a + b + c + d + e", frame, g=expmodel),
        model.from_formula("y ~ exp({xb: 0 + a + b + c + d + e})", frame),
    ]:
        assert_same(expected, other.fit())


def test_a_second_search_that_finds_the_same_curve_changes_nothing():
    # In this draw the rows held back return with large errors, which a callable is doubted for.
    draw = designs.paper(np.random.default_rng(257), 200, 5, "t(3)")
    other = PenalizedModalNLS(draw.y, draw.X, lambda X, b: np.exp(X @ b)).fit()
    assert_same(draw.fit(), other)
