"""The cache of compiled code.

numba's own cache watches only the file of the cached function, so after an upgrade or an edit it would run
old copies of whatever that function calls. It also raises on a full disk or a damaged file. Here an entry is
valid for one content of the source, and an entry that cannot be read or written is simply compiled.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys

from lumen_id._progress import is_watched, log

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from (lumen_id[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_EXPORT = re.compile(rb"^from (\.[\w.]+) import \(?\s*(\w+)", re.MULTILINE)


def _name(file: Path) -> str:
    return ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@cache
def _sources() -> dict[str, bytes]:
    """The text of each module of the package, by name."""
    return {_name(file): file.read_bytes() for file in _PACKAGE.rglob("*.py")}


@cache
def _origins() -> dict[str, str]:
    """The module behind each name that an interface loads on first use."""
    return {
        f"{_name(stub)}.{name.decode()}": _name(stub.parent) + module.decode()
        for stub in _PACKAGE.rglob("*.pyi")
        for module, name in _EXPORT.findall(stub.read_bytes())
    }


@cache
def _imported(module: str) -> set[str]:
    """The modules that one imports at its top level."""
    found = set()
    for source, names in _IMPORT.findall(_sources()[module]):
        dotted = [f"{source.decode()}.{name}" for name in re.findall(r"\w+", names.decode())]
        found |= {source.decode(), *(_origins().get(name, name) for name in dotted)}
    return found & _sources().keys()


@cache
def source_key(module: str) -> str:
    """A hash of all the source that can end up in a module's machine code.

    That is the module, what it imports directly or not, and the modules that teach numba new types. For a
    module outside the package it is the whole package.
    """
    sources = _sources()
    reached, waiting = set[str](), {module} if module in sources else set(sources)
    while waiting:
        reached |= waiting
        waiting = {other for name in waiting for other in _imported(name)} - reached
    digest = hashlib.sha256()
    for name in sorted(reached | _extensions()):
        digest.update(sources[name])
    return digest.hexdigest()


@cache
def _extensions() -> frozenset[str]:
    return frozenset(name for name, text in _sources().items() if b"\nfrom numba.extending " in text)


class _Entries(IndexDataCacheFile):
    """One function's files. Each entry repeats its key, since the index and the code are written apart."""

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):
            super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # what a damaged file raises cannot be foreseen
            stamp, own_key, data = super().load(key)
            return data if (stamp, own_key) == (self._source_stamp, key) else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return super()._load_index()
        return {}


class ContentCache(FunctionCache):
    """numba's cache, in numba's places, keyed on `source_key`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), source_key(function.__module__)
        self._cache_file = _Entries(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Stored code needs numba's runtime, but not the compiler's tables, which take far longer to load."""
        rtsys.initialize(target_context)
        if (code := self._load_overload(sig, target_context)) is None and is_watched():
            _announce()
        return code


class LazyCache:
    """A cache that is opened at its first use. A program calls few of the functions that it imports."""

    def __init__(self, function: Callable[..., Any], kind: type[ContentCache] = ContentCache) -> None:
        self._function, self._kind = function, kind
        _sources()  # as they are at the import, and not after a later edit

    @cached_property
    def _opened(self) -> Any:
        with suppress(RuntimeError):  # no folder is writable
            return self._kind(self._function)
        return NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)


@cache
def _announce() -> None:
    log.warning("Compiling for this computer. That happens once for each feature, and takes up to a minute.")
