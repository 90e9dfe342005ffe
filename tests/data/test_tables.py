"""Tables as people keep them give the clean result, or an error that names the cause."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
from tests.seeds import generator

FORMULA = "y ~ x1 + year + union + region"


def fit(data, formula=FORMULA):
    return PenalizedModalNLS.from_formula(formula, data, g=expmodel).fit(None)


@pytest.fixture
def table(survey):
    # Multiples of 1/64 are the same in every floating-point type.
    return survey.assign(x1=(survey.x1 * 64).round() / 64)[["y", "x1", "year", "union", "region"]]


CONVERSIONS = {
    "small integers": lambda t: t.astype({"year": "int8", "union": "uint8"}),
    "float32": lambda t: t.astype({"x1": "float32"}),
    "boolean": lambda t: t.astype({"union": bool}),
    "nullable boolean": lambda t: t.astype({"union": "boolean"}),
    "objects": lambda t: t.astype({"union": bool}).astype(object),
    "decimals": lambda t: t.assign(x1=t.x1.map(Decimal)),
    "nullable": lambda t: t.convert_dtypes(),
    "arrow": lambda t: t.astype({"union": bool}).convert_dtypes(dtype_backend="pyarrow"),
    "unused category": lambda t: t.astype(
        {"region": pd.CategoricalDtype(["east", "mars", "north", "west"])}
    ),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("gaps", [False, True])
def test_column_types(table, convert, gaps):
    data = convert(table)
    if gaps:
        data = data.reindex([*range(100), -1, *range(100, 240), -2])
    before = data.copy()
    result, clean = fit(data), fit(table)
    assert_allclose(np.sort(result.params), np.sort(clean.params), rtol=1e-7)
    assert_allclose(result.predict(data).dropna(), clean.fittedvalues, rtol=1e-7)
    columns = ["x1", "year", "union"]
    plain = PenalizedNLS(data.y, data[columns], missing="drop").fit(None)
    assert_allclose(plain.params, np.linalg.lstsq(table[columns], table.y, rcond=None)[0])
    assert_frame_equal(data, before)


def test_integers_do_not_overflow(table):
    data = table.assign(big=(table.year + 1) * 10**9)
    assert_allclose(
        fit(data, "y ~ I(big**3)").tvalues, fit(data, "y ~ I((year + 1.0)**3)").tvalues, 1e-6
    )


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hourly pay", "`hourly pay`"),
        ("hourly pay", "Q('hourly pay')"),
        ("a ~ {b}", "`a ~ {b}`"),
        ("it's", "`it's`"),
        ("âge", "âge"),
        ("a\u0302ge", "âge"),
        ("µ", "µ"),
        *(
            (name, name)
            for name in ["class", "yield", "lambda", "C", "I", "E", "N", "exp", "center"]
        ),
    ],
)
def test_column_names(table, name, written):
    data = table.rename(columns={"x1": name})
    expected = fit(table, "y ~ x1 + C(region) + I(year**2)").fittedvalues
    assert_allclose(fit(data, f"y ~ {written} + C(region) + I(year**2)").predict(data), expected)
    formula = f"y ~ exp(b*{written} + {{xb: C(region) + I(year**2)}})"
    result = PenalizedModalNLS.from_formula(formula, data, start={"b": 0}).fit(None)
    assert_allclose(result.predict(data), expected, rtol=1e-5)


def test_duplicated_and_unsorted_indexes(table):
    data = table.set_axis(generator(0).integers(0, 30, len(table)))
    data.iloc[5, 1] = np.nan
    result, clean = fit(data), fit(table.drop(index=5))
    assert_allclose(result.params, clean.params)
    assert result.resid.index.equals(data.index.delete(5))
    assert_allclose(result.predict(data), np.insert(clean.fittedvalues.to_numpy(), 5, np.nan))


def test_lists_and_column_vectors(small):
    x, y = small.x.to_numpy(), small.y.to_numpy()
    for endog, exog in [(list(y), list(x)), (y[:, None], x[:, None]), (tuple(y), [[v] for v in x])]:
        result = PenalizedNLS(endog, exog).fit(None)
        assert isinstance(result.params, np.ndarray)
        assert_allclose(result.params, x @ y / (x @ x))


def test_masked_values_are_missing(small):
    y = np.ma.masked_greater(small.y.to_numpy(), 6)
    assert PenalizedNLS(y, small.x.to_numpy(), missing="drop").fit().nobs == 5


def test_csv_forms(table):
    text, expected = table.to_csv(index=False), fit(table).params
    european = table.to_csv(index=False, sep=";", decimal=",")
    for same, options in [
        (text.replace("\n", "\r\n"), {}),
        (text.replace("\n", "\n,,,,\n", 20), {}),
        (text.replace("\n", "\n\n"), {"skip_blank_lines": False}),
        (european, {"sep": ";", "decimal": ","}),
    ]:
        assert_allclose(fit(pd.read_csv(io.StringIO(same), **options)).params, expected)
    for other, options, message in [
        (european, {"sep": ";"}, r"'(x1|y)' is not numeric: row 0 holds the text '-?\d,\d+'"),
        (european, {"usecols": [0]}, "Unknown name 'x1'.*y;x1;year"),
        ("Survey,,,,\n" + text, {}, "Unknown name 'x1'.*'Survey'"),
        (text + "Total,,,,\n" + text, {}, "is not numeric: row 241"),
        (text.replace("west", "west ", 1), {}, "'region'.*'west '"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(pd.read_csv(io.StringIO(other), **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, X: (y.where(y.index != 4), X), "'y' is missing.*row 4"),
        (lambda y, X: (y, X.assign(x1=X.x1.where(X.index != 9))), "'x1' is missing.*row 9"),
        (
            lambda y, X: (y, X.assign(x1=X.x1.where(X.index != 9, np.inf))),
            "'x1' is not finite in row 9",
        ),
        (lambda y, X: (y[1:], X), "239 rows.*240"),
        (lambda y, X: (y[::-1], X), "indexes of endog and exog differ"),
        (lambda y, X: (y, X.assign(day=pd.Timestamp(2020, 1, 1))), "'day' is not numeric"),
        (lambda y, X: (y, X.set_axis(["a", "a"], axis=1)), "named 'a'"),
        (lambda y, X: (X, X), "endog must have one column"),
        (lambda y, X: (y[:2], X[:2]), "Too few rows: 2"),
    ],
)
def test_bad_arrays_are_named(table, change, message):
    with pytest.raises(ValueError, match=message):
        PenalizedModalNLS(*change(table.y, table[["x1", "year"]])).fit()


def test_weights_align_by_index_and_drop_with_their_rows(survey):
    data = survey.assign(
        x1=survey.x1.where(survey.index != 3), w=survey.w.where(survey.index != 8, 0)
    )
    expected = PenalizedNLS.from_formula("y ~ x1", data.drop(index=[3, 8]), weights="w").fit()
    for weights in ("w", data.w[::-1], data.w.to_numpy()):
        assert_allclose(
            PenalizedNLS.from_formula("y ~ x1", data, weights=weights).fit().bse, expected.bse
        )
    with pytest.raises(ValueError, match="row 0 has -"):
        PenalizedNLS.from_formula("y ~ x1", data, weights=-data.w)


def test_predict_matches_columns_by_name(survey):
    result = PenalizedNLS(survey.y, survey[["x1", "x2"]]).fit(None)
    assert_allclose(result.predict(survey[["region", "x2", "x1"]]), result.fittedvalues)
    assert_allclose(result.predict({"x2": 1, "x1": 0}), result.params["x2"])
    assert_allclose(result.predict([1, 0]), result.params["x1"])
    with pytest.raises(ValueError, match="lacks the column 'x2'"):
        result.predict(survey[["x1", "z1"]])


def test_unknown_keywords_and_values(small):
    with pytest.raises(TypeError, match="wieghts"):
        PenalizedNLS.from_formula("y ~ x", small, wieghts="x")
    model = PenalizedModalNLS(small.y, small.x)
    with pytest.raises(TypeError, match="bandwith"):
        model.fit(bandwith=1)
    for name, value in [("penalty", "scat"), ("cov_type", "HC4"), ("alpha", -1), ("bandwidth", 0)]:
        with pytest.raises(ValueError, match=name):
            model.fit(**{name: value})
