"""Robust nonlinear regression with variable selection, in the style of statsmodels."""

from modalnls.core.losses import Loss, LossTerms
from modalnls.core.penalties import MCP, SCAD, AdaptiveLasso, Bridge, Lasso, Penalty
from modalnls.exceptions import (
    BoundaryWarning,
    ConvergenceWarning,
    ExactFitWarning,
    ExtrapolationWarning,
    FormulaError,
    IdentificationError,
    IdentificationWarning,
    LeverageWarning,
    MassPointWarning,
    ModalNLSWarning,
    RejectionWarning,
    SpreadWarning,
    WeakInstrumentWarning,
)
from modalnls.functions.base import MeanFunction
from modalnls.functions.curves import exp_decay, gompertz, logistic4, michaelis_menten
from modalnls.functions.index import expmodel, linear, shifted_expmodel
from modalnls.functions.link import LinkModel
from modalnls.functions.production import ces, cobb_douglas, log_ces
from modalnls.inference.covariances import CovarianceType
from modalnls.models.least_squares import PenalizedNLS
from modalnls.models.modal import PenalizedModalNLS
from modalnls.models.quantiles import PenalizedCQR
from modalnls.models.single_index import PenalizedSIVC
from modalnls.results.fitted import Fitted
from modalnls.results.maketables import latex_table
from modalnls.storage.reading import load
from modalnls.storage.writing import save

Fitted.use_storage(save, load)

__version__ = "0.6.0"

__all__ = [
    "MCP",
    "SCAD",
    "AdaptiveLasso",
    "BoundaryWarning",
    "Bridge",
    "ConvergenceWarning",
    "CovarianceType",
    "ExactFitWarning",
    "ExtrapolationWarning",
    "FormulaError",
    "IdentificationError",
    "IdentificationWarning",
    "Lasso",
    "LeverageWarning",
    "LinkModel",
    "Loss",
    "LossTerms",
    "MassPointWarning",
    "MeanFunction",
    "ModalNLSWarning",
    "PenalizedCQR",
    "PenalizedModalNLS",
    "PenalizedNLS",
    "PenalizedSIVC",
    "Penalty",
    "RejectionWarning",
    "SpreadWarning",
    "WeakInstrumentWarning",
    "ces",
    "cobb_douglas",
    "exp_decay",
    "expmodel",
    "gompertz",
    "latex_table",
    "linear",
    "load",
    "log_ces",
    "logistic4",
    "michaelis_menten",
    "shifted_expmodel",
]
