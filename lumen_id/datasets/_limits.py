"""How much is read into memory. Larger input is refused before it is loaded."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from lumen_id._errors import LumenError

MAX_CHANNELS = 10_000
MAX_CELL_BYTES = 2**29  # of a workbook's XML, or of a text file with a line per channel
STORED_IN_MEMORY = 2**27  # bytes; further stored files stay on disk


def machine_memory() -> int:
    """The bytes of memory of this machine, or of this container if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    return min(memory, _container_memory() or memory)


@cache
def _container_memory() -> int | None:
    with suppress(OSError, ValueError):
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return None


def max_values() -> int:
    """The most samples times channels in memory: 500 million, or what fills a quarter of this machine's."""
    return min(500_000_000, machine_memory() // 32)


def check_memory(needed: float, work: str, remedy: str = "Cut it into shorter runs.") -> None:
    """Refuse ``work``, such as "Validating run 'x'", if the bytes it needs are most of the memory."""
    if needed > (limit := 0.75 * machine_memory()):
        raise LumenError(
            f"{work} needs about {needed / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )


def check_channels(count: int) -> None:
    if count > MAX_CHANNELS:
        raise LumenError(
            f"It has {count:,} channels, and the limit is {MAX_CHANNELS:,}. Export fewer of them."
        )


def check_size(values: float, remedy: str = "Split the log into shorter files.") -> None:
    if values > max_values():
        raise LumenError(
            f"About {values:,.0f} values (samples times channels) are more than the limit of "
            f"{max_values():,}. {remedy}"
        )
