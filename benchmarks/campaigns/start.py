"""What a typed command costs before and around its work: imports, compiling, and starting workers."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks._cost import PROGRAM
from benchmarks._table import Table, best_time
from benchmarks.campaigns.scale import Size, plant_runs
from lumen_id.datasets import write_table

REPEATS = 7
CAMPAIGN_RUNS = 6000
LOG = Size(samples=1000)
YARDSTICK = [sys.executable, "-c", "import xarray"]
FIT = f"fit log.csv --inputs {','.join(LOG.inputs)} --outputs {','.join(LOG.outputs)} --model linear --out model.nc"
SMALL = {
    "`--help`": "--help",
    "`info`, CSV": "info log.csv",
    "`info`, stored": "info log.nc",
    "`predict`, CSV": "predict model.nc log.csv --out out.csv",
    "`predict`, stored": "predict model.nc log.nc --out out.nc",
    "`track`": "track model.nc log.nc --out out.nc",
    "`diagnose`": "diagnose diagnoser.nc log.nc --out out.nc",
    "`export`, to C": "export model.nc --to c --out model.c",
    "`review`": "review log.nc",
}


def seconds(arguments: Sequence[str], **variables: str) -> float:
    """The wall time of a new process. It may write bytecode, as pip does when it installs."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    return best_time(partial(subprocess.run, arguments, env=environment, check=True, capture_output=True), 1)


def typed(line: str, **variables: str) -> float:
    return seconds([*PROGRAM, *line.split()], **variables)


def small_table() -> Table:
    typed(FIT)
    typed("fit-diagnoser log.nc --model model.nc --out diagnoser.nc")
    rounds = [[seconds(YARDSTICK), *map(typed, SMALL.values())] for _ in range(REPEATS)]
    times = list(map(min, zip(*rounds, strict=True)))
    names = ['`python -c "import xarray"`', *SMALL]
    return Table(
        "Small commands",
        f"A new process on a log of {LOG.samples:,} samples and {LOG.channels} channels, once its code is "
        f"compiled. The least wall time of {REPEATS} rounds.",
        ["Command", "Seconds", "Times the import of xarray"],
        [[name, time, time / times[0]] for name, time in zip(names, times, strict=True)],
    )


def compiling_table() -> Table:
    rows = []
    for name, line in {"`fit --model linear`": FIT, "`demo`": "demo"}.items():
        with TemporaryDirectory() as cache:
            rows.append([name, *(typed(line, NUMBA_CACHE_DIR=cache) for _ in range(2))])
    method = f"Wall seconds on {os.cpu_count()} cores, with an empty cache of compiled code, and again."
    return Table("The first start", method, ["Command", "First start", "Second start"], rows)


def workers_table() -> Table:
    def simulate(runs: int, out: str, workers: int) -> float:
        shutil.rmtree("parts", ignore_errors=True)
        Path("runs.nc").unlink(missing_ok=True)
        return typed(f"simulate --campaign excitation --runs {runs} --out {out} --workers {workers}")

    simulate(1, "runs.nc", 1)
    rows = []
    for name, out in {"One file": "runs.nc", "A folder of parts": "parts"}.items():
        one, two = (simulate(CAMPAIGN_RUNS, out, workers) for workers in (1, 2))
        rows.append([name, one, two, one / two])
    method = f"Wall seconds of `simulate` for {CAMPAIGN_RUNS:,} one-minute runs, from typing it to its end."
    return Table("A typed campaign", method, ["Output", "1 worker", "2 workers", "Speed-up"], rows)


def run(data: Path) -> list[Table]:
    with TemporaryDirectory() as folder, chdir(folder):
        for name in "log.csv", "log.nc":
            write_table(plant_runs(LOG), name)
        return [small_table(), compiling_table(), workers_table()]
