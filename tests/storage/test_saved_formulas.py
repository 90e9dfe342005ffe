"""A formula means in a loaded file what it meant when the file was saved."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal

from modalnls import FormulaError, PenalizedNLS, PenalizedSIVC, load
from tests.data.formula.test_terms import codes, make, names

SAVED = Path(__file__).parents[1] / "models" / "saved"


@pytest.mark.parametrize("kind", ["types", "none", "map", "rows"])
def test_version_1_keeps_its_meaning(kind, tmp_path):
    """These files and their numbers were written by release 0.1.0. Never write them again."""
    stored = json.loads((SAVED / "version_1_formula.json").read_text("utf-8"))
    expected, first = (
        stored[kind],
        load(SAVED / f"version_1_formula_{kind}.npz", namespace={"m": names}),
    )
    first.save(tmp_path / "again")
    for result in (first, load(tmp_path / "again")):
        assert (list(result.params.index), result.nobs) == (expected["names"], expected["nobs"])
        for name in ("params", "bse"):
            assert_allclose(getattr(result, name), expected[name], rtol=1e-9)
        assert_allclose(result.resid[:6], expected["resid"], rtol=1e-9)
        if kind == "rows":
            with pytest.raises(FormulaError, match="depends on the other rows"):
                result.predict(stored["new"])
        else:
            assert_allclose(result.predict(stored["new"]), expected["predicted"], rtol=1e-9)


@pytest.mark.parametrize(
    ("right", "options"),
    [
        ("I(a + b) + C(k // 3) + codes[k]", {}),
        ("C(date.dt.month) + I(date > '2020-03-10')", {}),
        ("I(grade > 'b') + x", {"subset": lambda t: t.grade != "b"}),
        ("f.map(names) + pd.cut(age, [17, 30, 50, 70]) + center(x)", {}),
        ("np.where(x > 0, f, None) + C(year)", {"weights": "age"}),
        ("x + z + f", {"drop_cols": ["z", "f[T.b]"], "subset": lambda t: t.x > -1}),
    ],
)
@pytest.mark.parametrize("shape", ["plain", "panel", "polars"])
def test_a_fit_comes_back_with_its_types_and_rows(right, options, shape, tmp_path):
    data = make()
    options = {k: v(data).to_numpy() if callable(v) else v for k, v in options.items()}
    if shape == "panel":
        data = data.set_index(["date", "year", "grade"])
    elif shape == "polars":
        data = pl.from_pandas(data).with_columns(pl.col("grade").cast(str).cast(pl.Enum([*"cba"])))
    namespace = {"codes": codes, "names": names, "pd": pd, "np": np}
    result = PenalizedNLS.from_formula(f"y ~ {right}", data, namespace=namespace, **options).fit(
        None
    )
    result.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    assert str(loaded.summary()) == str(result.summary())
    assert_allclose(loaded.resid, result.resid)
    assert list(loaded.resid.index) == list(result.resid.index)
    assert_series_equal(loaded.predict(data), result.predict(data))
    assert_allclose(loaded.get_margeff().margeff, result.get_margeff().margeff)


def test_a_single_index_fit_keeps_its_dropped_columns(survey, tmp_path):
    model = PenalizedSIVC.from_formula("y ~ 1", survey, "x1 + x2 + w", drop_cols=["w"])
    result = model.fit("ls", penalty=None, knots=1)
    result.save(tmp_path / "fit")
    assert_allclose(load(tmp_path / "fit").predict(survey[["x1", "x2"]]), result.fittedvalues)
