"""A model's step as an ONNX graph."""

import json
from typing import Any

import numpy as np

from lumen_id._errors import import_extra
from lumen_id.models._export._card import card
from lumen_id.models._export._trace import Operand, Row, whole_step
from lumen_id.models._model import Model

_OPSET, _IR_VERSION = 13, 7  # of 2020, which every runtime reads
_OPERATORS = {
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "^": "Pow",
    "sqrt": "Sqrt",
    "product": "MatMul",
    "pick": "Gather",
    "join": "Concat",
}


def onnx_file(model: Model, *, float32: bool) -> bytes:
    """A graph from ``state`` and ``inputs`` to ``next_state`` and ``outputs``, each with a row per batch entry."""
    onnx, program = import_extra("onnx", "export"), whole_step(model)
    helper, dtype = onnx.helper, np.dtype(np.float32 if float32 else np.float64)
    results = dict(zip(("next_state", "outputs"), program.results, strict=True))
    names = {row: f"{_OPERATORS.get(row.operation)}_{place}" for place, row in enumerate(program.rows)}
    names |= {row: name for name, row in (program.arguments | results).items()}
    constants: dict[str, np.ndarray] = {}

    def name_of(operand: Operand, *, columns: bool) -> str:
        if isinstance(operand, Row):
            return names[operand]
        name = repr(operand) if isinstance(operand, float) else f"c_{program.name(operand)}"
        constants[name] = np.asarray(operand, np.int64 if columns else dtype)
        return name

    def declared(rows: dict[str, Row]) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        return [helper.make_tensor_value_info(name, kind, ["batch", row.width]) for name, row in rows.items()]

    nodes = [
        helper.make_node(
            _OPERATORS[row.operation],
            [name_of(operand, columns=row.operation == "pick") for operand in row.operands],
            [names[row]],
            **({"axis": 1} if row.operation in ("pick", "join") else {}),
        )
        for row in program.rows
        if row.operation != "argument"
    ]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "step", declared(program.arguments), declared(results), tensors)
    written = helper.make_model(
        graph,
        producer_name="lumen_id",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(written, {"lumen_id": json.dumps(card(model))})
    return written.SerializeToString()
