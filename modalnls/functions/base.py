"""The interface between a mean function and the solver."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices


class Parameter(NamedTuple):
    """A parameter's name, and the column of X that it multiplies, if any."""

    name: str
    column: int | None = None


class MeanFunction(ABC):
    """A mean function g(X, beta), in which each row's value depends on that row alone.

    A subclass gives `parameters`, `value` and `linearize`, and `guesses` if it can start itself.
    """

    name: str = "g"
    #: Whether the solver may end far from the best fit when it starts from a poor guess.
    has_local_optima: bool = True
    #: Whether a formula's design matrix should include patsy's intercept column.
    takes_intercept: bool = True
    positive_inputs: bool = False
    #: Whether g is a sum of effects, so that the size of its values depends on the origin of y.
    additive: bool = False
    #: A matrix R, if half the squared length of R @ beta is to be added to every loss.
    ridge: Floats | None = None
    #: How many of X's last columns hold absorbed factors' levels.
    label_columns: int = 0

    @abstractmethod
    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        """List the parameters that go with these columns of X."""

    @abstractmethod
    def value(self, X: Floats, beta: Floats) -> Floats:
        """Return g for each row; NaN where it is undefined."""

    @abstractmethod
    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        """Return g, and its derivatives by the parameters at the sorted positions `free`."""

    def factored(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Any, Floats]:
        """Return g, and the Jacobian as a factor for each row (or None) times a matrix.

        For a linear index that matrix is X itself, so no Jacobian is ever stored.
        """
        value, jacobian = self.linearize(X, beta, free)
        return value, None, jacobian

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        """Suggest starting values from the data."""
        return []

    def linear_blocks(self) -> list[slice]:
        """List the sets of columns that g uses only through a linear combination."""
        return []

    def split(self) -> tuple[Any, "MeanFunction"] | None:
        """If g is a link of a linear index, return the `IndexFunction`, and the index as a g."""
        return None

    def restricted(self, kept: Indices, size: int) -> "MeanFunction":
        """Hold all of its `size` parameters but those at `kept` at zero."""
        return Restricted(self, kept, size)

    @property
    def absorbed_df(self) -> int:
        """The degrees of freedom that absorbed effects take."""
        return 0

    def absorbed_variance(self, X: Floats) -> Floats:
        """Return the variance that absorbed effects give each index, in error variances."""
        return np.zeros(len(X))

    def bend(self, X: Floats, beta: Floats) -> Floats:
        """For a link, return its second derivative over its slope squared; otherwise NaN."""
        return np.full(len(X), np.nan)

    def __call__(self, X: Any, beta: Any) -> Floats:
        """Evaluate g on anything array-like."""
        matrix = np.asarray(X, dtype=float)
        return self.value(matrix.reshape(len(matrix), -1), np.asarray(beta, dtype=float))

    def __repr__(self) -> str:
        return self.name


class Restricted(MeanFunction):
    """A mean function with all but the parameters at `kept` held at zero."""

    def __init__(self, full: MeanFunction, kept: Indices, size: int) -> None:
        self.full, self.kept, self.size = full, kept, size
        self.name, self.has_local_optima = full.name, full.has_local_optima
        self.additive = full.additive
        self.ridge = None if full.ridge is None else full.ridge[:, kept]

    def split(self) -> tuple[Any, MeanFunction] | None:
        parts = self.full.split()
        return parts and (parts[0], Restricted(parts[1], self.kept, self.size))

    def embed(self, beta: Floats) -> Floats:
        """Put the zeros back."""
        padded = np.zeros(self.size)
        padded[self.kept] = beta
        return padded

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        every = self.full.parameters(columns)
        return [every[j] for j in self.kept]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.full.value(X, self.embed(beta))

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        return self.full.linearize(X, self.embed(beta), self.kept[free])

    def factored(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Any, Floats]:
        return self.full.factored(X, self.embed(beta), self.kept[free])

    def bend(self, X: Floats, beta: Floats) -> Floats:
        return self.full.bend(X, self.embed(beta))

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        return [guess[self.kept] for guess in self.full.guesses(X, y)]


class Shifted(MeanFunction):
    """A mean function of `size` parameters, plus a constant that comes after them."""

    def __init__(self, inner: MeanFunction, size: int) -> None:
        self.inner, self.size = inner, size
        self.name, self.has_local_optima = inner.name, inner.has_local_optima
        self.additive = inner.additive
        self.ridge = None if inner.ridge is None else np.pad(inner.ridge, [(0, 0), (0, 1)])

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return [*self.inner.parameters(columns), Parameter("constant")]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.inner.value(X, beta[:-1]) + beta[-1]

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        value, jacobian = self.inner.linearize(X, beta[:-1], free[free < self.size])
        if len(free) and free[-1] == self.size:
            jacobian = np.column_stack([jacobian, np.ones(len(X))])
        return value + beta[-1], jacobian

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        guesses = self.inner.guesses(X, y)
        return [np.r_[beta, np.median(y - self.inner.value(X, beta))] for beta in guesses]


def take_columns(X: Floats, columns: Indices) -> Floats:
    """Return X's sorted `columns`, without a copy when they are all of them."""
    return X if len(columns) == X.shape[1] else X[:, columns]
