"""Handing a model to torch, CasADi and python-control."""

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from lumen_id._errors import import_extra
from lumen_id._files import PathLike
from lumen_id.models._export._equations import equations
from lumen_id.models._model import Model
from lumen_id.models._storage import as_model

if TYPE_CHECKING:
    from lumen_id.models._export._torch import TorchModel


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
