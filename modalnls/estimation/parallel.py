"""Independent tasks on shared data, run through whichever joblib backend is active."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from typing import Any, TypeVar

from joblib import Parallel, delayed, parallel_config
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

Outcome = TypeVar("Outcome")


def run_tasks(
    function: Callable[[Any, Any], Outcome],
    shared: Any,
    tasks: Sequence[Any],
    n_jobs: int | None = None,
    label: str | None = None,
) -> list[Outcome]:
    """Return `function(shared, task)` for each task, with a progress bar if there is a label."""
    if (client := getattr(get_active_backend()[0], "client", None)) is not None:
        # Dask: every worker gets the data once, so that losing one loses nothing.
        (shared,) = client.scatter([shared], broadcast=True, hash=False)
    calls = (delayed(_run)(function, shared, task) for task in tasks)
    outcomes = Parallel(n_jobs, return_as="generator")(calls)
    with (
        closing(outcomes),
        tqdm(outcomes, label, len(tasks), leave=False, disable=label is None) as bar,
    ):
        return list(bar)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _run(function: Callable[[Any, Any], Outcome], shared: Any, task: Any) -> Outcome:
    # One thread a task spares the cores, and fixes the order of sums whatever the backend.
    with _thread_pools().limit(limits=1), parallel_config(backend="sequential"):
        return function(shared, task)
