"""The processor time and peak memory of one call, measured in a forked process so that calls do not mix."""

import io
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from multiprocessing.connection import Connection

from lumen_id.cli import main

PROGRAM = [sys.executable, "-c", "import sys; from lumen_id.cli import main; sys.exit(main())"]


@dataclass(frozen=True)
class Cost:
    """``megabytes`` is the peak resident memory, beyond what the process held before the call."""

    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.{2 if self.seconds < 10 else 1}f} s, {self.megabytes:,.0f} MB"


def command(line: str) -> None:
    """Run a ``lumen-id`` command in this process, silently."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        status = main(line.split())
    if status:
        raise RuntimeError(f"lumen-id {line}: {messages.getvalue()}")


def cost(call: Callable[[], object]) -> Cost:
    """What ``call`` costs. This needs Linux."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure, args=(call, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


def _measure(call: Callable[[], object], sender: Connection) -> None:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    call()
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sender.send(Cost(seconds, (peak - before) * 1024 / 1e6))
