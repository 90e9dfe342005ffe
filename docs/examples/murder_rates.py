"""Murder rates in the US states."""

import statsmodels.api as sm

from modalnls import PenalizedModalNLS, expmodel

states = sm.datasets.statecrime.load_pandas().data
formula = "murder ~ hs_grad + poverty + single + white + urban"
result = PenalizedModalNLS.from_formula(formula, states, g=expmodel).fit()
print(result.summary())
