"""One factor of a formula, such as `x`, `C(f)` or `log(x / n)`, and its value on a table."""

import ast
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
from patsy.categorical import guess_categorical

from modalnls._typing import Mask
from modalnls.data.formula import operations, rowwise
from modalnls.data.formula.scope import PROVIDED, Scope
from modalnls.data.formula.syntax import as_call
from modalnls.exceptions import FormulaError

# A NaN from these means that the table has no entry. Any other NaN is a failed calculation.
_LOOKUPS = ("map", "cut")
_BY_ROW = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword, ast.Constant),
    *(ast.List, ast.Tuple, ast.Load, ast.operator, ast.unaryop, ast.cmpop),
)
# New rows are checked too, but more coarsely, since margins compute them many times.
_PARTS_IN_FITTING, _PARTS_IN_PREDICTING = 16, 2
_OBJECT = np.dtype(object)


class Value(NamedTuple):
    """A factor on some rows.

    Attributes
    ----------
    result
        What the code returned, which tells patsy the levels and their contrast.
    cells : ndarray or Categorical
        The numbers as floats, or the labels.
    gaps : ndarray of bool
        The rows that have no value.
    """

    result: Any
    cells: Any
    gaps: Mask


class Factor:
    """Python code on the scope's columns, with what its transforms learnt from the training rows.

    Attributes
    ----------
    label : str
        The user's text.
    variables : list of str
        The source columns that it uses.
    categorical : bool
        Whether it gives labels; set by `learn`.
    """

    def __init__(self, label: str, scope: Scope, kind: str = "any") -> None:
        self.label, self._scope = label, scope
        self.code, self.variables = scope.translate(label, kind)
        nodes = list(ast.walk(ast.parse(self.code, mode="eval")))
        names = dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name))
        self._aliases = [name for name in names if scope.is_alias(name)]
        self._by_row = all(map(self._acts_by_row, nodes))
        self._memory: dict[int, dict[str, Any]] = {}
        self._uses_other_rows = False

    @property
    def is_offset(self) -> bool:
        """Whether it is `offset(...)`, with the formulas' own function of that name."""
        call = as_call(self.code)
        return bool(call and call[0] == "offset" and "offset" not in self._scope.outside)

    def _acts_by_row(self, node: ast.AST) -> bool:
        """Say whether this piece of code is known to keep the rows apart."""
        match node:
            case ast.Name(name) if name in self._scope.outside:
                return np.isscalar(self._scope.outside[name])
            case ast.Name(name):
                return name in PROVIDED or name in self._aliases
            case ast.Attribute(ast.Name("np" | "numpy"), name):
                function = vars(np).get(name)
                return isinstance(function, np.ufunc) and function.signature is None
        return isinstance(node, _BY_ROW) and not isinstance(node, ast.MatMult)

    def learn(self, values: pd.DataFrame) -> Value:
        """Fix the transforms from these rows, and return their value."""
        self._memory = {}
        return self._evaluate(values, learning=True)

    def examine(self, values: pd.DataFrame, value: Value) -> None:
        """Find out, on the training rows, whether unknown code lets one row affect another."""
        if self._by_row or self._uses_other_rows:
            return
        with np.errstate(all="ignore"):
            changes = self._changes_in_parts(values, value, _PARTS_IN_FITTING)
            own = values[self._aliases]
            self._uses_other_rows = changes or rowwise.reacts_to_far_rows(self._cells, own)

    def new_value(self, values: pd.DataFrame) -> Value:
        """Return the value on other rows than the training data."""
        if not self._uses_other_rows:
            value = self._evaluate(values)
            if self._by_row or not self._changes_in_parts(values, value, _PARTS_IN_PREDICTING):
                return value
        raise FormulaError(
            f"{self.label!r} depends on the other rows of the table, so it cannot be computed "
            "for new values. Use center(), standardize() or fixed numbers, or make it a column."
        )

    def _changes_in_parts(self, values: pd.DataFrame, value: Value, parts: int) -> bool:
        return rowwise.changes_in_parts(self._cells, values[self._aliases], value.cells, parts)

    def _cells(self, values: pd.DataFrame) -> Any:
        return self._evaluate(values).cells

    def _evaluate(self, values: pd.DataFrame, learning: bool = False) -> Value:
        scope, unlisted = self._scope, np.zeros(len(values), dtype=bool)
        # Unknown code may write into its arguments.
        columns = {a: values[a].copy(deep=not self._by_row) for a in self._aliases}
        hooks = {
            "_call_": partial(self._call, learning, unlisted),
            "_operate_": operations.operate if scope.typed else _plain_operation,
        }
        with scope.evaluating(self.label):
            names = {**PROVIDED, **scope.outside, **columns, **hooks}
            result = eval(operations.compiled(self.code), names)
            if self.code in columns and isinstance(result.dtype, pd.CategoricalDtype):
                result = result.cat.remove_unused_categories()
            cells = self._read(result, values.index, learning)
        gaps = pd.isna(cells).reshape(len(cells), -1).any(axis=1)
        return Value(result, cells, gaps & scope.typed if self.categorical else gaps & unlisted)

    def _read(self, result: Any, index: pd.Index, learning: bool) -> Any:
        data = result.data if hasattr(result, "contrast") else result  # What C(...) holds.
        data = np.atleast_1d(data) if len(index) == 1 and np.ndim(data) == 0 else data
        moved = isinstance(data, pd.Series | pd.DataFrame) and not data.index.equals(index)
        if moved or np.shape(data)[:1] != (len(index),):
            raise FormulaError(f"The term {self.label!r} does not give one value for each row.")
        if learning:
            dtype = getattr(result, "dtype", _OBJECT)
            if dtype.kind in "Mm" or isinstance(dtype, pd.PeriodDtype):
                raise FormulaError(
                    f"{self.label!r} is not numeric: it holds dates or times. Take a part, such "
                    f"as .dt.year or .dt.days, or write C({self.label}) if they are labels."
                )
            if dtype.kind == "c":
                raise FormulaError(f"The term {self.label!r} gives complex numbers.")
            self.categorical = bool(guess_categorical(result))
        if not self.categorical:
            return np.asarray(data, dtype=float)
        if np.ndim(data) > 1:
            raise FormulaError(f"The term {self.label!r} gives more than one label for each row.")
        if isinstance(getattr(data, "dtype", None), pd.CategoricalDtype):
            return pd.Categorical(data)
        plain = isinstance(data, np.ndarray | pd.Series)
        codes, labels = pd.factorize(data if plain else np.fromiter(data, _OBJECT))
        return pd.Categorical.from_codes(codes, pd.Index(labels, _OBJECT, tupleize_cols=False))

    def _call(
        self, learning: bool, unlisted: Mask, site: int, method: Any, /, *given: Any, **options: Any
    ) -> Any:
        """Make one call of the code; `given` starts with the function, or the method's owner."""
        function = getattr(given[0], method) if method else given[0]
        if hasattr(function, "__patsy_stateful_transform__"):
            return self._transform(learning, site, function, given[1:], options)

        def call(first: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return (getattr(first, method) if method else first)(*arguments, **keywords)

        if self._scope.typed and function not in (patsy.builtins.C, patsy.builtins.I):
            result = operations.without_overflow(call, *given, **options)
        else:
            result = call(*given, **options)
        name = method or getattr(function, "__name__", "")
        if np.isscalar(result):
            # A column went in and one number came out: a mean, an extreme or the like.
            summary = any(isinstance(v, pd.Series) and len(v) == len(unlisted) for v in given)
            if learning and summary and function is not len:
                self._uses_other_rows = True
        elif name in _LOOKUPS and np.shape(result) == unlisted.shape:
            unlisted |= np.asarray(pd.isna(result))
        return result

    def _transform(self, learning: bool, site: int, function: Any, given: Any, options: Any) -> Any:
        """Apply a stateful transform. Its attributes are kept, since patsy's do not pickle."""
        transform = function.__patsy_stateful_transform__()
        arguments = list(map(operations.as_float, given))
        if learning:
            operations.check_spline(self.label, function, arguments, options)
            transform.memorize_chunk(*arguments, **options)
            transform.memorize_finish()
            self._memory[site] = vars(transform)
        else:
            vars(transform).update(self._memory[site])
        return transform.transform(*arguments, **options)


def _plain_operation(name: str, *operands: Any) -> Any:
    return operations.OPERATORS[name](*operands)
