"""Local processes, with the calling one as one of the workers."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import loky

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers._pool import Pool, run_task

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_IDLE_SECONDS = 300
_PIPE_BYTES = 2**20  # the most that Linux grants by default


@dataclass
class _Ticket:
    function: Callable[[Any], Any]
    task: Any
    future: Future


@dataclass(frozen=True)
class _Packed:
    """A function, with the working folder and the import path that its caller has now."""

    folder: Path
    path: list[str]
    function: bytes

    def unpack(self) -> Callable[[Any], Any]:
        os.chdir(self.folder)
        sys.path[:] = self.path
        return pickle.loads(self.function)


def spawned(count: int, generation: int) -> Any:
    """New interpreters. They are kept for the next work of the same ``generation`` of code."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to resize an executor")  # it waits for those starting
        return loky.get_reusable_executor(
            count,
            timeout=_IDLE_SECONDS,
            env=_ONE_THREAD,
            initializer=_serve,
            initargs=(os.getpid(), generation),
        )


def forked(count: int) -> ProcessPoolExecutor | None:
    """Copies of this process, or None where that is unsafe: off Linux, or while a thread may hold a lock."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return None
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _serve, (os.getpid(), 0))


class Processes(Pool):
    """The caller and ``count - 1`` ``processes``, for one function.

    Whenever the caller would have to wait, it runs a task itself. So work begins at once, and that share of
    it is never copied. A thread stands in for each process, and takes a task only when that one is free.
    """

    def __init__(self, count: int, function: Callable[[Any], Any], processes: Any) -> None:
        self._processes = processes
        _widen_pipe(processes)
        # Packed before the caller runs it, which may change what it refers to.
        self._packed = _Packed(Path.cwd(), list(sys.path), cloudpickle.dumps(function))
        self._open: deque[_Ticket] = deque()
        with _reporting_loss():
            ready = [self._send(_unpack, self._packed) for _ in range(count - 1)]
        # No task waits for a process that has yet to import what the function needs.
        threads = ThreadPoolExecutor(count - 1, initializer=lambda: ready.pop().exception())
        super().__init__(threads, count)

    def submit(self, function: Callable[[Any], Any], task: Any) -> _Ticket:
        self._open.append(ticket := _Ticket(function, task, self.executor.submit(self._run_there, task)))
        return ticket

    def result(self, ticket: _Ticket) -> Any:
        while self._open and not ticket.future.done():
            if (other := self._open.popleft()).future.cancel():
                self._run_here(other)
        if self._open and self._open[0] is ticket:
            self._open.popleft()
        return ticket.future.result()

    def cancel(self, ticket: _Ticket) -> None:
        ticket.future.cancel()

    def interrupt(self) -> None:
        if not isinstance(self._processes, ProcessPoolExecutor):
            self._processes.shutdown(kill_workers=True)

    def _send(self, function: Callable[..., Any], *arguments: Any) -> Future:
        with _children_ignore_ctrl_c():
            return self._processes.submit(function, *arguments)

    def _run_there(self, task: Any) -> Any:
        with _reporting_loss():
            return self._send(_run_packed, self._packed, cloudpickle.dumps(task)).result()

    def _run_here(self, ticket: _Ticket) -> None:
        ticket.future = Future()
        try:
            with one_thread():
                ticket.future.set_result(run_task(ticket.function, ticket.task))
        except Exception as error:
            ticket.future.set_exception(error)


def _widen_pipe(processes: Any) -> None:
    """For each pipeful of a result, its worker waits until the busy caller lets go of the GIL."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError, AttributeError):
            fcntl.fcntl(processes._result_queue._reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


@contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool as error:
        if type(error) is loky.process_executor.BrokenProcessPool:  # something could not be unpickled
            raise
        raise LumenError(
            "A worker process was killed, most often for lack of memory. Try fewer, such as --workers 1."
        ) from error


def _unpack(packed: _Packed) -> None:
    packed.unpack()


def _run_packed(packed: _Packed, task: bytes) -> Any:
    function, argument = packed.unpack(), pickle.loads(task)
    with one_thread():
        return run_task(function, argument)


@contextmanager
def _children_ignore_ctrl_c() -> Iterator[None]:
    """Processes that start in this block inherit a signal mask, which guards them until `_serve` runs."""
    from multiprocessing import resource_tracker

    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # starting it would lift the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(parent: int, generation: int) -> None:
    """Leave Ctrl-C to the parent process, and end when it does. loky starts anew when the arguments differ."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the command's handler, and its notices
    log.setLevel(logging.WARNING)
    threading.Thread(target=watch, daemon=True).start()
