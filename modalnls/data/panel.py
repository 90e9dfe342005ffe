"""Reading a model's rows together with the factors that it absorbs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from modalnls._typing import Mask
from modalnls.data.columns import is_missing
from modalnls.data.dataset import Dataset, read_labels
from modalnls.data.factors import Factors


def read_panel(
    read: Callable[[Mask | None], Dataset], absorb: Any, missing: str, zeros: bool
) -> Dataset:
    """Return the data with its factors. `read` takes the rows to use, or None for all.

    Rows that an effect fits exactly are left out: they say nothing about the slopes, and would
    flatter the standard errors (Correia 2015). With `zeros`, so are levels with no y above 0.
    """
    data = read(None)
    if absorb is None:
        return data
    every = replace(data.rows, used=np.ones_like(data.rows.used))
    labels = read_labels(absorb, every)
    gaps = {name: is_missing(column) for name, column in labels.columns.items()}
    used, dropped = (
        every.complete(gaps, data.rows.used.astype(float), missing).used,
        dict[str, int](),
    )
    while True:
        factors = Factors.of(labels.take(used))
        useless = factors.uninformative(data.y[used[data.rows.used]], zeros)
        for reason, rows in useless.items():
            dropped[reason] = dropped.get(reason, 0) + int(rows.sum())
        if (used == data.rows.used).all() and not any(rows.any() for rows in useless.values()):
            return replace(data, absorbed=replace(factors, dropped=dropped))
        used[used] = ~np.any(list(useless.values()), axis=0)
        if not used.any():
            raise ValueError(
                f"No rows are left: the effects of {', '.join(factors.levels)} fit every one "
                "exactly."
            )
        data = read(used)
        used = data.rows.used.copy()
