"""A function written for scipy's `curve_fit`, f(x, a, b), called as g(X, beta)."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from modalnls._typing import Floats


class Arguments(NamedTuple):
    """What follows x: the required names, the others with their defaults, and whether *args."""

    required: list[str]
    optional: dict[str, Any]
    starred: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Arguments | None":
        """Read the signature. None is for one that takes X and beta, or that says nothing."""
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return None
        positional = [p for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        required = [p.name for p in positional if p.default is p.empty]
        starred = any(p.kind is p.VAR_POSITIONAL for p in every)
        if (
            len(required) in (0, 2)
            or len(positional) == 2
            or (len(positional) == 1 and not starred)
        ):
            return None
        return cls(required[1:], {p.name: p.default for p in positional[len(required) :]}, starred)


@dataclass(frozen=True)
class Unpacked:
    """Passes beta as separate arguments, of which the last go by their `keywords`.

    If `transposed`, x is as `curve_fit` documents it: a vector, or a row for each variable.
    """

    function: Callable[..., Any]
    keywords: tuple[str, ...]
    transposed: bool

    @property
    def __name__(self) -> str:
        return str(getattr(self.function, "__name__", "callable"))

    def __call__(self, X: Floats, beta: Floats) -> Any:
        if self.transposed:
            X = X[:, 0] if X.shape[1] == 1 else X.T
        count = len(beta) - len(self.keywords)
        named = dict(zip(self.keywords, beta[count:], strict=True))
        return self.function(X, *beta[:count], **named)
