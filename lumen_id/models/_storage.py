"""Model files."""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, load_arrays, reading
from lumen_id.models._model import MODEL_FORMAT, Model
from lumen_id.models._ports import Ports

# A file names only its family. It never chooses the code that is imported.
_CLASSES = {
    "linear": "lumen_id.models._network:Network",
    "wiener": "lumen_id.models._network:Network",
    "hammerstein": "lumen_id.models._network:Network",
    "neural": "lumen_id.models._network:Network",
    "narx": "lumen_id.models._narx:Narx",
    "ensemble": "lumen_id.models._ensemble:Ensemble",
    "greybox": "lumen_id.models._greybox:GreyBox",
    "engine": "lumen_id.engine:Engine",
}


def load_model(path: PathLike, *, function: Callable[..., Any] | None = None) -> Model:
    """Open a model file. A grey box of your own needs its step ``function`` again."""
    header, arrays = load_arrays(path, "model", MODEL_FORMAT)
    with reading(path, "model"):
        return unpack_model(header, arrays, function=function)


def unpack_model(
    header: dict[str, Any], arrays: dict[str, np.ndarray], *, function: Callable[..., Any] | None = None
) -> Model:
    """Undo `Model.pack`."""
    if header["family"] not in _CLASSES:
        raise LumenError(
            f"This release does not know the model family '{header['family']}'. Upgrade lumen_id."
        )
    settings = header["settings"] | ({"function": function} if function else {})
    own = {name: array for name, array in arrays.items() if not name.startswith("extra_")}
    family = pkgutil.resolve_name(_CLASSES[header["family"]])
    model: Model = family.from_stored(Ports.from_json(header["ports"]), settings, own)
    model.summary = header["summary"]
    model.extras = {name.removeprefix("extra_"): arrays[name] for name in arrays.keys() - own.keys()}
    return model
