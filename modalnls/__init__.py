"""Robust nonlinear regression with variable selection, in the style of statsmodels."""

from modalnls.estimation.penalties import MCP, SCAD, AdaptiveLasso, Bridge, Lasso, Penalty
from modalnls.exceptions import (
    BoundaryWarning,
    ConvergenceWarning,
    ExactFitWarning,
    ExtrapolationWarning,
    FormulaError,
    IdentificationError,
    IdentificationWarning,
    MassPointWarning,
    ModalNLSWarning,
)
from modalnls.functions.base import MeanFunction
from modalnls.functions.curves import exp_decay, gompertz, logistic4, michaelis_menten
from modalnls.functions.index import expmodel, linear, shifted_expmodel
from modalnls.functions.link import LinkModel
from modalnls.functions.production import ces, cobb_douglas, log_ces
from modalnls.models.least_squares import PenalizedNLS
from modalnls.models.modal import PenalizedModalNLS
from modalnls.models.quantiles import PenalizedCQR
from modalnls.models.single_index import PenalizedSIVC
from modalnls.models.storage import load

__version__ = "0.2.0"

__all__ = [
    "MCP",
    "SCAD",
    "AdaptiveLasso",
    "BoundaryWarning",
    "Bridge",
    "ConvergenceWarning",
    "ExactFitWarning",
    "ExtrapolationWarning",
    "FormulaError",
    "IdentificationError",
    "IdentificationWarning",
    "Lasso",
    "LinkModel",
    "MassPointWarning",
    "MeanFunction",
    "ModalNLSWarning",
    "PenalizedCQR",
    "PenalizedModalNLS",
    "PenalizedNLS",
    "PenalizedSIVC",
    "Penalty",
    "ces",
    "cobb_douglas",
    "exp_decay",
    "expmodel",
    "gompertz",
    "linear",
    "load",
    "log_ces",
    "logistic4",
    "michaelis_menten",
    "shifted_expmodel",
]
