"""How strong the instruments are, and whether they were needed."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats
from modalnls.core.algebra import invert, solve_gram
from modalnls.estimators.instruments import ControlFunction
from modalnls.exceptions import ModalNLSWarning, WeakInstrumentWarning, listing
from modalnls.inference.sandwich import covariance
from modalnls.postfit.record import Record

# Staiger and Stock's rule.
_WEAK = 10.0


class InstrumentTests(NamedTuple):
    """Each endogenous column's first-stage F, and the p-value for all of them being exogenous."""

    first_stage_f: dict[str, float]
    exogeneity_pvalue: float


def instrument_tests(record: Record) -> InstrumentTests:
    """With several endogenous columns, each F is for what the others' first stages do not share.

    That is the idea of Sanderson and Windmeijer (2016).
    """
    procedure, first, kind = record.procedure, record.estimate.first, record.options.cov_type
    assert isinstance(procedure, ControlFunction)
    count, strengths = procedure.instruments.shape[1], {}
    slopes = np.column_stack([fit.beta[-count:] for fit in first])
    for j, fit in enumerate(first):
        root = covariance(fit, kind, partial(procedure.stage(j).stacked, ())).root[-count:]
        weight, others = invert(root @ root.T), np.delete(slopes, j, axis=1)
        own = slopes[:, j] - others @ solve_gram(
            others.T @ weight @ others, others.T @ weight @ slopes[:, j]
        )
        name = record.data.columns[procedure.endogenous[j]]
        strengths[name] = float(own @ weight @ own / (count - others.shape[1]))
    found, q = record.covariance, len(first)
    df = found.freedom.joint(np.eye(len(found.estimated))[-q:])
    statistic = _wald(record.fit.beta[-q:], found.root[-q:]) / q
    return InstrumentTests(strengths, float(special.fdtrc(q, df, statistic)))


def _wald(values: Floats, root: Floats) -> float:
    return float(values @ solve_gram(root @ root.T, values))


def instrument_findings(record: Record) -> Iterator[ModalNLSWarning]:
    """Name the columns whose instruments are weak."""
    if not record.estimate.first:
        return
    strengths = instrument_tests(record).first_stage_f
    if weak := [f"{name} (F = {f:.1f})" for name, f in strengths.items() if not f >= _WEAK]:
        yield WeakInstrumentWarning(
            f"The instruments are weak for {listing(weak)}. With a first-stage F below {_WEAK:g}, "
            "the estimate is biased towards the uninstrumented one, and its interval does not "
            "hold."
        )
