"""`export`: a model as a file that another tool loads."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from lumen_id._errors import LumenError, check_choice, import_extra
from lumen_id._files import PathLike, as_path, atomic
from lumen_id.models._export._c import c_sources
from lumen_id.models._export._card import card, check_start
from lumen_id.models._export._fmu import fmu_file
from lumen_id.models._export._matlab import matlab_source
from lumen_id.models._export._onnx import onnx_file
from lumen_id.models._export._targets import to_casadi
from lumen_id.models._model import Model
from lumen_id.models._storage import as_model

Files = dict[Path, bytes]  # the last one describes the channels


def _with_card(model: Model, path: Path, content: bytes) -> Files:
    return {path: content, Path(f"{path}.json"): json.dumps(card(model), indent=2).encode()}


def _torch(model: Model, path: Path) -> Files:
    from lumen_id.models._export._torch import torch_file

    return _with_card(model, path, torch_file(model, program=path.suffix == ".pt2"))


def _casadi(model: Model, path: Path) -> Files:
    # The same text as Function.save writes, which would not notice a full disk.
    serializer = import_extra("casadi", "export").StringSerializer()
    serializer.pack(to_casadi(model))
    return _with_card(model, path, serializer.encode().encode("ascii"))


def _c(model: Model, path: Path) -> Files:
    source, header = c_sources(model, _stem(path, ".c"))
    return {path: source.encode(), path.with_suffix(".h"): header.encode()}


def _fmu(model: Model, path: Path, source_only: bool = False) -> Files:
    return {path: fmu_file(model, _stem(path, ".fmu"), binary=not source_only)}


def _onnx(model: Model, path: Path, float32: bool = False) -> Files:
    return _with_card(model, path, onnx_file(model, float32=float32))


def _matlab(model: Model, path: Path) -> Files:
    return {path: matlab_source(model, _stem(path, ".m")).encode()}


def _stem(path: Path, suffix: str) -> str:
    if path.suffix != suffix:
        raise LumenError(
            f"This export must end in {suffix}. Name it {path.stem or 'model'}{suffix}, not {path}."
        )
    return path.stem


_TARGETS: dict[str, Callable[..., Files]] = {
    "torch": _torch,
    "casadi": _casadi,
    "c": _c,
    "fmu": _fmu,
    "onnx": _onnx,
    "matlab": _matlab,
}


def export(
    model: Model | PathLike, path: PathLike, *, to: str, float32: bool = False, source_only: bool = False
) -> Path:
    """Write a model as C, an FMU, or a file for ONNX, MATLAB, torch or CasADi. None needs lumen_id to run.

    Args:
        to: ``c`` for NAME.c and NAME.h. ``fmu`` for an FMI 2.0 co-simulation FMU. ``onnx``. ``matlab`` for a
            function NAME.m. ``casadi`` for ``casadi.Function.load``. ``torch`` for ``torch.export.load`` if
            ``path`` ends in .pt2, and for ``torch.jit.load`` otherwise.
        float32: For ONNX, single precision in place of double.
        source_only: For an FMU, leave out the binary, so that no C compiler is needed.

    Returns:
        The file that gives the sample time and the channels: the C header, the FMU or the MATLAB function
        itself, or else ``path`` plus .json.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs[:3], inputs=["u_tfv", "u_tov"], outputs=["p_cc"], family="process")
        >>> lumen_id.export(model, "plant.c", to="c").name
        'plant.h'
    """
    check_choice("export target", to, _TARGETS)
    options: dict[str, bool] = {}
    for name, chosen, target in ("float32", float32, "onnx"), ("source_only", source_only, "fmu"):
        if chosen and to != target:
            raise LumenError(f"The option '{name}' is for the target {target} only. Leave it out.")
        options |= {name: True} if chosen else {}
    model = as_model(model)
    model.portable_step()  # a family without one is refused before anything is said about its state
    check_start(model)
    files = _TARGETS[to](model, as_path(path), **options)
    with ExitStack() as writes:  # no file is replaced until all are written
        for target_path, content in files.items():
            writes.enter_context(atomic(target_path)).write_bytes(content)
    return list(files)[-1]
