"""Robust nonlinear regression with variable selection, in the style of statsmodels."""

from modalnls.estimation.penalties import MCP, SCAD, AdaptiveLasso, Bridge, Lasso, Penalty
from modalnls.exceptions import (
    BoundaryWarning,
    ConvergenceWarning,
    ExactFitWarning,
    FormulaError,
    IdentificationError,
    IdentificationWarning,
    MassPointWarning,
    ModalNLSWarning,
)
from modalnls.functions.base import MeanFunction
from modalnls.functions.index import expmodel, linear, shifted_expmodel
from modalnls.models.least_squares import PenalizedNLS
from modalnls.models.modal import PenalizedModalNLS

__version__ = "0.1.0"

__all__ = [
    "MCP",
    "SCAD",
    "AdaptiveLasso",
    "BoundaryWarning",
    "Bridge",
    "ConvergenceWarning",
    "ExactFitWarning",
    "FormulaError",
    "IdentificationError",
    "IdentificationWarning",
    "Lasso",
    "MassPointWarning",
    "MeanFunction",
    "ModalNLSWarning",
    "PenalizedModalNLS",
    "PenalizedNLS",
    "Penalty",
    "expmodel",
    "linear",
    "shifted_expmodel",
]
