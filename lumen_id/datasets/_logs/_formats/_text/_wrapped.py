"""Delimited tables with something around each line: a serial monitor's stamp, or the brackets of a JSON list."""

import re
from collections.abc import Callable
from dataclasses import replace

from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._logs._formats._text._delimited import read_delimited, top_rows
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._settings import Settings

_MONITOR_STAMP = r"^\[?((?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(?:\.\d+)?)(?: ->|\]) "
_JSON_LIST = r"^\[(.*)\],? *$"


def _changed(text: Text, change: Callable[[str], str]) -> Text:
    return replace(text, head=change(text.head), rest=map(change, text.rest))


def _read_serial_monitor(text: Text, settings: Settings) -> Recording:
    """A terminal puts ``12:00:01.250 -> `` or ``[12:00:01.250] `` before each line, the header included."""
    stamp, before_words = (re.compile(_MONITOR_STAMP + end, re.MULTILINE) for end in ("", "(?=[A-Za-z])"))
    _, delimiter = top_rows(replace(text, head=stamp.sub("", text.head)))
    text = _changed(
        text, lambda block: stamp.sub(rf'"\1"{delimiter}', before_words.sub(f"time{delimiter}", block))
    )
    return read_delimited(text, settings)


def _read_json_lists(text: Text, settings: Settings) -> Recording:
    return read_delimited(
        _changed(text, lambda block: re.sub(_JSON_LIST, r"\1", block, flags=re.MULTILINE)), settings
    )


WRAPPED_READERS = {  # by what their first lines show
    rf"{_MONITOR_STAMP} *[-+\d].*\n+{_MONITOR_STAMP}": _read_serial_monitor,
    rf"{_JSON_LIST}\n\[[-\d\"].*,.*\],? *$": _read_json_lists,
}
