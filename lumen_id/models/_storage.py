"""Model files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lumen_id._arguments import opened
from lumen_id._errors import LumenError
from lumen_id._families import FAMILIES
from lumen_id._files import PathLike, load_arrays, reading
from lumen_id.models._model import FIT_ARRAYS, MODEL_FORMAT, Model
from lumen_id.models._ports import Ports


def load_model(path: PathLike, *, function: Callable[..., Any] | None = None) -> Model:
    """Open a model file. A grey box of your own needs its step ``function`` again."""
    header, arrays = load_arrays(path, "model", MODEL_FORMAT)
    with reading(path, "model"):
        return unpack_model(header, arrays, function=function)


def as_model(model: Model | PathLike) -> Model:
    """``model`` itself, or the one in that file."""
    return opened(model, Model, load_model, "model")  # type: ignore[type-abstract]


def unpack_model(
    header: dict[str, Any], arrays: dict[str, np.ndarray], *, function: Callable[..., Any] | None = None
) -> Model:
    """Undo `Model.pack`."""
    if header["family"] not in FAMILIES:
        raise LumenError(
            f"This release does not know the model family '{header['family']}'. Upgrade lumen_id."
        )
    settings = header["settings"] | ({"function": function} if function else {})
    own = {name: array for name, array in arrays.items() if not name.startswith("extra_")}
    family = FAMILIES[header["family"]].load("model")
    model: Model = family.from_stored(Ports.from_json(header["ports"]), settings, own)
    return model.replace(
        summary=header["summary"], **{name: arrays.get(f"extra_{name}") for name in FIT_ARRAYS}
    )
