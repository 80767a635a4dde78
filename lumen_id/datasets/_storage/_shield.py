"""HDF5 can crash if a write fails under it. These hold back a full disk and Ctrl-C until it is done."""

import io
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class PatientFile(io.FileIO):
    """Raises a write error only when it is closed. Until then it keeps in memory what the disk refused."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._refused: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        start = self.tell()
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        if rest:
            self._refused.append((start, bytes(whole)))
            self.seek(start + len(whole))
        elif len(whole) > 2**19 and hasattr(os, "posix_fadvise"):  # let the disk start on it now
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), start, len(whole), os.POSIX_FADV_DONTNEED)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self.tell()
        count = super().readinto(target) or 0
        if not self._refused:
            return count
        target[count:] = bytes(len(target) - count)
        for offset, data in self._refused:
            low, high = max(start, offset), min(start + len(target), offset + len(data))
            if low < high:
                target[low - start : high - start] = data[low - offset : high - offset]
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return self.tell()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self.error:
            raise self.error


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Let a Ctrl-C take effect only after the block."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *details: received.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
