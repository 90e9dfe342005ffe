"""The built-in mean functions, by the names that formulas and saved files use."""

from modalnls.functions.base import MeanFunction
from modalnls.functions.curves import exp_decay, gompertz, logistic4, michaelis_menten
from modalnls.functions.index import expmodel, linear, shifted_expmodel
from modalnls.functions.production import ces, cobb_douglas, log_ces

BUILT_INS: dict[str, MeanFunction] = {
    g.name: g
    for g in (
        *(linear, expmodel, shifted_expmodel),
        *(cobb_douglas, ces, log_ces),
        *(michaelis_menten, logistic4, gompertz, exp_decay),
    )
}
