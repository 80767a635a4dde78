"""`watch` beside `diagnose`, its time to answer, and its memory. This needs Linux."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks._cost import PROGRAM
from benchmarks._table import Table
from lumen_id import diagnose, fit_diagnoser, read, watch
from lumen_id.diagnosis import Diagnoser

TIMED_ROWS, SOAK_ROWS = 6_000, 1_000_000
_JITTER = 0.3  # of a step


def _differences(diagnoser: Diagnoser, logs: list[Path], jitter: float) -> list[object]:
    rows = verdicts = 0
    for seed, path in enumerate(logs):
        table, offline = pd.read_csv(path, dtype=str), diagnose(diagnoser, path).to_dataframe()
        stamps = table["time"].astype(float)
        table["time"] = stamps + stamps[1] * np.random.default_rng(seed).uniform(-jitter, jitter, len(table))
        live = pd.DataFrame(watch(diagnoser, table.to_csv(index=False).splitlines()))
        rows += len(live)
        verdicts += (
            (live[["alarm", "fault"]].to_numpy() != offline[["alarm", "fault"]].to_numpy()).any(axis=1).sum()
        )
    return [f"stamps off by up to {jitter:.0%} of a step" if jitter else "as logged", f"{rows:,}", verdicts]


def _rows(logs: list[Path]) -> Iterator[bytes]:
    """The header, and then the logs' rows without end. Each log's clock starts again."""
    yield logs[0].read_bytes().splitlines(keepends=True)[0]
    yield from cycle([row for path in logs for row in path.read_bytes().splitlines(keepends=True)[1:]])


def _processor_seconds(pid: int) -> float:
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def _latency(command: list[str], logs: list[Path], *, echoes_header: bool = False) -> list[object]:
    rows, walls, used = _rows(logs), [], []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdin and child.stdout
        child.stdin.write(b"" if echoes_header else next(rows))
        for row in islice(rows, TIMED_ROWS + 1):
            start = time.perf_counter()
            child.stdin.write(row)
            child.stdin.flush()
            child.stdout.readline()
            walls.append(time.perf_counter() - start)
            time.sleep(5e-4)  # as between the rows of a real source. The kernel's count is then up to date
            used.append(_processor_seconds(child.pid))
    return [float(1e3 * np.percentile(times, q)) for times in (walls[1:], np.diff(used)) for q in (50, 99)]


def _soak(command: list[str], logs: list[Path]) -> list[object]:
    rows, sizes, sent = _rows(logs), [], 0
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdin
        for count in (SOAK_ROWS // 100, SOAK_ROWS // 10, SOAK_ROWS):
            child.stdin.writelines(islice(rows, count - sent))
            sent = count
            sizes.append(f"{psutil.Process(child.pid).memory_info().rss / 1e6:.1f}")
    assert child.returncode == 0
    return ["diagnoser", *sizes]


def run(data: Path) -> list[Table]:
    folder = data / "outside-engine/faults"
    return measure(fit_diagnoser(read(folder / "train"), label="fault"), sorted(folder.glob("test/*.csv")))


def measure(diagnoser: Diagnoser, logs: list[Path]) -> list[Table]:
    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for name, watched in ("diagnoser", diagnoser), ("model", diagnoser.model):
            watched.save(path := f"{scratch}/{name}.nc")
            commands[name] = [*PROGRAM, "watch", path]
        times = [[name, *_latency(command, logs)] for name, command in commands.items()]
        times.append(["`cat`", *_latency(["cat"], logs, echoes_header=True)])
        memory = _soak(commands["diagnoser"], logs)
    return [
        Table(
            "The same verdicts",
            f"The default diagnoser of the outside engine, on its {len(logs)} test runs. A row differs if its "
            "`alarm` or its `fault` is not that of `diagnose`.",
            ["Stream", "Rows", "Rows that differ"],
            [_differences(diagnoser, logs, jitter) for jitter in (0, _JITTER)],
        ),
        Table(
            "Time to answer a row",
            f"Milliseconds from writing a row to the command's pipe until its line is read, over {TIMED_ROWS:,} rows "
            "of those runs with their faults, and the processor time that the command used for it. `cat` shows what "
            "the pipes and the machine's other work add.",
            ["Watched", "Median", "99th percentile", "Processor, median", "Processor, 99th percentile"],
            times,
        ),
        Table(
            "Memory",
            "Resident megabytes of the command, after so many rows.",
            ["Watched", "10,000", "100,000", "1,000,000"],
            [memory],
        ),
    ]
