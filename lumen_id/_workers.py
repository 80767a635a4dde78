"""One mechanism for parallel work: local threads, local processes, or a Dask cluster."""

import os
import pickle
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any, Self, TypeVar

from lumen_id._errors import LumenError, import_extra
from lumen_id._progress import log

Task = TypeVar("Task")
Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_IDLE_SECONDS = 300
_CONNECT_SECONDS = 10
_inside = threading.local()


class Workers:
    """Where independent pieces of work run. Results never depend on this choice.

    Args:
        count: Local cores to use. The default is all of them.
        scheduler: The address of a Dask scheduler, to run there instead.
    """

    def __init__(self, count: int | None = None, *, scheduler: str | None = None) -> None:
        import loky

        if count is not None and count < 1:
            raise LumenError(f"The number of workers must be at least 1, not {count}.")
        self.count = count or loky.cpu_count()
        self.scheduler = scheduler

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, compiled: bool = False
    ) -> Iterator[Result]:
        """Yield ``function(task)`` for each task, in order, with few results held at a time.

        Pass ``compiled=True`` for work that runs without the GIL, which then uses threads and copies nothing.
        Work that is started from within a task runs in that task.
        """
        alone = self.count == 1 or (isinstance(tasks, Sized) and len(tasks) < 2)
        if getattr(_inside, "task", False) or (alone and not self.scheduler):
            yield from map(function, tasks)
            return
        pool = (
            self._cluster if self.scheduler else _threads(self.count) if compiled else _Processes(self.count)
        )
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                pending.append(pool.submit(partial(_run, function, task)))
                if len(pending) > 4 * pool.width:
                    yield pool.result(pending.popleft())
            while pending:
                yield pool.result(pending.popleft())
        except KeyboardInterrupt:
            pool.interrupt()
            raise
        finally:
            for future in pending:
                pool.cancel(future)

    def close(self) -> None:
        """Disconnect from the cluster, if there is one."""
        if "_cluster" in self.__dict__:
            self.__dict__.pop("_cluster").client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Workers, (1,)

    @cached_property
    def _cluster(self) -> "_Pool":
        return _Cluster(str(self.scheduler))


class _Pool:
    """Runs jobs, ``width`` at a time."""

    def __init__(self, executor: Any, width: int) -> None:
        self.executor, self.width = executor, width

    def submit(self, job: Callable[[], Any]) -> Any:
        return self.executor.submit(job)

    def result(self, future: Any) -> Any:
        return future.result()

    def cancel(self, future: Any) -> None:
        future.cancel()

    def interrupt(self) -> None:
        """Stop the jobs that are running, where that is possible."""


@cache
def _threads(count: int) -> _Pool:
    return _Pool(ThreadPoolExecutor(count), count)


class _Processes(_Pool):
    """Local processes, which are kept for the next call."""

    _LOST = "A worker process was killed, most often for lack of memory. Try fewer, such as --workers 1."

    def __init__(self, count: int) -> None:
        import loky

        executor = loky.get_reusable_executor(
            count, timeout=_IDLE_SECONDS, env=_ONE_THREAD, initializer=_serve, initargs=(os.getpid(),)
        )
        super().__init__(executor, count)

    def submit(self, job: Callable[[], Any]) -> Any:
        try:
            with _children_ignore_ctrl_c():
                return self.executor.submit(job)
        except BrokenExecutor as error:
            raise LumenError(self._LOST) from error

    def result(self, future: Any) -> Any:
        from loky.process_executor import TerminatedWorkerError

        try:
            return future.result()
        except TerminatedWorkerError as error:
            raise LumenError(self._LOST) from error

    def interrupt(self) -> None:
        self.executor.shutdown(kill_workers=True)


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


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent process, and end when it does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class _Cluster(_Pool):
    """A Dask cluster. Jobs and results travel as bytes, so that Dask neither searches nor rebuilds them."""

    def __init__(self, address: str) -> None:
        self.address, self.dask = address, import_extra("distributed", "cluster")
        try:
            self.client = self.dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise LumenError(
                f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, "
                "or leave out --scheduler to use the local cores."
            ) from error
        if not self.client.nthreads():
            log.warning("Waiting for a worker. Start one with `dask worker %s`.", address)
            self.client.wait_for_workers(1)
        super().__init__(self.client, sum(self.client.nthreads().values()))
        self._check_releases()

    def submit(self, job: Callable[[], Any]) -> Any:
        import cloudpickle

        if self.client.status != "running":
            raise self._lost()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(_run_packed, cloudpickle.dumps(job), pure=False)

    def result(self, future: Any) -> Any:
        try:
            return pickle.loads(future.result())
        except self.dask.KilledWorker as error:
            raise LumenError(
                f"One task killed several workers of {self.address}, most often for lack of memory. "
                "Raise their --memory-limit."
            ) from error
        except (CancelledError, self.dask.comm.CommClosedError) as error:
            raise self._lost() from error

    def cancel(self, future: Any) -> None:
        with suppress(OSError):
            future.release()

    def _lost(self) -> LumenError:
        return LumenError(f"The Dask scheduler at {self.address} was lost. Start it, and repeat the command.")

    def _check_releases(self) -> None:
        from importlib.metadata import version

        own = version("lumen-id")
        for worker, found in self.client.run(version, "lumen-id", on_error="return").items():
            if found != own and not isinstance(found, OSError):
                self.client.close()
                raise LumenError(
                    f"The Dask worker {worker} lacks lumen_id {own}. Install that release there."
                )


def _run_packed(job: bytes) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(pickle.loads(job)())


def _run(function: Callable[[Task], Result], task: Task) -> Result:
    _inside.task = True
    try:
        return function(task)
    finally:
        _inside.task = False
