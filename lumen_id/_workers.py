"""One mechanism for parallel work: local threads, local processes, or a Dask cluster."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, Self, TypeVar

from lumen_id._errors import LumenError, import_extra

Task = TypeVar("Task")
Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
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
        executor, width = self._executor(compiled)
        pending: deque[Future[Result]] = deque()
        try:
            for task in tasks:
                pending.append(executor.submit(_run, function, task))
                if len(pending) > 4 * width:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        """Disconnect from the cluster, if there is one."""
        if "_client" in self.__dict__:
            self.__dict__.pop("_client").close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Workers, (1,)

    def _executor(self, compiled: bool) -> tuple[Executor, int]:
        import loky

        if self.scheduler:
            return self._client.get_executor(pure=False), max(1, sum(self._client.nthreads().values()))
        if compiled:
            return _threads(self.count), self.count
        return loky.get_reusable_executor(self.count, env=_ONE_THREAD), self.count

    @cached_property
    def _client(self) -> Any:
        distributed = import_extra("distributed", "cluster")
        try:
            return distributed.Client(self.scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise LumenError(
                f"No Dask scheduler answers at {self.scheduler}. Start one with `dask scheduler`, "
                "or leave out --scheduler to use the local cores."
            ) from error


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


def _run(function: Callable[[Task], Result], task: Task) -> Result:
    _inside.task = True
    try:
        return function(task)
    finally:
        _inside.task = False
