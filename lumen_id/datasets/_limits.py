"""How much is read into memory. Larger input is refused before it is loaded."""

import os

from lumen_id._errors import LumenError

MAX_CHANNELS = 10_000
MAX_CELL_BYTES = 2**29  # of a workbook's XML, or of a text file with a line per channel
STORED_IN_MEMORY = 2**27  # bytes; further stored files stay on disk


def max_values() -> int:
    """The most samples times channels in memory: 500 million, or what fills a quarter of this machine's."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    return min(500_000_000, memory // 32)


def check_size(values: float, remedy: str = "Split the log into shorter files.") -> None:
    if values > max_values():
        raise LumenError(
            f"About {values:,.0f} values (samples times channels) are more than the limit of "
            f"{max_values():,}. {remedy}"
        )
