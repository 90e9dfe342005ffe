"""The bootstrap, cross-validation and the studies on a real Dask cluster, and interruption."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import designs
from benchmarks.runner import Runner
from modalnls import LinkModel, PenalizedModalNLS, PenalizedNLS
from modalnls.core.parallel import run_tasks
from tests.seeds import generator

LOCAL = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
LOCAL |= {"silence_logs": 50, "scheduler_kwargs": {"dashboard": False}}


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            env={"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"},
            **LOCAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def draw():
    return designs.paper(generator(0), 200, 5, "mixture")


class Counted:
    """Counts the times that it is sent."""

    sent = 0

    def __init__(self):
        self.data = np.arange(1000)

    def __getstate__(self):
        Counted.sent += 1
        return self.__dict__


def test_the_data_is_sent_once_and_tasks_get_one_thread(client):
    def task(shared, j):
        return shared.data[j], os.getpid(), max(pool["num_threads"] for pool in threadpool_info())

    with parallel_config(backend="dask"):
        values, processes, threads = zip(*run_tasks(task, Counted(), range(40)), strict=True)
    assert values == tuple(range(40))
    assert os.getpid() not in processes
    assert set(threads) == {1}
    assert Counted.sent == 1


def test_cross_validation_and_studies(client, draw):
    def trial(rng):
        sample = designs.paper(rng, 100, 4)
        return sample.score(sample.fit())

    def run():
        return draw.fit(criterion="cv").path["criterion"], Runner(1, jobs=None).run(
            "label", trial, 4
        )

    with parallel_config(backend="dask"):
        remote = run()
    for first, second in zip(remote, run(), strict=True):
        assert_allclose(first, second, rtol=1e-12)


def test_the_bootstrap_survives_a_lost_worker(client, draw):
    result, finished = draw.fit(), threading.Event()
    serial = result.bootstrap(80, seed=1, progress=False)
    workers, killed = client.run(os.getpid), []

    def kill_a_busy_worker():
        while not killed and not finished.wait(0.01):
            done = client.run(lambda dask_worker: dask_worker.state.executed_count)
            for address, count in done.items():
                if count >= before[address] + 3 and not killed:
                    os.kill(workers[address], getattr(signal, "SIGKILL", signal.SIGTERM))
                    killed.append(address)

    before = client.run(lambda dask_worker: dask_worker.state.executed_count)
    killer = threading.Thread(target=kill_a_busy_worker)
    killer.start()
    with parallel_config(backend="dask"):
        remote = result.bootstrap(80, seed=1, progress=False)
    finished.set()
    killer.join()
    assert killed
    assert_array_equal(remote.params, serial.params)


def test_progress_and_interruption(draw, capsys):
    calls = []

    def g(X, beta):
        calls.append(None)
        if len(calls) == 500:
            raise KeyboardInterrupt
        return np.exp(X @ beta)

    model, errors = PenalizedModalNLS(draw.y, draw.X, g), np.geterr()
    with pytest.raises(KeyboardInterrupt):
        model.fit(progress=True)
    assert np.geterr() == errors
    assert_allclose(model.fit(progress=True).params, draw.fit().params, rtol=1e-6)
    assert "final fit" in capsys.readouterr().err


@pytest.fixture
def resample(small):
    """Runs a bootstrap of a lambda, which plain pickle refuses."""
    model = PenalizedNLS(small.y, small.x, lambda X, b: b[0] + b[1] * X[:, 0], start=[1, 1])
    result = model.fit()
    return lambda: result.bootstrap(6, seed=1, progress=False).params


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_each_backend_gives_the_serial_draws(resample, backend, n_jobs):
    with parallel_config(backend=backend, n_jobs=n_jobs):
        draws = resample()
    assert_array_equal(draws, resample())


@pytest.mark.parametrize(("workers", "threads"), [(1, 1), (0, 1), (0, 2)])
def test_small_and_adaptive_clusters_give_the_serial_draws(resample, workers, threads):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=workers, threads_per_worker=threads, processes=False, **LOCAL
        ) as cluster,
        distributed.Client(cluster),
    ):
        if not workers:
            cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        with parallel_config(backend="dask"):
            draws = resample()
    assert_array_equal(draws, resample())


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def before():
    """Two BLAS threads, set from a thread that ends, since a living one would own the setting."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield blas_threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


def test_overlapping_tasks_restore_the_blas_threads(before):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def task(events, _):
        events[0].set()
        events[1].wait(60)
        return blas_threads()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run_tasks, task, (first_in, second_in), [0])
        first_in.wait(60)
        second = pool.submit(run_tasks, task, (second_in, first_out), [0])
        first.add_done_callback(lambda _: first_out.set())
        assert first.result() == second.result() == [{1} if before else set()]
        assert blas_threads() == before


def test_the_threading_backend_restores_the_blas_threads(draw, before):
    with parallel_config(backend="threading", n_jobs=3):
        result = draw.fit(criterion="cv")
        assert blas_threads() == before
        result.bootstrap(3, progress=False)
        assert blas_threads() == before


@pytest.mark.parametrize("kind", ["function", "link"])
def test_probing_a_function_leaves_other_threads_warnings_alone(small, kind):
    def warn():
        with pytest.raises(RuntimeWarning):
            warnings.warn("raised by the suite's filter", RuntimeWarning, stacklevel=1)
        warnings.warn("ignored by this test's filter", BytesWarning, stacklevel=1)

    def link(index):
        if np.iscomplexobj(index):
            elsewhere.append(pool.submit(warn).exception())
        return np.exp(np.asarray(index).astype(float))

    warnings.simplefilter("error")
    warnings.simplefilter("ignore", BytesWarning)
    before, elsewhere = list(warnings.filters), []
    with ThreadPoolExecutor(1) as pool:
        g = LinkModel(link) if kind == "link" else lambda X, b: link(X @ b)
        PenalizedNLS(small.y, small.x, g).fit(None)
    assert set(elsewhere) == {None}
    assert warnings.filters == before
