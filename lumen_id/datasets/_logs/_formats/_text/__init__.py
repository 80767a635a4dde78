"""Logs that are text: delimited tables, and the formats of LabVIEW, EcosimPro, oscilloscopes and JSON."""

import re
from pathlib import Path

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._formats._text._decoding import open_text
from lumen_id.datasets._logs._formats._text._delimited import read_delimited
from lumen_id.datasets._logs._formats._text._ecosim import read_ecosim
from lumen_id.datasets._logs._formats._text._json import read_json_lines
from lumen_id.datasets._logs._formats._text._lvm import read_lvm
from lumen_id.datasets._logs._formats._text._scope import SCOPE_READERS
from lumen_id.datasets._logs._formats._text._wrapped import WRAPPED_READERS
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._settings import Settings

_TOP = 2**14  # characters in which a format shows itself
_READERS = {
    r"\ALabVIEW Measurement": read_lvm,
    r"^#(Group|Calc|Status) *= ": read_ecosim,
    r'(?s)\A\s*\[?\s*\{\s*"|^\{\s*"[^\n]*\}\s*^\{\s*"': read_json_lines,
    **SCOPE_READERS,
    **WRAPPED_READERS,
}
_NOT_READ = {
    r"(?i)\s*<(\?xml|!doctype|html|table|svg)": "an XML or HTML document. Export its table as CSV",
    r"\s*\{'": "Python's printed dictionaries, which are not JSON. Write the lines with json.dumps",
    r'(.*\n)*?([^\n\t;{"#%]+ \{"\w.*\}\n){3}': "JSON lines with text in front. Remove all before each {",
    r"version https://git-lfs": "a Git LFS pointer in place of the log. Fetch the log with git lfs pull",
    r"#1\s+(#.*\s+)*char Aclass": "a Dymola file in text form. Store the result as a binary .mat file",
    r" +-1 *\n +(15|58|151|164)b?\s": "a Universal File (UFF). Export its channels as CSV",
    r"date .*\nbase (hex|dec)": "a Vector log of bus frames. Decode its signals, and export them as MDF or CSV",
}


def read_text(path: Path, settings: Settings) -> Recording:
    """Read text in the format that its first lines show."""
    with open_text(path, settings) as text:
        top = text.head[:_TOP]
        for start, kind in _NOT_READ.items():
            if re.match(start, top):
                raise LumenError(f"It appears to be {kind}.")
        readers = (read for sign, read in _READERS.items() if re.search(sign, top, re.MULTILINE))
        recording = next(readers, read_delimited)(text, settings)
    recording.metadata["encoding"] = text.encoding
    return recording
