"""Work on a Dask cluster."""

import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import cloudpickle

from lumen_id._errors import LumenError, import_extra
from lumen_id._progress import log
from lumen_id._workers._pool import Pool, run_task

_CONNECT_SECONDS = 10


class Cluster(Pool):
    """A Dask cluster. Tasks and results travel as bytes, so that Dask neither searches nor rebuilds them."""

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

    def submit(self, function: Callable[[Any], Any], task: Any) -> Any:
        if self.client.status != "running":
            raise self._lost()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(_run_packed, cloudpickle.dumps((function, task)), pure=False)

    def result(self, ticket: Any) -> Any:
        try:
            return pickle.loads(ticket.result())
        except self.dask.KilledWorker as error:
            raise LumenError(
                f"One task killed several workers of {self.address}, most often for lack of memory. "
                "Raise their --memory-limit."
            ) from error
        except (CancelledError, self.dask.comm.CommClosedError) as error:
            raise self._lost() from error

    def cancel(self, ticket: Any) -> None:
        with suppress(OSError):
            ticket.release()

    def _lost(self) -> LumenError:
        return LumenError(f"The Dask scheduler at {self.address} was lost. Start it, and repeat the command.")

    def _check_releases(self) -> None:
        own = version("lumen-id")
        for worker, found in self.client.run(version, "lumen-id", on_error="return").items():
            if found != own and not isinstance(found, OSError):
                self.client.close()
                raise LumenError(
                    f"The Dask worker {worker} lacks lumen_id {own}. Install that release there."
                )


def _run_packed(job: bytes) -> bytes:
    return cloudpickle.dumps(run_task(*pickle.loads(job)))
