"""`watch`: an answer for each row of a stream."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from lumen_id._arguments import number
from lumen_id._errors import DivergenceError, LumenError
from lumen_id._files import PathLike, as_path, check_writable
from lumen_id._progress import log
from lumen_id.datasets.internal import ChannelMap, Placed, Settings, Stream, load_settings
from lumen_id.live._source import arriving
from lumen_id.live._watchers import Answer, Watched, Watcher, watcher_of

_SILENT_SAMPLES, _SILENT_SECONDS = 10, 2.0  # a source is silent after the longer of these
_UNUSED = ("late", "jump", "damaged")


def watch(
    watched: Watched,
    rows: Iterable[str] | PathLike | None = None,
    *,
    channel_map: ChannelMap | None = None,
    flag: str | None = None,
    factors: str = "auto",
    follow: bool = False,
    record: PathLike | None = None,
    silence: float | None = None,
) -> Iterator[Answer]:
    """Yield an answer for each row of a CSV stream, as soon as the row has arrived.

    Args:
        watched: A diagnoser, a model, a controller or a policy, or its file.
        rows: Lines of text, of which the first is the header, or a file of them. The default is standard input.
        channel_map: As for `read`.
        flag: For a diagnoser, as for `diagnose`.
        factors: For a model, as for `track`.
        follow: At the end of the file ``rows``, wait for it to grow.
        record: A file to which every line is appended as it came.
        silence: Also yield an answer of the status ``silent`` each time that so many seconds pass without a
            line. Otherwise a silent source is only logged.

    Yields:
        JSON values: ``time``, ``row_status`` and ``row_note``; then the columns of `diagnose` for a diagnoser,
        those of `track` for a model, or the commands and ``degraded`` for a controller or a policy.
    """
    settings, lines = load_settings(channel_map), Path(rows) if isinstance(rows, str | os.PathLike) else rows
    if isinstance(lines, Path) and not lines.exists():
        raise LumenError(f"There is no file {rows}. Check the path, or start its logger first.")
    if follow and not isinstance(lines, Path):
        raise LumenError("Only a file can be followed. Give its path as the rows.")
    if record is not None:
        check_writable(record := as_path(record))
        used = [Path(path) for path in (lines, watched, channel_map) if isinstance(path, str | os.PathLike)]
        files = [path.stat() for path in used if path.exists()] + ([os.fstat(0)] if rows is None else [])
        if record.exists() and any(os.path.samestat(record.stat(), file) for file in files):
            raise LumenError(f"This command already uses {record}, and would change it. Choose another name.")
    if silence is not None:
        number("The option 'silence', in seconds,", silence, 0.01, 1e6)
    return _Session(watcher_of(watched, flag, factors), settings).answers(lines, follow, record, silence)


class _Session:
    def __init__(self, watcher: Watcher, settings: Settings) -> None:
        self.watcher, self.settings = watcher, settings
        self._stream, self._counts = Stream(watcher.wanted, watcher.dt, settings), Counter[str]()
        self._told = set[str]()  # the statuses of which a note has been logged
        self._last = watcher.first_answer()
        self._start = self._time = math.nan  # of the watcher's run, and of the last row that it was given
        self._skipped = 0.0  # seconds from the start of the stream's run to that of the watcher's

    def answers(
        self, rows: Iterable[str] | Path | None, follow: bool, record: Path | None, silence: float | None
    ) -> Iterator[Answer]:
        patience, quiet = silence or max(_SILENT_SAMPLES * self.watcher.dt, _SILENT_SECONDS), 0
        encoding = self.settings.encoding or "utf-8"
        with ExitStack() as stack:
            if record:
                record.parent.mkdir(parents=True, exist_ok=True)
            copy = stack.enter_context(record.open("a", encoding="utf-8")) if record else None
            lines = arriving(rows, follow=follow, encoding=encoding, patience=patience, record=copy)
            for line in stack.enter_context(closing(lines)):
                if line is None:
                    note = f"The source has been silent for {(quiet := quiet + 1) * patience:g} s."
                    if quiet == 1:
                        log.warning("%s", note)
                    if silence:
                        yield _answer(math.nan, "silent", note, self.watcher.unanswered(self._last))
                    continue
                if quiet:
                    log.warning("The source is back.")
                    quiet = 0
                if (placed := self._stream.take(line)) is not None:
                    if placed.status == "restart":
                        yield from self._ending()
                    yield self._answer(placed)
        self._stream.check_header()
        yield from self._ending()
        if unused := [f"{self._counts[status]:,} {status}" for status in _UNUSED if self._counts[status]]:
            log.warning(
                "Of %s rows, these could not be used: %s.", f"{self._counts.total():,}", ", ".join(unused)
            )

    def _ending(self) -> Iterator[Answer]:
        """A diagnoser of a repeated sequence judges the last phase only once it knows that the run is over."""
        if columns := self.watcher.finish(self._start):
            yield _answer(self._time, "end", "The end of the run changes its verdict.", columns)

    def _answer(self, placed: Placed) -> Answer:
        time, status, samples, note = placed
        if status == "restart":
            self.watcher.reset()
            self._skipped = 0.0
        if samples:
            self._start, self._time = self._stream.grid.start + self._skipped, time
            try:
                self._last = self.watcher.step(samples, self._start)
                note = note or self.watcher.remark()
            except DivergenceError as error:
                self.watcher.reset()
                self._skipped = time + self.watcher.dt - self._stream.grid.start
                self._last, status, note = self.watcher.unanswered(self._last), "restart", str(error)
        self._counts[status] += 1
        if note and status not in self._told:
            self._told.add(status)
            log.warning(
                "Row %d (%s): %s Only the answers note further such rows.", self._counts.total(), status, note
            )
        return _answer(
            time, status, note, self.watcher.unanswered(self._last) if status in _UNUSED else self._last
        )


def _answer(time: float, status: str, note: str, columns: Answer) -> Answer:
    return {"time": time if math.isfinite(time) else None, "row_status": status, "row_note": note, **columns}
