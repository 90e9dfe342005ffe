"""Random formulas and arrays. Most reach a result, and the results are checked."""

import warnings

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

from modalnls import (
    IdentificationError,
    ModalNLSWarning,
    PenalizedCQR,
    PenalizedModalNLS,
    PenalizedNLS,
    expmodel,
    linear,
    shifted_expmodel,
)
from tests import seeds
from tests.seeds import generator

RNG = generator(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(size=60),
        "z": np.r_[np.nan, 0.1 + RNG.random(59)],
        "f": list("abc") * 20,
        "my col": RNG.permutation(60) + 1,
        "b": np.arange(60) % 4 < 2,
    }
).assign(y=lambda table: np.exp(1 + 0.5 * table.x + 0.3 * RNG.normal(size=60)))
MODELS = [PenalizedModalNLS, PenalizedNLS, PenalizedCQR]

numbers = st.recursive(
    st.sampled_from(["x", "z", "Q('my col')", "np.log(z)", "np.sqrt(Q('my col'))", "(x > 0)"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+ z *", "* z -", "- 2.5 *"]), inner).map(
            lambda parts: "(1.0 * {} {} {})".format(*parts)
        ),
        inner.map("np.tanh(0.1 * {})".format),
    ),
    max_leaves=3,
)
terms = st.one_of(
    numbers.map("I(1.0 * {})".format),
    st.sampled_from(["f", "b", "C(f, Sum)", "x:f", "z * b", "bs(x, df=3)", "I(x ** 2)"]),
)


def check(model, g, y, X, result, free):
    """Hold the fit against g itself, and against the condition that its loss sets."""
    params, kept = np.asarray(result.params), np.asarray(result.selected)
    assert np.isfinite(params).all()
    assert not params[~kept].any()
    assert max(map(len, str(result.summary()).splitlines())) <= 80
    fitted, size = g(X, params), np.abs(y).max()
    assert_allclose(result.fittedvalues, fitted, atol=1e-7 * size)
    assert_allclose(result.resid, y - fitted, atol=1e-7 * size)
    if not result.converged or result.findings:
        return False
    assert (np.asarray(result.bse)[kept] > 0).all()
    assert kept.all() or not free
    level = fitted - params[0] if g is shifted_expmodel else fitted
    J = X if g is linear else X * level[:, None]
    J = (np.column_stack([np.ones(len(y)), J]) if g is shifted_expmodel else J)[:, kept]
    J = J / np.linalg.norm(J, axis=0)
    if model is PenalizedCQR:
        # No step along the tangent lowers the absolute error: the dual program says how far it can.
        best = -optimize.linprog((fitted - y) / size, A_eq=J.T, b_eq=0 * J[0], bounds=(-1, 1)).fun
        assert_allclose(np.abs(y - fitted).sum() / size, best, rtol=1e-2 * (g is not linear) + 1e-6)
    else:
        # With a constant spread, the estimate is weighted least squares at its own weights.
        scores = np.asarray(result.weights) * (y - fitted)
        assert_allclose(scores @ J, 0, atol=1e-4 * result.scale)
    return True


def fitted_or_refused(model, build, penalty):
    options = {PenalizedCQR: {"quantiles": 0.5}, PenalizedModalNLS: {"spread": "constant"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModalNLSWarning)
        try:
            return build().fit(penalty, **options.get(model, {}))
        except IdentificationError:
            return None


@pytest.mark.parametrize("model", MODELS)
def test_formulas(model):
    sound = []

    @seed(seeds.shift)
    @settings(max_examples=30)
    @given(
        st.lists(terms, min_size=1, max_size=3, unique=True),
        st.sampled_from(["y", "np.log1p(y)", "I(1000 * y)"]),
        st.sampled_from([linear, expmodel]),
        st.sampled_from([None, "scad"]),
    )
    def draw(right, left, g, penalty):
        formula = f"{left} ~ {' + '.join(right)}"
        table = TABLE.dropna() if "z" in formula else TABLE
        y, X = map(np.asarray, patsy.dmatrices(formula, table))
        result = fitted_or_refused(model, lambda: model.from_formula(formula, TABLE, g), penalty)
        assert (result is None) == (np.linalg.matrix_rank(X) < X.shape[1])
        sound.append(result is not None and check(model, g, y[:, 0], X, result, not penalty))
        if result is not None:
            assert_allclose(result.predict(table), result.fittedvalues)

    draw()
    assert np.mean(sound) > 0.5


@pytest.mark.parametrize("model", MODELS)
def test_arrays(model):
    sound = []

    @seed(seeds.shift)
    @settings(max_examples=30)
    @given(
        st.integers(0, 10**6),
        st.sampled_from([12, 30, 200]),
        st.lists(st.sampled_from(["normal", "lognormal", "poisson"]), min_size=1, max_size=3),
        st.sampled_from([linear, linear, expmodel, shifted_expmodel]),
        st.sampled_from([None, "scad"]),
        st.tuples(st.integers(-30, 30), st.integers(-30, 30)),
    )
    def draw(number, n, kinds, g, penalty, powers):
        rng = generator(number)
        X = np.column_stack([getattr(rng, kind)(size=n) for kind in kinds]).astype(float)
        index = X @ (rng.uniform(-1, 1, len(kinds)) / (X.std(axis=0) + 0.1))
        y = np.exp(1 + index - index.mean()) + 0.3 * rng.standard_t(4, n)
        y, X = y * 10.0 ** powers[0], np.column_stack([np.ones(n), X * 10.0 ** powers[1]])
        result = fitted_or_refused(model, lambda: model(y, X, g), penalty)
        sound.append(result is not None and check(model, g, y, X, result, not penalty))

    draw()
    assert np.mean(sound) > 0.5
