"""Fitted objects in the user's cache folder, named after everything that went into them."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs

from lumen_id._errors import LumenError
from lumen_id._files import Packed, load_arrays, save_arrays
from lumen_id._progress import log

Fitted = TypeVar("Fitted")


def fingerprint(header: Any, arrays: Mapping[str, np.ndarray] | None = None) -> str:
    """A digest of JSON values and named arrays."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted((arrays or {}).items()):
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


@cache
def _package() -> str:
    """A digest of this package's code and data, so that nothing outlives a change to either."""
    root = Path(__file__).parents[1]
    files = [path for path in root.rglob("*") if path.suffix in (".py", ".json", ".npy")]
    return fingerprint(
        None,
        {path.relative_to(root).as_posix(): np.frombuffer(path.read_bytes(), np.uint8) for path in files},
    )


def cached(
    kind: str,
    recipe: Any,
    make: Callable[[], Fitted],
    save: Callable[[Fitted, Path], None],
    load: Callable[[Path], Fitted],
) -> Fitted:
    """What ``make`` gives, from the cache if it has been made for this ``recipe`` of JSON values."""
    folder = Path(os.environ.get("LUMEN_ID_CACHE") or platformdirs.user_cache_path("lumen_id"))
    path = folder / f"{kind}-{fingerprint([recipe, _package()])[:24]}.nc"
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises in a folder that may not be read)
        try:
            return load(path)
        except LumenError:
            log.warning(f"The cached {kind} in {path} is damaged, and is made again.")
    log.info(f"Making the {kind}. This happens once: it is then kept in {folder}")
    fitted = make()
    try:
        save(fitted, path)
    except LumenError as error:
        log.warning(f"{error} Set LUMEN_ID_CACHE to a writable folder, to keep the {kind} for next time.")
    return fitted


def cached_arrays(kind: str, recipe: Any, make: Callable[[], Packed]) -> Packed:
    """The same for a header and arrays, where an object has no file of its own."""
    load = partial(load_arrays, kind=kind, version=1)
    return cached(kind, recipe, make, lambda packed, path: save_arrays(path, kind, 1, *packed), load)
