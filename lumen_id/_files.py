"""Atomic writes, and the versioned netCDF container that every stored object uses."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lumen_id._errors import LumenError

if TYPE_CHECKING:
    import numpy as np

PathLike = str | os.PathLike[str]
Packed = tuple[dict[str, Any], dict[str, "np.ndarray"]]  # a stored object: its JSON header and its arrays

_unfinished: set[Path] = set()


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise LumenError(
            f"A path is needed here, not a {type(path).__name__}. Check the order of the arguments."
        )
    return Path(path)


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only once the block has finished.

    A link is followed, and a file that is replaced keeps its permissions.
    """
    check_writable(as_path(path))
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{os.urandom(6).hex()}.part{Path(path).suffix}")
    _unfinished.add(scratch)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(OSError):
            scratch.chmod(target.stat().st_mode & 0o777)
        scratch.replace(target)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise LumenError(f"Cannot write {path}: {reason}. Free some space or choose another path.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
        _unfinished.discard(scratch)


def discard_unfinished() -> None:
    """Remove the scratch files of all writes in progress, before the process ends abruptly."""
    for scratch in list(_unfinished):
        with suppress(OSError):
            scratch.unlink()


def check_writable(path: PathLike) -> None:
    """Refuse an output path now, rather than after minutes of work. Only a plain file is ever replaced."""
    target = Path(os.path.realpath(path))
    try:
        folder = next(parent for parent in target.parents if parent.exists())
        free = not target.exists() or (target.is_file() and os.access(target, os.W_OK))
        allowed = free and folder.is_dir() and os.access(folder, os.W_OK)
    except (OSError, StopIteration):
        allowed = False
    if not allowed:
        raise LumenError(f"Cannot write {path}. Name a plain file in a folder that you may write to.")


def stamp(kind: str, version: int) -> dict[str, Any]:
    """The global attributes that mark a netCDF file as ours."""
    return {"lumen_id_kind": kind, "lumen_id_format": version}


def kind_of(path: PathLike) -> str:
    """What a file of ours holds, such as ``model``. For any other it is empty, and a loader says what is wrong."""
    import h5netcdf

    with suppress(OSError), h5netcdf.File(path, "r") as file:
        return str(file.attrs.get("lumen_id_kind", ""))
    return ""


def check_stamp(path: PathLike, attributes: Mapping[str, Any], kind: str, version: int) -> None:
    """Refuse a file of another kind, or one from a later release."""
    found = attributes.get("lumen_id_kind")
    if found != kind:
        holds = f"holds a lumen_id {found} file" if found else "was not written by lumen_id"
        raise LumenError(
            f"{path} {holds}, but a {kind} file is needed here. Check the order of the arguments."
        )
    if int(attributes["lumen_id_format"]) > version:
        raise LumenError(
            f"{path} has {kind} format {attributes['lumen_id_format']}, and this release reads up to "
            f"format {version}. Upgrade lumen_id."
        )


def save_arrays(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, "np.ndarray"]
) -> None:
    """Store a JSON header and named numeric arrays, with checksums, as one netCDF file."""
    import h5netcdf
    import numpy as np

    # Built in memory, because HDF5 can crash when the disk fills under it.
    contents = io.BytesIO()
    with h5netcdf.File(contents, "w") as file:
        file.attrs.update(stamp(kind, version))
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for name, array in {"header": text, **arrays}.items():
            axes = {f"{name}_{axis}": size for axis, size in enumerate(array.shape)}
            file.dimensions.update(axes)
            file.create_variable(name, tuple(axes), data=array, fletcher32=bool(array.ndim and array.size))
    with atomic(path) as scratch:
        scratch.write_bytes(contents.getbuffer())


def load_arrays(path: PathLike, kind: str, version: int, contents: io.BytesIO | None = None) -> Packed:
    """Read what `save_arrays` stored, or the ``contents`` of such a file that lies within that one."""
    import h5netcdf
    import numpy as np

    if not as_path(path).is_file():
        raise LumenError(f"There is no {kind} file at {path}. Check the path.")
    with reading(path, kind), h5netcdf.File(contents or path, "r") as file:
        check_stamp(path, file.attrs, kind, version)
        arrays = {name: np.asarray(variable[...]) for name, variable in file.variables.items()}
        return json.loads(arrays.pop("header").tobytes()), arrays


class NewerPartError(LumenError):
    """A part of a file needs a later release. `reading` adds the file's name."""


def embed(whole: Packed, name: str, version: int, part: Packed) -> None:
    """Store one packed object within another, with its own format version."""
    header, arrays = whole
    header[name], own = part
    header.setdefault("formats", {})[name] = version
    arrays.update({f"{name}_{key}": array for key, array in own.items()})


def embedded(whole: Packed, name: str, version: int) -> Packed:
    """What `embed` stored, unless it is of a later format. A part that states none has format 1."""
    header, arrays = whole
    if (found := header.get("formats", {}).get(name, 1)) > version:
        raise NewerPartError(
            f"Its {name} has format {found}, and this release reads up to format {version}. Upgrade lumen_id."
        )
    return header[name], with_prefix(arrays, f"{name}_")


def with_prefix(arrays: Mapping[str, "np.ndarray"], prefix: str) -> dict[str, "np.ndarray"]:
    """The arrays whose names start with ``prefix``, without it."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn whatever a damaged file raises into one clear error."""
    try:
        yield
    except NewerPartError as error:
        raise LumenError(f"{path} is from a later release. {error}") from error
    except LumenError:
        raise
    except (OSError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise LumenError(
            f"{path} is damaged or is not a {kind} file ({error}). Restore it from a copy, or make it again."
        ) from error
