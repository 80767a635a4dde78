"""A model as a torch module."""

import io
import warnings

import torch

from lumen_id.models._export._equations import equations
from lumen_id.models._model import Model


class TorchModel(torch.nn.Module):
    """One step of a model, batched and differentiable, in the plant's units.

    Its constants are buffers, so ``.to(device)`` and ``.float()`` work as usual.

    Attributes:
        rest_state: The state at rest under ``nominal_inputs``.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._equations = equations(model)
        starts = {"rest_state": model.rest_state(), "nominal_inputs": model.complete_inputs(None)}
        for name, array in (self._equations.constants | starts).items():
            self.register_buffer(name, torch.tensor(array).contiguous())

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next state and the measured outputs. Each argument and result is batch by entries."""
        constants = {name: getattr(self, name) for name in self._equations.constants}
        return self._equations.step(constants, state, inputs, lambda parts: torch.cat(list(parts), dim=1))

    def simulate(self, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """The free run from ``state``. ``inputs`` and the result are batch by samples by channels."""
        outputs = []
        for row in inputs.unbind(1):
            state, output = self(state, row)
            outputs.append(output)
        return torch.stack(outputs, dim=1)


def torch_file(model: Model, *, program: bool) -> bytes:
    """A ``torch.export`` program, or else TorchScript."""
    module = TorchModel(model)
    example = tuple(module.get_buffer(name).repeat(2, 1) for name in ("rest_state", "nominal_inputs"))
    with io.BytesIO() as file:
        if program:
            batch = {0: torch.export.Dim("batch")}
            exported = torch.export.export(module, example, dynamic_shapes=(batch, batch))
            # Without the example inputs, which torch would pickle.
            exported.example_inputs = None
            torch.export.save(exported, file)
        else:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                torch.jit.save(torch.jit.trace(module, example), file)
        return file.getvalue()
