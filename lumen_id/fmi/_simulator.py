"""An FMU in another process, so that a crash or a hang costs only the run in which it happens."""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.fmi._description import Fmu, Variable

_LEAST_START_SECONDS = 60.0  # for Python to start and the FMU to be unpacked, however short the timeout is
_LOG_BYTES = 400  # of the end of what the FMU printed, for a message


class SimulatorError(LumenError):
    """The FMU crashed, hung or reported an error."""


class Simulator:
    """Runs one simulation after another. Its process starts when it is needed, and anew after any failure.

    Args:
        timeout: Seconds that the FMU may take to initialise, and for each step.
    """

    def __init__(self, fmu: Fmu, timeout: float) -> None:
        self._fmu, self._timeout = fmu, timeout
        self._process: _Process | None = None

    def start(
        self,
        dt: float,
        starts: Mapping[Variable, float],
        written: Sequence[Variable],
        read: Sequence[Variable],
    ) -> np.ndarray:
        """Begin a simulation from these start values, and give the first values of ``read``."""
        if self._process is None:
            self._process = _Process()
            self._call("unpack", self._fmu.content, timeout=max(self._timeout, _LEAST_START_SECONDS))
        self._read = read
        given, *places = ([(v.kind, v.reference) for v in group] for group in (starts, written, read))
        values = dict(zip(given, map(float, starts.values()), strict=True))
        return self._checked([self._call("start", dt, values, *places, timeout=self._timeout)])[0]

    def advance(self, rows: np.ndarray) -> np.ndarray:
        """Take a step under each row of values for ``written``, and give those of ``read`` after each."""
        return self._checked(self._call("advance", rows.tolist(), timeout=self._timeout))

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, *arguments: Any, timeout: float) -> Any:
        assert self._process is not None
        try:
            return self._process.call(method, arguments, timeout)
        except BaseException:
            self.close()
            raise

    def _checked(self, rows: list[list[float]]) -> np.ndarray:
        values = np.reshape(rows, (-1, len(self._read)))
        if len(bad := np.argwhere(~np.isfinite(values))):
            self.close()
            raise SimulatorError(f"The simulator gave {values[*bad[0]]} for '{self._read[bad[0, 1]].name}'.")
        return values


class _Process:
    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="lumen_id-fmu-")
        self._log = Path(folder, "log")
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("_host.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(p).resolve()) for p in sys.path)},
                start_new_session=True,  # Ctrl-C is for this process, and that one ends with it
            )
        self.stop = weakref.finalize(self, _stop, self._child, folder)
        self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=_collect, args=(self._child.stdout, self._answers), daemon=True).start()

    def call(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        assert self._child.stdin is not None
        with suppress(OSError):  # if it has ended, the answer says so
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
        kind = "busy"
        try:
            while kind == "busy":
                kind, value = self._answers.get(timeout=timeout)
            if kind == "done":
                return value
            reason = f"failed: {value}" if kind == "failed" else self._ending(self._child.wait(timeout))
        except (queue.Empty, subprocess.TimeoutExpired):
            reason = f"made no step for {timeout:g} s, and was stopped. If it is only slow, raise 'timeout'."
        raise SimulatorError(f"The simulator {reason}{self._last_words()}")

    @staticmethod
    def _ending(status: int) -> str:
        return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})."

    def _last_words(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _LOG_BYTES))
            words = " ".join(log.read().decode(errors="replace").split())
        return f" Its log ends: {words}" if words else ""


def _collect(stream: IO[bytes], answers: "queue.SimpleQueue[tuple[str, Any]]") -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            answers.put(pickle.load(stream))
    answers.put(("ended", None))


def _stop(child: "subprocess.Popen[bytes]", folder: str) -> None:
    child.kill()
    child.wait()
    with suppress(OSError):
        assert child.stdin is not None
        child.stdin.close()
    shutil.rmtree(folder, ignore_errors=True)
