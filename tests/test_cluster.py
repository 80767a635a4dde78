"""The commands on a real Dask cluster, which these tests start on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import xarray as xr

from lumen_id import LumenError, Workers, fit, fit_diagnoser, load_model, read
from lumen_id.cli import main
from lumen_id.engine import simulate

distributed = pytest.importorskip("distributed")

HOST = "127.0.0.1"
LOCAL = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        deadline = time.monotonic() + 60
        while not (file := folder / "scheduler.json").exists() or not file.read_text().endswith("}"):
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def start(self, *arguments):
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with (self.folder / "log").open("a") as log:
            command = [sys.executable, "-m", "dask", *arguments, *LOCAL]
            process = subprocess.Popen(command, cwd=self.folder, env=os.environ | threads, stderr=log)
        self.processes.append(process)
        return process

    def grow(self, count):
        # Without a nanny a worker is one process, and stays dead once it is killed.
        for _ in range(count - len(self.client.nthreads())):
            self.start("worker", self.address, "--nthreads", "1", "--no-nanny", "--local-directory", ".")
        self.client.wait_for_workers(count, timeout=60)

    def tasks_done(self):
        return sum(self.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    def stop(self):
        self.client.close()
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    running.grow(2)
    return running


def both(cluster, command, capsys):
    """Run a command alone and on the cluster, with ``{}`` as local or cluster. Return what each printed."""
    printed, before = [], cluster.tasks_done()
    for place, option in ("local", ["--workers", "1"]), ("cluster", ["--scheduler", cluster.address]):
        assert main([*command.format(place).split(), *option]) == 0
        printed.append(capsys.readouterr().out)
    assert cluster.tasks_done() >= before + 2
    return printed


def assert_same_runs(first, second):
    for one, other in zip(read(first), read(second), strict=True):
        xr.testing.assert_identical(one.assign_attrs(source=""), other.assign_attrs(source=""))


@contextmanager
def worker_killed_midway(cluster):
    """One worker dies as it starts its second task from now."""

    class Fatal(distributed.WorkerPlugin):
        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    address, pid = min(cluster.client.run(os.getpid).items())

    async def arm(dask_worker):
        await dask_worker.plugin_add(Fatal(), name="fatal")

    cluster.client.run(arm, workers=[address])
    yield
    assert next(p for p in cluster.processes if p.pid == pid).wait(timeout=5) == -signal.SIGKILL


def test_a_fit_is_the_same(cluster, heater, capsys):
    heater.runs().save("runs.nc")
    options = "--inputs u_valve,u_power --outputs pressure,temperature --health wear --effort quick"
    local, remote = both(cluster, f"fit runs.nc {options} --out {{}}.nc", capsys)
    assert local == remote
    np.testing.assert_equal(load_model("cluster.nc").pack(), load_model("local.nc").pack())


def test_batch_diagnosis_is_the_same_and_goes_on_after_a_bad_run(cluster, heater, capsys):
    fit_diagnoser(heater.runs(range(20, 26)), model=heater.model("linear"), workers=Workers(1)).save("d.nc")
    runs = heater.runs(range(30, 33)) + heater.runs([40], gain=0.5)
    runs.save("runs.nc")
    local, remote = both(cluster, "diagnose d.nc runs.nc --out {}.nc", capsys)
    assert local == remote
    assert_same_runs("local.nc", "cluster.nc")
    assert read("cluster.nc")[-1]["alarm"].any()

    (runs[:1] + [heater.run(50).drop_vars("pressure")] + runs[1:]).save("mixed.nc")  # noqa: RUF005
    assert main(["diagnose", "d.nc", "mixed.nc", "--out", "rest.nc", "--scheduler", cluster.address]) == 1
    assert "no channel 'pressure' in run 'run_50'" in capsys.readouterr().err
    assert read("rest.nc").names == runs.names


def test_an_evaluation_is_the_same(cluster, capsys):
    logs = simulate("excitation", runs=2, envelope="public", workers=Workers(1))
    channels = {"inputs": ["u_tfv", "u_tov"], "outputs": ["p_cc", "r_of"]}
    fit(logs, **channels, family="linear", order=3, effort="quick", workers=Workers(1)).save("model.nc")
    command = "evaluate --case 3 --controller mpc --episodes 4 --envelope public --model model.nc --json"
    local, remote = map(json.loads, both(cluster, command, capsys))
    assert local == remote
    assert local[0]["mape"]["p_cc"] > 0


def test_a_campaign_is_the_same_when_a_worker_is_killed_midway(cluster, monkeypatch):
    monkeypatch.setattr("lumen_id.engine._campaigns._campaign._SAMPLES_PER_TASK", 400)
    command = ["simulate", "--campaign", "faults", "--runs", "16", "--duration", "10"]
    assert main([*command, "--out", "local.nc", "--workers", "1"]) == 0
    with worker_killed_midway(cluster):
        assert main([*command, "--out", "parts", "--scheduler", cluster.address]) == 0
    assert_same_runs("local.nc", "parts")


def test_a_worker_with_another_release_is_refused(running, monkeypatch):
    running.grow(1)
    here = os.getpid()
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.0" if os.getpid() == here else "1.0")
    with pytest.raises(LumenError, match="Install that release"):
        list(Workers(scheduler=running.address).map(abs, [1]))


def test_a_lost_scheduler_gives_a_clear_message(running, monkeypatch):
    running.grow(1)
    monkeypatch.setattr("lumen_id._workers._cluster._CONNECT_SECONDS", 2)
    with Workers(scheduler=running.address) as workers:
        results = workers.map(time.sleep, [0, 5, 5])
        next(results)
        running.client.close()
        running.scheduler.kill()
        with pytest.raises(LumenError, match=r"scheduler at .* was lost"):
            list(results)


def test_an_absent_scheduler_gives_a_clear_message(monkeypatch):
    monkeypatch.setattr("lumen_id._workers._cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf, pytest.raises(LumenError, match="No Dask scheduler answers"):
        deaf.bind((HOST, 0))
        list(Workers(scheduler=f"tcp://{HOST}:{deaf.getsockname()[1]}").map(abs, [1]))
