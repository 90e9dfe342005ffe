"""Errors and warnings, and the wording that their messages share."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Literal

from statsmodels.tools import sm_exceptions


class FormulaError(ValueError):
    """A formula cannot be read or evaluated."""


class IdentificationError(ValueError):
    """The data cannot determine the named parameters."""


class EstimationError(ValueError):
    """These rows allow no estimate. In the bootstrap, that is a failed replicate."""


class ModalNLSWarning(UserWarning):
    """Base of every warning about a doubtful fit. The summary repeats each one."""


class ConvergenceWarning(ModalNLSWarning, sm_exceptions.ConvergenceWarning):
    """The optimality conditions do not hold at the reported estimate."""


class IdentificationWarning(ModalNLSWarning):
    """Some parameters cannot be told apart, or rest on one row or on rejected rows."""


class RejectionWarning(ModalNLSWarning):
    """The rejected rows are many, or form a group that the columns describe."""


class RejectedGroupWarning(RejectionWarning, IdentificationWarning):
    """A whole level or cluster is rejected, so the fit says little about it."""


class LeverageWarning(RejectionWarning):
    """The fit rests on rows that are far out in the columns."""


class SpreadWarning(ModalNLSWarning):
    """Only in a fit saved by 0.2.0: its estimates depend on the spread's weights."""


class WeakInstrumentWarning(IdentificationWarning):
    """The instruments say little about an endogenous variable."""


class BoundaryWarning(ModalNLSWarning):
    """An estimate lies on its bound, where the usual tests do not apply."""


class ExactFitWarning(ModalNLSWarning):
    """Most rows are fitted exactly, so standard errors say nothing."""


class MassPointWarning(ModalNLSWarning):
    """Many rows share one value of the response, as when it is censored or often zero."""


class ExtrapolationWarning(ModalNLSWarning):
    """A prediction lies outside the range of the index that the functions were fitted on."""


_THREAD = threading.local()


class _InThisThread(type):
    """A category that matches every warning, in a thread whose action it is named after."""

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.__name__ == getattr(_THREAD, "action", None)


_FILTERS = {a: (a, None, _InThisThread(a, (Warning,), {}), None, 0) for a in ("error", "ignore")}


@contextmanager
def thread_warnings(action: Literal["error", "ignore"]) -> Iterator[None]:
    """Raise or ignore the warnings of this thread alone.

    `catch_warnings` swaps the filters of the whole process, and two threads restore each other's.
    This adds one filter, whose category matches nothing in other threads, and takes it out again.
    """
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _FILTERS[action])
    before = getattr(_THREAD, "action", None)
    _THREAD.action = action
    try:
        yield
    finally:
        _THREAD.action = before
        with suppress(ValueError):
            filters.remove(_FILTERS[action])


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Join names for a message, counting those past `limit`."""
    names = [str(item) for item in items]
    if len(names) > limit:
        return f"{separator.join(names[:limit])} and {len(names) - limit} more"
    return separator.join(names)


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    """Say that `name` is not among `known`, and what may have been meant."""
    names = [str(item) for item in known]
    close = get_close_matches(str(name), names, n=1)
    if close:
        return f"Unknown {kind} {name!r}. Did you mean {close[0]!r}?"
    return f"Unknown {kind} {name!r}. Choose from: {listing(map(repr, names), 12)}."
