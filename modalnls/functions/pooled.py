"""A curve whose groups share their parameters, which is far easier to search."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices
from modalnls.functions.base import MeanFunction, Parameter
from modalnls.functions.expression import Expression


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(MeanFunction):
    """`full`, whose parameters at `free` each take the value at its place in `places`.

    Its other parameters stay as they are in `held`.
    """

    full: MeanFunction
    held: Floats
    free: Indices
    places: Indices

    @classmethod
    def of(cls, g: MeanFunction, width: int, held: Floats, free: Indices) -> "Pooled | None":
        """Give the levels of each `Vm[state]` one place; None if g has no such parameters."""
        if g.name != Expression.name:
            return None
        every = g.parameters([""] * width)
        keys = [every[j].name.partition("[")[0] if every[j].structural else j for j in free]
        places, distinct = pd.factorize(np.array(keys, dtype=object))
        return cls(g, held, free, places) if len(distinct) < len(free) else None

    @property
    def firsts(self) -> Indices:
        """For each place, the first of the full function's parameters that has it."""
        return self.free[np.unique(self.places, return_index=True)[1]]

    def embed(self, beta: Floats) -> Floats:
        """Return the full function's parameters."""
        every = self.held.copy()
        every[self.free] = beta[self.places]
        return every

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return [Parameter(str(j)) for j in self.firsts]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.full.value(X, self.embed(beta))

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value, jacobian = self.full.linearize(X, self.embed(beta), self.free)
        return value, jacobian @ (self.places[:, None] == free)
