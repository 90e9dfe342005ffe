"""Marginal effects by variable, through whatever transforms and interactions use it."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.rows import representative
from modalnls.data.columns import as_numbers, holds_times
from modalnls.data.dataset import Encoder
from modalnls.exceptions import unknown
from modalnls.functions.base import MeanFunction, Restricted, Shifted
from modalnls.functions.catalogue import BUILT_INS
from modalnls.functions.expression import Expression
from modalnls.functions.splines import VaryingCoefficients
from modalnls.postfit.margins import differences
from modalnls.postfit.margins.differences import MAX_STEPS
from modalnls.postfit.margins.moves import Placed, Response
from modalnls.postfit.record import Record

# Arithmetic and these functions cannot jump, which spares the usual terms a search for steps.
_CONTINUOUS = re.compile(
    r"(C\(\w+\)|(np\.)?(I|offset|center|standardize|exp|expit|log|log1p|log2|log10|sqrt|power)\("
    r"|[^\W\d]\w*\b(?!\s*[.(])|[\d\s.,:+*()-]|/(?!/))*"
)
# The number of rows along which steps are looked for.
_PROBES = 8


def _is_continuous(g: MeanFunction) -> bool:
    if g.split():
        return True
    if isinstance(g, Restricted | Shifted):
        return _is_continuous(g.full if isinstance(g, Restricted) else g.inner)
    if isinstance(g, Expression):
        return bool(_CONTINUOUS.fullmatch(g.program.source))
    return isinstance(g, VaryingCoefficients) or type(g) is type(BUILT_INS.get(g.name))


class Effects:
    """Moves one variable at a time. Each effect is a vector: its value, then its gradient.

    Attributes
    ----------
    notes : list of str
        How steps were treated; complete once `compute` has run.
    """

    def __init__(self, record: Record, used: Mask, method: str) -> None:
        self.record, data = record, record.data
        self.data = data
        self.g, self.beta, self.method = record.fit.problem.g, record.fit.beta, method
        self.notes: list[str] = []
        table = data.variables[used].reset_index(drop=True)
        self.factors = data.encoder.factors(table)
        self.numbers = {
            str(name): as_numbers(column)
            for name, column in table.items()
            if name not in self.factors and not holds_times(column)
        }
        self._terms = list(data.columns)
        for term in data.terms:
            for j in term.positions:
                self._terms[j] = (*term.aliases, term.name)[0]
        self._parts: dict[str, tuple[Encoder | None, list[int]]] = {}
        for name in table:
            encoder, places = data.encoder.part(name)
            # A variable that only appears as itself is moved within X, without the encoder.
            own = name in self.numbers and {self._terms[j] for j in places} == {name}
            self._parts[name] = None if own else encoder, places
        self._own = {name for name, (encoder, _) in self._parts.items() if encoder is None}
        rows = record.fit.problem.rows
        self.counts = None if rows.counts is None else rows.counts[used]
        self.observed = Placed(table, self._parts, rows.X[used], self.counts)
        self._idle = self._dropped_variables()

    def _dropped_variables(self) -> set[str]:
        """Name the smooth variables that selection dropped, if the fit indeed ignores them."""
        if isinstance(self.g, VaryingCoefficients):
            return set()
        parameters = self.g.parameters(self.data.columns)
        used = {parameters[j].column for j in self.record.fit.selected}
        unused = {p.column for p in parameters} - used
        names = {name for name in self.numbers if unused.issuperset(self._parts[name][1])}
        names = {name for name in names if not self._has_steps(name)}
        X, places = self.observed.X, [j for name in names for j in self._parts[name][1]]
        moved = X.copy()
        moved[:, places] = np.roll(X[:, places], 1, axis=0)
        same = np.array_equal(self.g.value(X, self.beta), self.g.value(moved, self.beta))
        return names if same else set()

    def compute(self, at: str, fixed: Mapping[str, Any], dummy: bool) -> dict[str, Floats]:
        """Return the effects by name, at a place in `PLACES` and with some variables held."""
        table = self.observed.table
        stepped = {name for name in table if name not in self.factors and self._is_stepped(name)}
        self._place(at, fixed, stepped)
        effects: dict[str, Floats] = {}
        for name in table:
            if self._is_absorbed(name):
                self.notes.append(f"{name} is left out: the absorbed effects hold its own.")
                continue
            if set(self.data.offsets).issuperset(self._parts[name][1]):
                continue
            try:
                effects.update(self._effects_of(name, name in stepped, name in fixed, dummy))
            except ValueError as error:
                raise ValueError(f"Cannot give the effect of {name!r}. {error}") from error
        return effects

    def _is_absorbed(self, name: str) -> bool:
        return not set(self.data.absorbed_columns).isdisjoint(self._parts[name][1])

    def _middle(self, at: str, values: Floats) -> Any:
        if at == "mean":
            return np.average(values, weights=self.counts)
        return np.median(representative(values, self.counts))

    def _place(self, at: str, fixed: Mapping[str, Any], stepped: set[str]) -> None:
        table, own = self.observed.table, self._own
        held = {
            name: self._middle(at, values)
            for name, values in self.numbers.items()
            if at != "overall" and (name in own or name not in stepped)
        }
        for name, value in fixed.items():
            if name not in table:
                raise ValueError(unknown("variable in atexog:", name, table.columns))
            if np.ndim(value) or pd.isna(value):
                raise ValueError(f"atexog[{name!r}] must be one value, not {value!r}.")
            held[name] = value
        self.placed = self.observed
        if held or at != "overall":
            one_row = at != "overall" and len(held) == table.shape[1]
            table = pd.DataFrame({**table, **held}, table.index[: 1 if one_row else None])
            try:
                self.placed = self.observed.at(self.data, table, at != "overall")
            except ValueError as error:
                place = dict(fixed) or f"the {at}s"
                raise ValueError(f"The model cannot be evaluated at {place}. {error}") from error
        self.response = Response.of(self.record, self.placed, self.method.startswith("ey"))

    def _effects_of(self, name: str, stepped: bool, held: bool, dummy: bool) -> dict[str, Floats]:
        if name in self.factors:
            levels = self.factors[name]
            return self._changes(name, levels, [f"{name}[T.{level}]" for level in levels[1:]])
        if dummy and name in self.numbers and set(np.unique(self.numbers[name])) == {0, 1}:
            return self._changes(name, [0, 1], [name])
        if not set(self.data.infinite).isdisjoint(
            self.data.columns[j] for j in self._parts[name][1]
        ):
            self.notes.append(f"{name} is left out: under separation its slope has no estimate.")
            return {}
        values = self.numbers[name] if name in self.numbers else self.observed.table[name]
        if values.min() == values.max():
            return {}
        if name in self._idle:
            return {name: np.zeros(self.response.size)}
        return self._ranges(name, held) if stepped else self._slope_and_steps(name, held)

    def _fit_and_columns(self, name: str, rows: Indices, values: Any) -> Floats:
        """The observed rows' fit, and the variable's own columns, in which a step stands out."""
        columns = self.observed.columns(name, rows, values)
        fitted = self.g.value(self.observed.moved(name, rows, columns), self.beta)
        return np.column_stack([fitted, columns] if name in self.numbers else [fitted])

    def _changes(self, name: str, values: Any, labels: list[str]) -> dict[str, Floats]:
        """The average change from the first value to each of the others."""
        means = self.response.means(name, values)
        return dict(zip(labels, means[1:] - means[0], strict=True))

    def _has_steps(self, name: str) -> bool:
        """Say whether any term that uses the variable could jump."""
        terms = {self._terms[j] for j in self._parts[name][1]} - {name}
        return not all(map(_CONTINUOUS.fullmatch, terms))

    def _may_jump(self, name: str) -> bool:
        return self._has_steps(name) or not _is_continuous(self.g)

    def _is_stepped(self, name: str) -> bool:
        """Say whether the variable has no slope anywhere."""
        if name not in self.numbers:
            return True
        if name in self._idle or not self._may_jump(name) or np.ptp(self.numbers[name]) == 0:
            return False
        try:
            return differences.is_flat(partial(self._fit_and_columns, name), self.numbers[name])
        except ValueError:
            # A look-up such as codes[k] has no value between the observed ones.
            return True

    def _ranges(self, name: str, held: bool) -> dict[str, Floats]:
        """Treat the ranges of a variable that enters only through steps as a factor's levels."""
        codes, distinct = pd.factorize(self.observed.table[name], sort=True)
        fitted = self.g.value(self.observed.X, self.beta)
        along = partial(self._fit_and_columns, name)
        labels = differences.classes(along, distinct.array, codes, fitted)
        if labels is None:
            # A date with so many steps is a trend, and must not stand in the others' way.
            return self._irregular_steps(name, held or name not in self.numbers)
        members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        if len(members) == 1:
            return {name: np.zeros(self.response.size)}
        base, *ranges = (_describe(distinct, positions) for positions in members)
        self.notes.append(f"{name} enters through steps; the reference is [{base}].")
        values = [distinct[positions[0]] for positions in members]
        return self._changes(name, values, [f"{name}[T.{text}]" for text in ranges])

    def _irregular_steps(self, name: str, leave_out: bool) -> dict[str, Floats]:
        reason = f"has over {MAX_STEPS} steps, or steps whose place differs from row to row"
        if not leave_out:
            raise ValueError(f"It {reason}. Hold it fixed with atexog to get the other effects.")
        self.notes.append(f"{name} is left out: it {reason}.")
        return {}

    def _jumps(self, name: str) -> Floats:
        if not self._may_jump(name):
            return np.zeros((0, 2))
        # Where a column is at an extreme, whatever multiplies a step in it is not zero.
        X = self.observed.X
        X = np.hstack([X[:, self._parts[name][1]], X[:, :_PROBES]])
        extremes = pd.unique(np.column_stack([X.argmax(axis=0), X.argmin(axis=0)]).ravel())
        # Unless g itself can jump, the fit would only blur the columns' steps with its slope.
        first = int(_is_continuous(self.g))
        try:
            return differences.jumps(
                lambda rows, values: self._fit_and_columns(name, rows, values)[:, first:],
                extremes[:_PROBES],
                self.numbers[name],
            )
        except ValueError:
            self.notes.append(
                f"Any steps in {name} are left out: not every row can take every value."
            )
            return np.zeros((0, 2))

    def _slope_and_steps(self, name: str, held: bool) -> dict[str, Floats]:
        observed, gaps, response = self.numbers[name], self._jumps(name), self.response
        along, rows, steps = partial(response.along, name), response.rows, {}
        for low, high in gaps:
            below, above = (along(rows, np.full(len(rows), end)) for end in (low, high))
            rise = above - below
            # A row without the step still rises a little, by its slope.
            moved = np.abs(rise[:, 0]) > 1e-9 * (np.abs(below[:, 0]) + np.ptp(response.fitted))
            if len(gaps) > MAX_STEPS or moved.sum() == 1 < len(moved):
                return self._irregular_steps(name, held)
            place = 0.0 if abs(high) < 1e-10 * np.ptp(observed) else float(f"{high:.9g}")
            side = "above" if low == place else "at"
            steps[f"{name}[step {side} {place:.9g}]"] = response.mean(name, rise * moved[:, None])
        values = as_numbers(self.placed.table[name])[rows]
        slopes, steep = response.slopes(name, values, observed, gaps)
        if self.method.endswith("ex"):
            slopes, steep = slopes * values[:, None], steep[values[steep] != 0]
        if len(steep):
            raise ValueError(
                f"The slope is infinite at {name} = {values[steep[0]]:g}. Use atexog to take it "
                "at another value."
            )
        if steps:
            self.notes.append(f"The effect of {name} is its slope between steps, which are listed.")
        return {name: response.mean(name, slopes), **steps}


def _describe(distinct: pd.Index, positions: Indices) -> str:
    """Name a set of the sorted values by its first unbroken run."""
    run = positions[positions - positions[0] == np.arange(len(positions))]
    ends = distinct[np.unique(run[[0, -1]])]
    texts = [f"{end:.7g}" for end in ends] if ends.dtype.kind == "f" else ends.astype(str)
    return " to ".join(texts) + ", ..." * (len(run) < len(positions))
