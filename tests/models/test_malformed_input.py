"""Malformed input gives a fit, a ValueError or a TypeError, and never a numpy warning."""

import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from modalnls import (
    ExactFitWarning,
    ModalNLSWarning,
    PenalizedCQR,
    PenalizedModalNLS,
    PenalizedNLS,
    PenalizedSIVC,
    expmodel,
    linear,
    shifted_expmodel,
)
from tests.seeds import generator

RNG = generator(0)
TABLE = pd.DataFrame(
    {
        "y": RNG.lognormal(size=16),
        "x": RNG.normal(size=16),
        "z": np.r_[np.nan, RNG.random(15)],
        "f": list("abcd") * 4,
        "my col": np.arange(16),
        "C": RNG.random(16) < 0.5,
    }
)
models = st.sampled_from([PenalizedModalNLS, PenalizedNLS, PenalizedCQR])
atoms = st.sampled_from(
    ["x", "z", "f", "C", "`my col`", "a", "b", "0", "1", "2.5", "1e308", "pi", "q"]
)
expressions = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "**", ":", "<"]), inner).map(
            " ".join
        ),
        st.tuples(st.sampled_from(["exp", "log", "sqrt", "C", "I", "center", "", "-"]), inner).map(
            lambda pair: f"{pair[0]}({pair[1]})"
        ),
        inner.map(lambda terms: f"{{xb: {terms}}}"),
    ),
    max_leaves=6,
)
scraps = st.one_of(
    atoms, st.sampled_from([*"~+-*/^(){}[]:,.'\"`\\#=@% \n\0é", "np.", "lambda", "Q("])
)
junk = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(["x1", "x2", "", "a"])
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(
            st.sampled_from(["x1", "x2", "groups", "maxlags", "time", "strata", "fpc", 0]),
            inner,
            max_size=2,
        ),
    ),
    max_leaves=5,
)


@contextmanager
def clean_failure():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ModalNLSWarning)
        try:
            yield
        except (ValueError, TypeError) as error:
            # An error from inside a dependency names no cause that the user could mend.
            assert traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise")
            assert "modalnls" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts


def check(result):
    assert np.isfinite(result.params).all()
    assert max(map(len, str(result.summary()).splitlines())) <= 80


@settings(max_examples=150)
@given(
    models,
    st.one_of(expressions, st.lists(scraps, max_size=8).map("".join), st.text(max_size=12)),
    st.sampled_from(["y ~ ", "y ~ ", "y ~ a * ", "log(y) ~ ", "f ~ ", ""]),
    st.sampled_from([{}, {"g": expmodel}, {"start": {"a": 1}}, {"start": {"a": 0, "b": -2}}]),
)
def test_formulas(model, right, left, arguments):
    with clean_failure():
        check(model.from_formula(left + right, TABLE, namespace={}, **arguments).fit())


@settings(max_examples=80)
@given(models, st.sampled_from([linear, expmodel, shifted_expmodel]), st.data())
def test_arrays(model, g, data):
    n = data.draw(st.sampled_from([0, 1, 3, 6, 12, 30]))
    values = data.draw(
        st.sampled_from([st.floats(), st.floats(-1e60, 1e60), st.integers(-2, 2), st.floats(-9, 9)])
    )
    y = data.draw(arrays.arrays(float, n, elements=values))
    X = data.draw(arrays.arrays(float, (n, data.draw(st.integers(0, 3))), elements=values))
    with clean_failure():
        check(model(y, X, g).fit())


@settings(max_examples=250)
@given(
    st.sampled_from(
        [
            "endog",
            "exog",
            "g",
            "jac",
            "start",
            "bounds",
            "penalized",
            "unpenalized",
            "weights",
            "missing",
        ]
    ),
    junk,
)
def test_constructor_arguments(name, value):
    arguments = {
        "endog": TABLE.y.to_numpy(),
        "exog": TABLE[["x", "my col"]].to_numpy(),
        name: value,
    }
    with clean_failure():
        check(PenalizedNLS(**arguments).fit())


@settings(max_examples=200)
@given(
    st.sampled_from(
        [
            "penalty",
            "alpha",
            "criterion",
            "standardize",
            "bandwidth",
            "spread",
            "start_params",
            "cov_type",
            "cov_kwds",
        ]
    ),
    junk,
    st.sampled_from(["HC3", "HC3", "cluster", "HAC", "hac-panel", "hac-groupsum", "survey"]),
)
def test_fit_arguments(name, value, cov_type):
    model = PenalizedModalNLS(TABLE.y.to_numpy(), TABLE[["x", "my col"]].to_numpy(), expmodel)
    with clean_failure():
        check(model.fit(**{"cov_type": cov_type, name: value}))


@settings(max_examples=40)
@given(st.sampled_from(["modal", "ls"]), st.data())
def test_single_index(loss, data):
    n = data.draw(st.sampled_from([5, 16, 40]))
    values = data.draw(
        st.sampled_from([st.floats(-1e60, 1e60), st.integers(-2, 2), st.floats(-9, 9)])
    )
    shapes = [n, (n, data.draw(st.integers(1, 3))), (n, data.draw(st.integers(1, 2)))]
    y, X, Z = (
        data.draw(arrays.arrays(float, s, elements=values, fill=st.nothing())) for s in shapes
    )
    with clean_failure():
        check(PenalizedSIVC(y, X, Z if data.draw(st.booleans()) else None).fit(loss))


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS])
def test_a_response_at_the_end_of_the_floats(model):
    with pytest.warns(ExactFitWarning):
        result = model(np.full(3, 2e-313), np.ones(3)).fit()
    assert abs(result.params[0]) < 1e-300
