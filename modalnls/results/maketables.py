"""A fit as one column of a maketables `ETable`, in that package's plug-in format.

maketables takes anything with `params` and `bse` for a statsmodels result, before it looks for a
plug-in. It does first unpack whatever has `to_list`, so a fit hands over this view there.
"""

from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from modalnls.results.render import escape_latex

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted


class _Dropped(float):
    """A zero that reads "dropped" in any number format."""

    def __format__(self, spec: str) -> str:
        return "dropped"

    def __round__(self, digits: Any = None) -> Any:
        return self


class _Separated(_Dropped):
    """A parameter at infinity, whose value is no estimate."""

    def __format__(self, spec: str) -> str:
        return "separated"


class _Widened(float):
    """A standard error that carries a dagger in any number format."""

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) + "†"


def marked_values(results: "Fitted") -> pd.Series:
    """Return the estimates, with a word in place of each that is dropped or at infinity."""
    rows = zip(np.asarray(results.params), results.reported.selected, results.infinite, strict=True)
    values = [_Separated() if lost else b if kept else _Dropped() for b, kept, lost in rows]
    return pd.Series(values, results.names, dtype=object)


def marked_errors(results: "Fitted") -> pd.Series:
    """Return the standard errors, with a mark on those that allow for selection."""
    pairs = zip(results.reported.errors, results.reported.widened, strict=True)
    errors = [_Widened(error) if widened else error for error, widened in pairs]
    return pd.Series(errors, results.names, dtype=object)


class Column:
    """The coefficients, absorbed effects and statistics of a fit."""

    def __init__(self, results: "Fitted") -> None:
        factors = results.record.data.absorbed
        self.__maketables_coef_table__ = _coefficients(results)
        self.__maketables_depvar__ = results.record.data.response
        self.__maketables_fixef_string__ = factors and "+".join(factors.levels)
        self._statistics = _statistics(results)
        self.__maketables_default_stat_keys__ = list(self._statistics)

    def __maketables_stat__(self, key: str) -> Any:
        return self._statistics.get(key)


def latex_table(table: Any, **options: Any) -> str:
    """Return a maketables table as LaTeX in which every name and label is plain text.

    Its own ``make(type="tex")``, which takes the `options`, passes them on as LaTeX, so that
    ``l_wage`` does not compile.
    """
    plain = copy(table)
    cells = table.df.astype(str).apply(lambda column: column.map(escape_latex))
    plain.df = cells.rename(index=escape_latex, columns=escape_latex)
    plain.notes = escape_latex(table.notes)
    return str(plain.make(type="tex", **options))


def _coefficients(results: "Fitted") -> pd.DataFrame:
    columns = {"b": marked_values(results).to_numpy(), "se": marked_errors(results).to_numpy()}
    columns |= {"t": results.tvalues, "p": results.pvalues}
    for level in (95, 90):
        columns[f"ci{level}l"], columns[f"ci{level}u"] = results.conf_int(1 - level / 100).T
    return pd.DataFrame(columns, pd.Index(results.names, name="Coefficient"))


def _statistics(results: "Fitted") -> dict[str, Any]:
    """Only a table's first model may label the statistics, so our own keys are their labels."""
    facts = dict(results.report.left + results.report.right)
    warned = dict.fromkeys(type(finding).__name__ for finding in results.findings)
    found = {
        "Estimator": results.label,
        "N": results.nobs,
        "se_type": results.cov_type,
        "n_clusters": facts.get("No. Clusters:"),
        "fstat_1st": facts.get("First-stage F:"),
        "Share of outliers": f"{results.outlier_share:.3f}",
        "Robust R²": f"{results.rsquared_robust:.3f}",
        "† Widened for selection": "yes" if results.reported.widened.any() else None,
        "Warnings": ", ".join(name.removesuffix("Warning") for name in warned) or None,
    }
    return {key: value for key, value in found.items() if value is not None}
