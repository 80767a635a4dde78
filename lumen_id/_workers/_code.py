"""Whether worker processes that were started earlier still hold the code that their caller runs."""

import sys
import time
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


class LoadedCode:
    """The modules of this process, and when their files last changed.

    Attributes:
        generation: It rises whenever workers may hold an older version of some module.
    """

    def __init__(self) -> None:
        self.generation, self._since = 0, time.time_ns()
        self._seen: dict[str, tuple[ModuleSpec, int]] = {}

    def survey(self) -> str | None:
        """Update `generation`, and name a module whose file was edited but which was not reloaded."""
        edited, stale = None, False
        for name, module in sys.modules.copy().items():
            spec = _spec_of(module)
            if spec is None or not spec.has_location or name == "__main__":  # that is sent by value
                continue
            with suppress(OSError):
                changed = Path(str(spec.origin)).stat().st_mtime_ns
                known, then = self._seen.get(name, (None, changed))
                if known is spec:
                    edited = name if changed != then else edited
                else:  # each import or reload makes a new spec
                    stale |= (
                        changed > self._since
                        if known is None
                        else (known.origin, then) != (spec.origin, changed)
                    )
                    self._seen[name] = spec, changed
        if stale:
            self.generation, self._since = self.generation + 1, time.time_ns()
        return edited


def _spec_of(module: object) -> ModuleSpec | None:
    """Read so that a lazy module does not load."""
    if not issubclass(type(module), ModuleType):
        return None
    return object.__getattribute__(module, "__dict__").get("__spec__")


LOADED = LoadedCode()
