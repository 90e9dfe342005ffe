"""What the names in a formula stand for: columns first, then the caller's variables."""

import ast
import builtins
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from modalnls._typing import Mask
from modalnls.data.columns import READERS, is_missing, read_like, used_part
from modalnls.data.formula.syntax import normalize, rename
from modalnls.data.formula.trust import untrusted_part
from modalnls.data.rows import UserRows, column_of, names_in
from modalnls.data.tables import as_pandas
from modalnls.exceptions import FormulaError, listing, unknown
from modalnls.functions.expression import FUNCTIONS

PROVIDED: dict[str, Any] = {
    **{name: operation.apply for name, operation in FUNCTIONS.items()},
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    "offset": patsy.builtins.I,
    "np": np,
    "numpy": np,
    "pi": np.pi,
}
#: A namespace with this key has its formula read as format 1 of the saved files defines it:
#: integers are floats, a sum of booleans is their "or", and a missing label is a level.
UNTYPED = "<untyped formula>"
_ALIAS = re.compile(r"_column_(number|label|any)_(\d+)_")


class Untrusted(dict[str, Any]):
    """The namespace of a formula that came from a file, and may not run arbitrary code."""


class Scope:
    """Gives each column that a formula uses a safe alias, and supplies the values by alias.

    Attributes
    ----------
    table : DataFrame
        The data, until `release`.
    sources : dict
        The columns in use, by name.
    outside : dict
        The caller's constants and functions that the formula uses.
    """

    def __init__(self, table: pd.DataFrame, namespace: Mapping[str, Any]) -> None:
        self.table, self._namespace = table, namespace
        self._labels = _labels(table)
        self._aliases: dict[str, tuple[str, str]] = {}
        self._dtypes: dict[str, Any] = {}
        self._order: dict[str, int] = {}
        self._literals: set[Any] = set()
        self.sources: dict[str, pd.Series] = {}
        self.outside: dict[str, Any] = {UNTYPED: True} if UNTYPED in namespace else {}

    def __getstate__(self) -> dict[str, Any]:
        outside = {
            name: _Import(value.__name__) if isinstance(value, ModuleType) else value
            for name, value in self.outside.items()
        }
        return {**vars(self), "outside": outside}

    @property
    def typed(self) -> bool:
        """Whether columns keep their types; see `UNTYPED`."""
        return UNTYPED not in self.outside

    def is_alias(self, name: str) -> bool:
        """Say whether this name in translated code stands for a column."""
        return name in self._aliases

    def __contains__(self, name: str) -> bool:
        return name in self._labels

    def alias(self, name: str, kind: str) -> str:
        """Register a column, to be read as a "number", a "label", or by "any" type it has."""
        if name not in self.sources:
            self.sources[name] = column_of(self.table, self._labels[name]).rename(name)
        alias = f"_column_{kind}_{self._order.setdefault(name, len(self._order))}_"
        self._aliases[alias] = name, kind
        return alias

    def translate(self, code: str, kind: str = "any") -> tuple[str, list[str]]:
        """Return Python code with aliases for its columns, and those columns' names."""
        found = []

        def substitute(name: str, quoted: bool, as_factor: bool) -> str | None:
            if name not in self and not self._adopt(name):
                if quoted:
                    raise self.unknown(name, code)
                return None
            found.append(name)
            return self.alias(name, "label" if as_factor else kind)

        translated = rename(code, substitute).strip()
        try:
            nodes = list(ast.walk(tree := ast.parse(translated, mode="eval")))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise FormulaError(f"Cannot read {code!r}.{self._quoting_hint(code)}") from None
        if any(isinstance(node, ast.BitXor) for node in nodes):
            raise FormulaError(f"'^' in {code!r} is not a power in Python. Write '**'.")
        guarded = isinstance(self._namespace, Untrusted)
        part = guarded and untrusted_part(tree, {*self._aliases, *PROVIDED, *self._namespace})
        if part:
            raise FormulaError(
                f"The saved formula uses {part!r} in {code!r}. Pass your own functions in "
                "namespace={...}, or trusted=True to let the file run any code."
            )
        self._literals |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        for name in {node.id for node in names} - local - set(self._aliases):
            self._resolve(name, code)
        return translated, found

    def _adopt(self, name: str) -> bool:
        """Take a caller's vector with one value a row as a column."""
        value = self._namespace.get(name)
        vector = as_pandas(value)
        if not isinstance(vector, np.ndarray | pd.Series) or vector.shape != (len(self.table),):
            return False
        self.sources[name] = UserRows.every(self.table.index, True).align(value, name).rename(name)
        self._labels[name] = name
        return True

    def _resolve(self, name: str, code: str) -> None:
        value = self._namespace.get(name)
        # A caller's `C`, `I` or math.log must not displace what formulas mean by them.
        own = name in PROVIDED and (
            value is PROVIDED[name]
            or name in patsy.builtins.__all__
            or not callable(value)
            or getattr(value, "__module__", None) == "math"
        )
        if name in self._namespace and not own:
            # Later edits of a list of bins, or of a dict of labels, must not reach the model.
            editable = isinstance(value, list | dict | set | np.ndarray | pd.Series)
            self.outside[name] = copy(value) if editable else value
        elif name not in PROVIDED and not (hasattr(builtins, name) and code.strip() != name):
            raise self.unknown(name, code)

    def unknown(self, name: str, code: str, others: tuple[str, ...] = ()) -> FormulaError:
        """The error for a name that is neither a column nor one of `others`."""
        message = unknown("name", name, [*self._labels, *others])
        return FormulaError(message + self._quoting_hint(code))

    def _quoting_hint(self, code: str) -> str:
        squeezed = code.replace(" ", "")
        for label in self._labels:
            if label.strip() and not label.isidentifier() and label.replace(" ", "") in squeezed:
                return f" Put the column's name in backticks: `{label}`."
        return ""

    def release(self) -> None:
        """Let go of the data and the caller's variables, once the design is fixed."""
        self.sources, self._namespace, self.table, self._labels = {}, {}, pd.DataFrame(), {}

    def gaps(self) -> dict[str, Mask]:
        """Mark each source column's missing values."""
        return {name: is_missing(column) for name, column in self.sources.items()}

    def complete_sources(self, used: Mask) -> dict[str, pd.Series]:
        """Return the used rows of each source column."""
        ordered = any(getattr(column.dtype, "ordered", False) for column in self.sources.values())
        listed = map(_items, self.outside.values() if ordered else ())
        named = self._literals | {item for items in listed for item in items if np.isscalar(item)}
        return {name: used_part(column, used, named) for name, column in self.sources.items()}

    def training_values(self, sources: dict[str, pd.Series], length: int) -> pd.DataFrame:
        """Return the columns by alias, and fix how each is read from now on."""
        values = {}
        for alias, (name, kind) in self._aliases.items():
            values[alias] = READERS[kind](sources[name])
            if values[alias].dtype.kind == "i" and not self.typed:
                values[alias] = values[alias].astype(float)
            self._dtypes[alias] = values[alias].dtype
        return _frame(values, length)

    def new_values(self, table: pd.DataFrame, names: list[str]) -> tuple[pd.DataFrame, Mask]:
        """Return the complete rows of the columns `names` by alias, and which rows those are."""
        labels = _labels(table)
        if absent := [name for name in names if name not in labels]:
            raise ValueError(f"The new data lacks the column {listing(map(repr, absent))}.")
        columns = {name: column_of(table, labels[name]) for name in names}
        used = np.ones(len(table), dtype=bool)
        for column in columns.values():
            used &= ~is_missing(column)
        values = {
            alias: read_like(columns[name][used], self._dtypes[alias])
            for alias, (name, _) in self._aliases.items()
            if name in columns and used.any()
        }
        return _frame(values, int(used.sum())), used

    def is_factor(self, name: str) -> bool:
        """Say whether the formula reads this column as labels anywhere."""
        dtypes = (self._dtypes[a] for a, (source, _) in self._aliases.items() if source == name)
        return any(d.kind in "bO" and not isinstance(d, pd.PeriodDtype) for d in dtypes)

    @contextmanager
    def evaluating(self, term: str | None = None) -> Iterator[None]:
        """Report any failure of the user's terms as a FormulaError in the user's names."""
        try:
            with np.errstate(all="ignore"):
                yield
        except FormulaError:
            raise
        except Exception as error:
            message = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
            names = list(self._order)
            message = _ALIAS.sub(lambda match: names[int(match[2])], str(message))
            origin = getattr(error, "origin", None)
            place = f"\n{origin.caretize(indent=4)}" if isinstance(origin, patsy.Origin) else ""
            what = "the formula" if term is None else repr(term)
            raise FormulaError(f"Cannot evaluate {what}: {message}{place}") from error


class _Import:
    """Stands for a module, which cannot be pickled, and is unpickled as that module."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return import_module, (self.name,)


def _items(constant: Any) -> Any:
    """Return what a formula can look up in a constant, or else the constant alone."""
    if isinstance(constant, np.ndarray | pd.Series):
        return np.ravel(constant).tolist()
    if isinstance(constant, dict):
        return constant.values()
    return constant if isinstance(constant, list | tuple) else [constant]


def _labels(table: pd.DataFrame) -> dict[str, Any]:
    return {normalize(str(label)): label for label in names_in(table)}


def _frame(values: dict[str, Any], length: int) -> pd.DataFrame:
    # An explicit dtype keeps pandas from turning text into a string type that patsy cannot read.
    series = {alias: pd.Series(v, dtype=v.dtype, copy=False) for alias, v in values.items()}
    return pd.DataFrame(series, index=pd.RangeIndex(length), copy=False)
