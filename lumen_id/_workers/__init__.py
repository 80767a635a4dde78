"""One mechanism for parallel work: local threads, local processes, or a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self, TypeVar

from lumen_id._arguments import whole_number
from lumen_id._progress import log
from lumen_id._workers._pool import Pool, inside_task

Task = TypeVar("Task")
Result = TypeVar("Result")


class Workers:
    """Where independent pieces of work run. Results never depend on this choice.

    Args:
        count: Local cores to use. The default is all of them.
        scheduler: The address of a Dask scheduler, to run there instead.
    """

    def __init__(self, count: int | None = None, *, scheduler: str | None = None) -> None:
        import loky

        self.count = loky.cpu_count() if count is None else whole_number("workers", count, 1)
        self.scheduler = scheduler

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, compiled: bool = False
    ) -> Iterator[Result]:
        """Yield ``function(task)`` for each task, in order, with few results held at a time.

        Pass ``compiled=True`` for work that runs without the GIL, which then uses threads and copies nothing.
        Work that is started from within a task runs in that task.
        """
        alone = self.count == 1 or (isinstance(tasks, Sized) and len(tasks) < 2)
        if inside_task() or (alone and not self.scheduler):
            yield from map(function, tasks)
            return
        pool = self._remote if self.scheduler else self._local(function, compiled)
        if pool is None:
            yield from map(function, tasks)
            return
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                pending.append(pool.submit(function, task))
                if len(pending) > 4 * pool.width:
                    yield pool.result(pending.popleft())
            while pending:
                yield pool.result(pending.popleft())
        except KeyboardInterrupt:
            pool.interrupt()
            raise
        finally:
            for ticket in pending:
                pool.cancel(ticket)

    def close(self) -> None:
        """Disconnect from the cluster, if there is one."""
        if "_remote" in self.__dict__:
            self.__dict__.pop("_remote").client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Workers, (1,)

    def _local(self, function: Callable[[Any], Any], compiled: bool) -> Pool | None:
        if compiled:
            return Pool(ThreadPoolExecutor(self.count), self.count)
        from lumen_id._workers._processes import Processes

        processes = self._processes()
        return Processes(self.count, function, processes) if processes else None

    def _processes(self) -> Any:
        from lumen_id._workers._code import LOADED
        from lumen_id._workers._processes import spawned

        if edited := LOADED.survey():
            log.warning(
                f"The module {edited} has changed on disk since it was imported, so other processes would run "
                "other code. The work stays in this one until you reload that module or restart Python."
            )
            return None
        return spawned(self.count - 1, LOADED.generation)

    @cached_property
    def _remote(self) -> Pool:
        from lumen_id._workers._cluster import Cluster

        return Cluster(str(self.scheduler))


class ForkedWorkers(Workers):
    """Workers that start as copies of the caller, with its imports and its compiled code, where that is safe.

    It is for commands that run neither a user's code nor torch, whose native threads may not survive a fork.
    """

    _forks: Any = None

    def close(self) -> None:
        super().close()
        if self._forks:
            self.__dict__.pop("_forks").shutdown(cancel_futures=True)

    def _processes(self) -> Any:
        from lumen_id._workers._processes import forked

        self._forks = self._forks or forked(self.count - 1)
        return self._forks or super()._processes()


def as_workers(workers: Workers | int | None) -> Workers:
    """``workers`` itself, or that many local cores. The default is all of them."""
    return workers if isinstance(workers, Workers) else Workers(workers)
