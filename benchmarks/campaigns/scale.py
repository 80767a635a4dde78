"""Time and peak memory as the data grows, one axis at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import loky
import numpy as np
import xarray as xr
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

from benchmarks._cost import Cost, command, cost
from benchmarks._table import Table, best_time
from lumen_id import Workers, evaluate, fit, load_diagnoser
from lumen_id.datasets import make_run, save_runs, write_table
from lumen_id.diagnosis import diagnose_runs
from lumen_id.engine import simulate

RUN_LENGTH = 200
NEURAL = "`fit`, neural, of fixed size"
ALONE = "--workers 1"
FIT = f"fit runs.nc {{channels}} --effort quick {ALONE} --out fitted.nc"


@dataclass(frozen=True)
class Size:
    channels: int = 6
    samples: int = 10_000
    runs: int = 1

    @property
    def inputs(self) -> list[str]:
        return [f"u_{i}" for i in range(max(1, self.channels // 3))]

    @property
    def outputs(self) -> list[str]:
        return [f"y_{i}" for i in range(self.channels - len(self.inputs))]


@dataclass(frozen=True)
class Job:
    """A command, with the most samples in one run, and the most runs, at which it is timed."""

    line: str
    samples: int = 10**7
    runs: int = 10**4

    def text(self, size: Size) -> str:
        return self.line.format(
            channels=f"--inputs {','.join(size.inputs)} --outputs {','.join(size.outputs)}"
        )

    def __call__(self, size: Size) -> None:
        command(self.text(size))

    def fits(self, size: Size) -> bool:
        return size.samples <= self.samples and size.runs <= self.runs


JOBS = {
    "`import`, from CSV": Job("import logs --out out.nc", 10**6, 100),
    "`info`": Job("info runs.nc", runs=100),
    "`advise`": Job("advise runs.nc {channels}", 10**6, 1000),
    "`fit`, linear": Job(f"{FIT} --model linear"),
    NEURAL: Job(f"{FIT} --order 3 --hidden 6", 10**5),
    "`predict`": Job("predict model.nc runs.nc --out out.nc"),
    "`predict`, to CSV": Job("predict model.nc runs.nc --out out.csv", 10**6, 1000),
    "`validate`": Job("validate model.nc runs.nc", 10**6, 100),
    "`track`": Job(f"track model.nc runs.nc {ALONE} --out out.nc", 10**6, 1000),
    "`fit-diagnoser`": Job(f"fit-diagnoser runs.nc --model model.nc {ALONE} --out out.nc", 10**4, 10),
    "`diagnose`": Job(f"diagnose diagnoser.nc runs.nc {ALONE} --out out.nc", 10**5, 100),
    "`score`": Job(f"score diagnoser.nc runs.nc --label fault {ALONE}", 10**5, 100),
}


def plant_runs(size: Size, seed: int = 0) -> Iterator[xr.Dataset]:
    """Steps into three saturating lags, which every sensor reads in its own mixture, with 1 % noise."""
    plant, random = np.random.default_rng(0), np.random.default_rng([seed, size.samples])
    drive = plant.normal(size=(3, len(size.inputs))) / np.sqrt(len(size.inputs))
    mixtures = plant.normal(size=(len(size.outputs), 3))
    for number in range(size.runs):
        levels = random.uniform(-1, 1, (len(size.inputs), size.samples // 10))
        commands = np.repeat(levels, 10, axis=1)
        lags = [
            lfilter([0, 1 - pole], [1, -pole], push - push[0]) + push[0]
            for pole, push in zip((0.5, 0.8, 0.92), np.tanh(drive @ commands), strict=True)
        ]
        readings = mixtures @ lags + 0.005 * random.normal(size=(len(mixtures), size.samples))
        channels = dict(zip(size.inputs + size.outputs, [*commands, *readings], strict=True))
        labels = {"fault": np.broadcast_to(np.array("healthy", object), size.samples)}
        yield make_run(np.arange(size.samples) / 20, channels | labels, name=f"run_{number}")


def write_data(size: Size) -> None:
    save_runs(plant_runs(size), "runs.nc")
    for old in Path("logs").glob("*.csv"):
        old.unlink()
    for log in plant_runs(size) if JOBS["`import`, from CSV"].fits(size) else ():
        write_table(log, f"logs/{log.attrs['name']}.csv")


def write_models(channels: int) -> None:
    size = Size(channels, 1000, 4)
    save_runs(plant_runs(size, seed=1), "runs.nc")
    Job(FIT.replace("fitted", "model") + " --order 3 --hidden 4")(size)
    command(f"fit-diagnoser runs.nc --model model.nc {ALONE} --out diagnoser.nc")


def warm_up() -> None:
    """Import and compile everything in this process, from which the measured ones are forked."""
    size = Size(samples=1000)
    write_models(size.channels)
    write_data(size)
    for job in JOBS.values():
        job(size)


def sweep(sizes: Sequence[Size], jobs: dict[str, Job]) -> dict[str, list[Cost | None]]:
    costs: dict[str, list[Cost | None]] = {name: [] for name in jobs}
    for size in sizes:
        cost(partial(write_data, size))
        for name, job in jobs.items():
            costs[name].append(cost(partial(job, size)) if job.fits(size) else None)
    return costs


def growth_table(title: str, method: str, axis: str, sizes: Sequence[Size], jobs: dict[str, Job]) -> Table:
    """Each size is ten times the one before."""
    rows = []
    for name, costs in sweep(sizes, jobs).items():
        growth = max(b.seconds / a.seconds for a, b in pairwise(costs) if a and b)
        rows.append([name, *(str(entry or "") for entry in costs), growth])
    header = [
        "Command",
        *(f"{getattr(size, axis):,}" for size in sizes),
        "Worst factor for ten times the data",
    ]
    return Table(title, method, header, rows)


def channel_table() -> Table:
    counts, columns = (2, 6, 60), []
    jobs = {name: job for name, job in JOBS.items() if name not in (NEURAL, "`fit-diagnoser`", "`score`")}
    for count in counts:
        cost(partial(write_models, count))
        columns.append(sweep([Size(channels=count)], jobs))
    rows = []
    for name in jobs:
        *_, six, sixty = costs = [column[name][0] for column in columns]
        rows.append([name, *map(str, costs), sixty.seconds / six.seconds])
    method = (
        "One run of 10,000 samples. A third of the channels are inputs. The model has 3 states throughout."
    )
    return Table("More channels", method, ["Command", *map(str, counts), "Factor from 6 to 60"], rows)


def fit_in_parts(size: Size) -> None:
    channels = {"inputs": size.inputs, "outputs": size.outputs}
    fit("parts.nc", **channels, family="linear", order=3, effort="quick", workers=Workers(1))


def memory_table() -> Table:
    rows = []
    for runs in 1, 10, 100:
        size = Size(samples=10**5, runs=runs)
        cost(lambda size=size: save_runs(plant_runs(size), "parts.nc"))
        measured = cost(partial(fit_in_parts, size))
        megabytes = 8e-6 * runs * size.samples * (size.channels + 1)
        rows.append([f"{runs * size.samples:,}", megabytes, measured.megabytes, measured.seconds])
    return Table(
        "Memory of a fit",
        "`fit` in Python on stored runs of 100,000 samples and 6 channels: linear, order 3, quick. A file of "
        "more than 128 MB stays on disk, and the fit keeps only its single-precision copy.",
        ["Samples", "Data, MB", "Peak memory, MB", "Seconds"],
        rows,
    )


def workers_table() -> Table:
    """Wall times. This comes last, since a process that has started workers must not be forked."""
    logs = simulate("excitation", runs=2, envelope="public", workers=Workers(1))
    channels = {
        "inputs": ["u_tfv", "u_tov"],
        "outputs": ["p_cc", "r_of", "t_turbine", "n_otp", "n_ftp", "p_rc"],
    }
    model = fit(logs, **channels, effort="quick", order=4, hidden=6, workers=Workers(1))
    diagnoser, runs = load_diagnoser("diagnoser.nc"), list(plant_runs(Size(samples=2500, runs=60)))
    jobs = {
        "`evaluate`, 100 episodes of MPC": (
            100,
            lambda count, workers: evaluate(
                2, "mpc", episodes=count, envelope="public", model=model, workers=workers
            ),
        ),
        "`diagnose_runs`, 60 runs of 2,500 samples": (
            60,
            lambda count, workers: diagnose_runs(diagnoser, runs[:count], workers=workers),
        ),
    }
    rows = []
    for name, (count, job) in jobs.items():
        job(1, Workers(1))
        one, first, two = (best_time(partial(job, count, Workers(cores)), 1) for cores in (1, 2, 2))
        loky.get_reusable_executor(reuse=True).shutdown()
        rows.append([name, one, first, two, one / first, one / two])
    method = (
        f"Wall seconds of the Python call, on {os.cpu_count()} cores. At first, the second worker has yet to "
        "start. Campaigns are under [Engine](#campaigns)."
    )
    header = ["Job", "1 worker", "2, at first", "2, again", "Speed-up at first", "Speed-up again"]
    return Table("Two workers", method, header, rows)


def run(data: Path) -> list[Table]:
    with TemporaryDirectory() as folder, chdir(folder), threadpool_limits(1):
        warm_up()
        samples = growth_table(
            "Longer runs",
            "Samples in one run of 6 channels, from a synthetic plant. Each cell gives the processor time "
            "and the added peak memory of a command that has started already, on one core, with reading "
            "and writing. Fits use `--effort quick`. Empty cells are left out to keep the benchmark short.",
            "samples",
            [Size(samples=10**power) for power in range(3, 8)],
            JOBS,
        )
        runs = growth_table(
            "More runs",
            f"Runs of {RUN_LENGTH} samples and 6 channels, in one file. `import` reads a log for each.",
            "runs",
            [Size(samples=RUN_LENGTH, runs=10**power) for power in range(5)],
            {name: job for name, job in JOBS.items() if name != NEURAL},
        )
        memory = memory_table()
        with TemporaryDirectory() as other, chdir(other):
            channels = channel_table()
        return [samples, runs, channels, memory, workers_table()]
