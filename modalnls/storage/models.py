"""How a file describes each family of models, and builds one again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modalnls.data.formula.syntax import prepare
from modalnls.functions.absorbed import Absorbed
from modalnls.functions.base import MeanFunction, Parameter, Restricted
from modalnls.functions.catalogue import BUILT_INS
from modalnls.functions.expression import Expression
from modalnls.functions.user import UserFunction
from modalnls.models.formula import read_right_side
from modalnls.models.least_squares import PenalizedNLS
from modalnls.models.modal import PenalizedModalNLS
from modalnls.models.quantiles import PenalizedCQR
from modalnls.models.single_index import PenalizedSIVC


class Parametric:
    """A model whose mean function is given. `record` is what `describe` returned for it."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record

    @staticmethod
    def describe(model: Any) -> dict[str, Any]:
        """Return the constructor's arguments in the file's words."""
        names, g = model.layout.names, model.g.inner if isinstance(model.g, Absorbed) else model.g
        g = g.full if isinstance(g, Restricted) else g
        bounded = np.flatnonzero(model.bounded & ~model.layout.mask(model.fixed, "fixed"))
        built_in = g.name in BUILT_INS and type(BUILT_INS[g.name]) is type(g)
        return {
            "g": g.name if built_in else "formula" if type(g) is Expression else None,
            "names": names,
            "start": model.hint if model.has_start else None,
            "columns": [parameter.column for parameter in model.parameters],
            "bounds": [[names[j], model.limits[0][j], model.limits[1][j]] for j in bounded],
            "origin": model.origin,
            "fixed": list(model.fixed.items()),
            "penalized": [names[j] for j in np.flatnonzero(model.terms.owner >= 0)],
            "focus": [names[j] for j in model.terms.focus],
        }

    def names(self) -> list[str]:
        """Return the reported parameters' names."""
        return list(self.record["names"])

    def keywords(self, g: Any, jac: Any, formula: bool) -> dict[str, Any]:
        """Return the keywords of the constructor, or of `from_formula`."""
        record, start = self.record, self.record["start"]
        if record["g"] is None and g is None:
            raise ValueError(
                "This fit's mean function was your own. Pass it again: load(path, g=...)."
            )
        if record["g"] is None and not isinstance(g, MeanFunction):
            listed = list(map(Parameter, record["names"], record["columns"]))
            g, jac = UserFunction(g, jac, listed), None
        return {
            "g": g if record["g"] is None else BUILT_INS.get(record["g"]),
            "jac": jac,
            "start": None if start is None else dict(zip(record["names"], start, strict=True)),
            "fixed": dict(record["fixed"]),
            "bounds": {name: limits for name, *limits in record["bounds"]},
            "penalized": record["penalized"],
            "focus": record["focus"],
        }

    def tables(self, exog: Any) -> list[Any]:
        """Return the constructor's arguments after the response."""
        return [exog]

    def term_lists(self, right: str, g: Any, namespace: Mapping[str, Any]) -> list[str]:
        """Return each list of terms that `from_formula` will hand to patsy."""
        has_start = self.record["start"] is not None
        g, terms, blocks, brackets = read_right_side(right, g, has_start, namespace)
        return [*(blocks.values() if g is None else [terms]), *(brackets[:2] if brackets else ())]


class SingleIndex(Parametric):
    """The single-index model, which has two sets of columns."""

    @staticmethod
    def describe(model: Any) -> dict[str, Any]:
        names = {"index": model.index.names, "varying": model.varying.names}
        return {"index formula": model.index_formula, **names}

    def names(self) -> list[str]:
        return list(self.record["index"])

    def keywords(self, g: Any, jac: Any, formula: bool) -> dict[str, Any]:
        return {"index": self.record["index formula"]} if formula else {}

    def tables(self, exog: Any) -> list[Any]:
        return [exog[self.record["index"]], exog[self.record["varying"]]]

    def term_lists(self, right: str, g: Any, namespace: Mapping[str, Any]) -> list[str]:
        # An index that is a list holds only the names of columns.
        index = self.record["index formula"]
        return [right] if isinstance(index, list) else [right, prepare(index)]


#: The keys are the format.
MODELS: dict[str, tuple[Any, type[Parametric]]] = {
    "quantiles": (PenalizedCQR, Parametric),
    "single index": (PenalizedSIVC, SingleIndex),
    "modal": (PenalizedModalNLS, Parametric),
    "least squares": (PenalizedNLS, Parametric),
}
