"""The interface between a mean function and the solver."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices


class Parameter(NamedTuple):
    """A parameter's name, and the column of X that it multiplies, if any.

    One that is `structural` is a part of a curve's form, although it has a column.
    """

    name: str
    column: int | None = None
    structural: bool = False

    @property
    def is_coefficient(self) -> bool:
        """Whether it is a column's coefficient in an index, and no named parameter of a curve."""
        return self.column is not None and not self.structural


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
    #: The start of each parameter whose sign is to be kept, and 0 for the others.
    signs: Floats | None = None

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
        return Restricted(self, kept, np.zeros(size))

    def without_rows(self) -> "MeanFunction":
        """Return this function, with none of the data that it may hold."""
        return self

    @property
    def is_slow(self) -> bool:
        """Whether g may solve an equation numerically, which makes it costly and inexact."""
        return False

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
    """A mean function with all but the parameters at `kept` held at their values in `held`."""

    def __init__(self, full: MeanFunction, kept: Indices, held: Floats) -> None:
        self.full, self.kept, self.held = full, kept, held
        self.name, self.has_local_optima = full.name, full.has_local_optima
        self.additive = full.additive
        self.ridge = None if full.ridge is None else full.ridge[:, kept]
        self.signs = None if full.signs is None else full.signs[kept]

    def split(self) -> tuple[Any, MeanFunction] | None:
        parts = self.full.split()
        return parts and (parts[0], Restricted(parts[1], self.kept, self.held))

    def linear_blocks(self) -> list[slice]:
        return self.full.linear_blocks()

    def without_rows(self) -> MeanFunction:
        return Restricted(self.full.without_rows(), self.kept, self.held)

    @property
    def is_slow(self) -> bool:
        return self.full.is_slow

    def embed(self, beta: Floats) -> Floats:
        """Put the held values back."""
        padded = self.held.copy()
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
        guesses = self.full.guesses(X, y)
        return [made_up_for(self.full, X, b, self.held, self.kept)[self.kept] for b in guesses]


class Shifted(MeanFunction):
    """A mean function of `size` parameters, plus a constant that comes after them."""

    def __init__(self, inner: MeanFunction, size: int) -> None:
        self.inner, self.size = inner, size
        self.name, self.has_local_optima = inner.name, inner.has_local_optima
        self.additive = inner.additive
        self.ridge = None if inner.ridge is None else np.pad(inner.ridge, [(0, 0), (0, 1)])
        self.signs = None if inner.signs is None else np.append(inner.signs, 0.0)

    def without_rows(self) -> MeanFunction:
        return Shifted(self.inner.without_rows(), self.size)

    @property
    def is_slow(self) -> bool:
        return self.inner.is_slow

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


def regress(X: Floats, target: Floats) -> Floats:
    """Least-squares coefficients that do not depend on the columns' units, even at low rank."""
    gram = X.T @ X
    size = np.sqrt(np.diag(gram))
    size[size == 0] = 1.0
    scaled = gram / size / size[:, None]
    scaled.flat[:: len(size) + 1] += 1e-12
    return np.linalg.solve(scaled, X.T @ target / size) / size


def made_up_for(g: MeanFunction, X: Floats, guess: Floats, held: Floats, free: Indices) -> Floats:
    """Keep a guess at `free`, and take the rest from `held`.

    In an index, the free coefficients make up for the change, as far as their columns can.
    """
    beta = held.copy()
    if beta.any() and not g.has_local_optima:
        beta[free] = guess[free]
        columns = g.factored(X, guess, np.arange(len(guess)))[2]
        guess = guess.copy()
        guess[free] += regress(columns[:, free], columns @ (guess - beta))
    beta[free] = np.where(np.isfinite(guess), guess, held)[free]
    return beta
