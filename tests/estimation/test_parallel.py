"""The bootstrap, cross-validation and the studies on a real Dask cluster, and interruption."""

import os
import signal
import threading

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from benchmarks import designs
from benchmarks.runner import Runner
from modalnls import PenalizedModalNLS
from modalnls.estimation.parallel import run_tasks


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def draw():
    return designs.paper(np.random.default_rng(0), 200, 5, "mixture")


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
