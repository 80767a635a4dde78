"""Handing a model to torch, CasADi and python-control."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import check_choice, import_extra
from lumen_id._files import PathLike, atomic, stamp
from lumen_id.models._export._equations import equations
from lumen_id.models._model import Model
from lumen_id.models._storage import as_model

if TYPE_CHECKING:
    from lumen_id.models._export._torch import TorchModel

EXPORT_FORMAT = 1


def to_torch(model: Model | PathLike) -> "TorchModel":
    """A float64 ``torch.nn.Module``: ``next_state, outputs = module(state, inputs)``, a row per batch entry.

    The state is the model's own delay-augmented one. ``inputs`` holds the commands, then the health inputs.
    """
    from lumen_id.models._export._torch import TorchModel

    return TorchModel(as_model(model))


def to_casadi(model: Model | PathLike) -> Any:
    """A ``casadi.Function`` from the columns ``state`` and ``inputs`` to ``next_state`` and ``outputs``.

    The state is the model's own delay-augmented one. ``inputs`` holds the commands, then the health inputs.
    """
    casadi = import_extra("casadi", "export")
    model = as_model(model)
    written = equations(model)
    constants = {
        name: array.tolist() if array.ndim == 1 else casadi.sparsify(casadi.DM(array))
        for name, array in written.constants.items()
    }
    state = casadi.SX.sym("state", int(model.delay_lines[-1]))
    inputs = casadi.SX.sym("inputs", len(model.ports.inputs))
    results = written.step(constants, state.T, inputs.T, casadi.hcat)
    columns = [casadi.densify(casadi.vec(result)) for result in results]
    return casadi.Function("step", [state, inputs], columns, ["state", "inputs"], ["next_state", "outputs"])


def to_control(model: Model | PathLike, *, inputs: ArrayLike | None = None, linear: bool = True) -> Any:
    """A discrete-time python-control system with the model's signal names, dead times included.

    Args:
        inputs: Where to linearise: at rest under these inputs. The default is nominal. A point
            without an equilibrium is refused.
        linear: True gives a ``StateSpace`` of deviations from that point. False gives a
            ``NonlinearIOSystem`` that steps the model itself.
    """
    control = import_extra("control", "export")
    model = as_model(model)
    ports = model.ports
    # python-control reads a dot as the border between a system's name and a signal's.
    input_names, output_names = (
        [c.name.replace(".", "_") for c in group] for group in (ports.inputs, ports.outputs)
    )
    if linear:
        rest = model.equilibrium(inputs)
        slopes = model.linearize(rest.state, rest.inputs)
        return control.ss(
            slopes.a, slopes.b, slopes.c, slopes.d, ports.dt, inputs=input_names, outputs=output_names
        )
    return control.nlsys(
        lambda time, state, values, parameters: model.step(state, values)[0],
        lambda time, state, values, parameters: model.step(state, values)[1],
        dt=ports.dt,
        states=int(model.delay_lines[-1]),
        inputs=input_names,
        outputs=output_names,
    )


def export(model: Model | PathLike, path: PathLike, *, to: str) -> Path:
    """Write a file that torch or CasADi loads without lumen_id.

    Args:
        to: ``casadi`` for ``casadi.Function.load``. ``torch`` for ``torch.export.load`` if ``path`` ends in
            .pt2, and for ``torch.jit.load`` otherwise.

    Returns:
        The path of a second file, ``path`` plus .json, with the sample time, channels and state at rest.
    """
    check_choice("export target", to, ("torch", "casadi"))
    model = as_model(model)
    if not np.isclose(np.linalg.eigvals(model.linearize().a), 1, rtol=0, atol=1e-9).any():
        model.equilibrium()  # The card gives the state at rest. Only an integrator may do without one.
    card_path = Path(f"{path}.json")
    with atomic(card_path) as card, atomic(path) as scratch:
        if to == "torch":
            from lumen_id.models._export._torch import save_torch

            save_torch(model, scratch)
        else:
            # The same text as Function.save writes, which would not notice a full disk.
            serializer = import_extra("casadi", "export").StringSerializer()
            serializer.pack(to_casadi(model))
            scratch.write_text(serializer.encode(), "ascii")
        card.write_text(json.dumps(_card(model), indent=2), "utf-8")
    return card_path


def _card(model: Model) -> dict[str, Any]:
    card = stamp("export", EXPORT_FORMAT) | {"family": model.family, "dt": model.ports.dt}
    for group, channels in (("inputs", model.ports.inputs), ("outputs", model.ports.outputs)):
        card[group] = [
            {"name": c.name, "unit": c.unit, "delay": int(c.delay), "nominal": float(c.nominal)}
            | {
                end: float(value) if np.isfinite(value) else None
                for end, value in (("low", c.low), ("high", c.high))
            }
            for c in channels
        ]
    return card | {"rest_state": model.rest_state().tolist()}
