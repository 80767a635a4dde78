"""The program that holds an FMU, in a process of its own. It imports nothing of lumen_id, so that it starts quickly.

It works in its current folder. Requests and answers are pickles on standard input and output, between this
process and the one that started it. An answer is ``(kind, value)``, of the kind ``busy``, ``done`` or ``failed``.
"""

import io
import os
import pickle
import queue
import shutil
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Place = tuple[str, int]  # a variable's type and value reference

_HEARTBEAT = 0.1  # seconds


class _Variables:
    """Variables of any types, which are read or written with one call for each type."""

    def __init__(self, instance: Any, places: Sequence[Place]) -> None:
        self._instance, self._count = instance, len(places)
        self._groups: dict[str, tuple[list[int], list[int]]] = {}
        for column, (kind, reference) in enumerate(places):
            columns, references = self._groups.setdefault(kind, ([], []))
            columns.append(column)
            references.append(reference)

    def write(self, values: Sequence[float]) -> None:
        for kind, (columns, references) in self._groups.items():
            given = [values[c] if kind.startswith(("Real", "Float")) else round(values[c]) for c in columns]
            getattr(self._instance, f"set{kind}")(references, given)

    def read(self) -> list[float]:
        values = [0.0] * self._count
        for kind, (columns, references) in self._groups.items():
            for column, value in zip(columns, getattr(self._instance, f"get{kind}")(references), strict=True):
                values[column] = float(value)
        return values


class _Host:
    def __init__(self, answer: Callable[[str, Any], None]) -> None:
        self._answer = answer
        self._instance: Any = None

    def unpack(self, content: bytes) -> None:
        import fmpy

        self._folder = str(Path("fmu").resolve())
        zipfile.ZipFile(io.BytesIO(content)).extractall(self._folder)
        self._description = fmpy.read_model_description(self._folder, validate=False)

    def start(
        self, dt: float, starts: dict[Place, float], written: Sequence[Place], read: Sequence[Place]
    ) -> list[float]:
        """Make a new instance, and give its first readings."""
        from fmpy.simulation import instantiate_fmu

        if self._instance is not None:
            self._instance.terminate()
            self._instance.freeInstance()
        self._instance = instance = instantiate_fmu(self._folder, self._description, "CoSimulation")
        self._dt, self._steps, self._last = dt, 0, None
        self._written, self._read = _Variables(instance, written), _Variables(instance, read)
        _Variables(instance, list(starts)).write(list(starts.values()))
        if self._description.fmiVersion == "2.0":
            instance.setupExperiment(startTime=0.0)
        instance.enterInitializationMode()
        instance.exitInitializationMode()
        return self._read.read()

    def advance(self, rows: Sequence[Any]) -> list[list[float]]:
        """Apply each row for one step, and read after it: the standard allows no reading between the two."""
        readings, beat = [], time.monotonic()
        for row in rows:
            if row != self._last:  # setting a variable may restart the FMU's solver
                self._written.write(row)
                self._last = row
            result = self._instance.doStep(self._steps * self._dt, self._dt)
            if isinstance(result, tuple) and result[1]:  # FMI 3's terminateSimulation
                raise RuntimeError("It asked to end the simulation.")
            self._steps += 1
            readings.append(self._read.read())
            if time.monotonic() > beat + _HEARTBEAT:
                self._answer("busy", None)
                beat = time.monotonic()
        return readings


def main() -> None:
    answers, folder = os.fdopen(os.dup(1), "wb"), Path.cwd()
    incoming = os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)  # whatever the FMU prints joins its log
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def answer(kind: str, value: Any) -> None:
        pickle.dump((kind, value), answers)
        answers.flush()

    def listen() -> None:
        """End with the process that started this one, even while the FMU hangs."""
        try:
            while True:
                requests.put(pickle.load(incoming))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    listener, host = threading.Thread(target=listen), _Host(answer)
    listener.start()
    while True:
        method, arguments = requests.get()
        try:
            result = "done", getattr(host, method)(*arguments)
        except Exception as error:
            result = "failed", str(error)
        sys.stdout.flush()
        answer(*result)


if __name__ == "__main__":
    main()
