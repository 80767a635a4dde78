"""Progress and notices. They go to the ``lumen_id`` logger, which the commands print to stderr."""

import logging

log = logging.getLogger("lumen_id")


def printable(text: str) -> str:
    """Text that can be stored and printed. A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_make_printable)
