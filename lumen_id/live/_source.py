"""Where lines come from: standard input, a growing file, or the caller. A thread waits for them."""

import io
import os
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from lumen_id._errors import LumenError
from lumen_id.datasets.internal import LONGEST_LINE

_POLL_SECONDS = 0.005  # between looks at a file that has not grown, or at a queue that is full
_WAITING_LINES = 256  # beyond these, the source waits, so that memory stays flat


class _GrowingFile(io.RawIOBase):
    """A file that has no end until ``stopped`` is set. If it is cut short or replaced, it is read from its start."""

    def __init__(self, path: Path, stopped: threading.Event) -> None:
        self._path, self._file, self._stopped = path, io.FileIO(path), stopped

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        while not (count := self._file.readinto(buffer)):
            if self._stopped.wait(_POLL_SECONDS):
                return 0
            with suppress(FileNotFoundError):
                now, own = self._path.stat(), os.fstat(self._file.fileno())
                drained = self._file.tell() >= own.st_size
                if now.st_size < self._file.tell() or (drained and not os.path.samestat(now, own)):
                    self._file, old = io.FileIO(self._path), self._file
                    old.close()
                    buffer[:1] = b"\n"  # the old file's last line may have no end
                    return 1
        return count

    def close(self) -> None:
        with suppress(AttributeError):
            self._file.close()
        super().close()


def _lines(raw: io.RawIOBase, encoding: str) -> Iterator[str]:
    """No buffered reader lies between: Python could not exit while a thread waits inside one."""
    with io.TextIOWrapper(raw, encoding, "replace") as text:  # type: ignore[type-var]
        while line := text.readline(LONGEST_LINE):
            rest = line
            while len(rest) == LONGEST_LINE and not rest.endswith("\n"):
                rest = text.readline(LONGEST_LINE)
            yield line


def arriving(
    rows: Iterable[str] | Path | None, *, follow: bool, encoding: str, patience: float, record: IO[str] | None
) -> Generator[str | None, None, None]:
    """Each line as it comes, and None whenever ``patience`` seconds pass without one."""
    stopped = threading.Event()
    if rows is None:
        rows = _lines(io.FileIO(0, closefd=False), encoding)
    elif isinstance(rows, Path):
        rows = _lines(_GrowingFile(rows, stopped) if follow else io.FileIO(rows), encoding)
    waiting: queue.SimpleQueue[str | BaseException] = queue.SimpleQueue()

    def read(lines: Iterable[str]) -> None:
        try:
            for line in lines:
                if not isinstance(line, str):
                    raise LumenError(f"Give each row as a line of text, not as {line!r:.60}.")
                waiting.put(line)
                while waiting.qsize() >= _WAITING_LINES and not stopped.wait(_POLL_SECONDS):
                    pass
                if stopped.is_set():
                    return
            waiting.put(StopIteration())
        except BaseException as error:
            waiting.put(error)

    threading.Thread(target=read, args=(rows,), daemon=True).start()
    try:
        while True:
            try:
                line = waiting.get(timeout=patience)
            except queue.Empty:
                yield None
                continue
            if isinstance(line, StopIteration):
                return
            if isinstance(line, BaseException):
                raise line
            if record is not None:
                print(line.removesuffix("\n"), file=record, flush=True)
            yield line
    finally:
        stopped.set()
