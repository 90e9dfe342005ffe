"""Array aliases shared by every layer."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
#: The parameters' lower and upper limits, if there are any.
Bounds = tuple[Floats, Floats] | None
