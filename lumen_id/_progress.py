"""Notices go to the ``lumen_id`` logger, which the commands print to stderr. Progress bars go to a person."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

Item = TypeVar("Item")

log = logging.getLogger("lumen_id")
_DELAY = 1.0  # seconds of work before a bar appears
_BAR = "{desc}: {percentage:3.0f} % |{bar}| {elapsed}, about {remaining} left"
_bars: list[Any] = []  # those that are open, the innermost last


def printable(text: str) -> str:
    """Text that can be stored and printed. A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_make_printable)


def _in_worker() -> bool:
    processes = sys.modules.get("multiprocessing")
    return bool(processes and processes.parent_process())


def is_watched() -> bool:
    """Whether a person sees this work: it is that of the main thread, in a terminal or a notebook."""
    if threading.current_thread() is not threading.main_thread() or _in_worker():
        return False
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress_bar(description: str, total: float) -> Iterator[None]:
    """Show how much of ``total`` the calls of `advance` within this block have done, and the time left."""
    if not is_watched():
        yield
        return
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # no thread of its own, which would keep workers from being forked

    with Bar(desc=description, total=total, bar_format=_BAR, delay=_DELAY, leave=False, smoothing=0) as bar:
        _bars.append(bar)
        try:
            yield
        finally:
            _bars[:] = (other for other in _bars if other is not bar)


def advance(amount: float = 1) -> None:
    """Move the innermost bar, up to its end."""
    if _bars and is_watched():
        _bars[-1].update(min(amount, _bars[-1].total - _bars[-1].n))


def with_progress(description: str, items: Iterable[Item], total: int) -> Iterator[Item]:
    """``items``, under a bar."""
    with progress_bar(description, total) if total > 1 else nullcontext():
        for item in items:
            if total > 1:
                advance()
            yield item


def above_bars() -> AbstractContextManager[None]:
    """What is printed within this block does not run into a bar."""
    return _bars[-1].external_write_mode(sys.stderr) if _bars and not _in_worker() else nullcontext()
