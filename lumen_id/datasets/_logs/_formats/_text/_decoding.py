"""A file of text, plain or compressed, in blocks, so that memory holds little beyond the numbers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CELL_BYTES, check_size
from lumen_id.datasets._logs._formats._signatures import opener_of
from lumen_id.datasets._settings import Settings

BLOCK = 2**20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ENCODING_SAMPLE = 2**25  # bytes
_UNPACKED_SAMPLE = 2**23  # bytes from which the size of the whole is estimated
_BYTES_A_VALUE = 32  # no format that is read spends more on a number


@dataclass
class Text:
    """``head`` is the first block, ``rest`` the others, and ``size`` about the bytes of all, unpacked."""

    head: str
    rest: Iterator[str]
    size: int
    encoding: str

    def whole(self) -> str:
        """All of it at once, for a format that cannot be read in blocks."""
        check_size(self.size / 2)  # in memory, with its copies, a character takes half as much as a number
        return "".join(chain([self.head], self.rest))


@contextmanager
def open_text(path: Path, settings: Settings) -> Iterator[Text]:
    import chardet

    opener = opener_of(path)
    size = _unpacked_size(path)
    check_size(size / _BYTES_A_VALUE)
    with opener(path, "rb") as raw:
        sample = raw.read(_ENCODING_SAMPLE).rstrip(b"\0\x1a")  # a memory card's unused space is not content
    encoding = (
        settings.encoding
        or chardet.detect(sample, max_bytes=_ENCODING_SAMPLE, include_encodings=_ENCODINGS)["encoding"]
    )
    if encoding is None:
        raise LumenError(
            f"It appears to be binary data of an unknown kind, which starts with {sample[:8]!r}. Export it from "
            "its program as CSV, HDF5 or another format that the manual lists."
        )
    try:
        with opener(path, "rt", encoding=encoding) as file:
            blocks = _blocks(file)
            head = next(blocks, "")
            while len(head.split("\n", 3)) < 4 and (more := next(blocks, "")):
                head += more
            yield Text(head, blocks, size, encoding)
    except UnicodeError as error:
        raise LumenError(
            f"It is not {encoding} text throughout. Name its encoding with --encoding, such as utf-8 or cp1252."
        ) from error


class _Trickle(io.FileIO):
    """Gives few bytes at a time, so that its position tells how many were unpacked."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size, 256) if size and size > 0 else size)


def _unpacked_size(path: Path) -> int:
    size, opener = path.stat().st_size, opener_of(path)
    if opener is open:
        return size
    with _Trickle(path) as raw, opener(raw, "rb") as file:
        unpacked = len(file.read(_UNPACKED_SAMPLE))
        return unpacked if unpacked < _UNPACKED_SAMPLE else unpacked * size // raw.tell()


def _blocks(file: IO[str]) -> Iterator[str]:
    """Whole lines, and whole quoted cells, about a megabyte at a time."""
    total = 0
    while block := file.read(BLOCK):
        rest = file.readline(MAX_CELL_BYTES // 8)
        if len(rest) == MAX_CELL_BYTES // 8:
            raise LumenError(
                f"It has a line of over {len(rest):,} characters. Export it with a row per sample."
            )
        block += rest
        if '"' in block and block.count('"') % 2:
            for _ in range(100):
                block += (line := file.readline(BLOCK))
                if line.count('"') % 2:
                    break
        check_size((total := total + len(block)) / _BYTES_A_VALUE)
        block = block.replace("\0", "") if "\0" in block else block
        yield block.removeprefix("\ufeff").removesuffix("\x1a")
